"""The commands that test a suspect, and that make and check evidence."""

import re
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import netmark
from netmark.cli.app import Arch, Json, Key, app, settings, show, working
from netmark.core.records import Verdict

_STATUS = {"detected": 0, "inconclusive": 4, "not-detected": 3}
_DISCLOSES = (
    "The folder holds the whole key: whoever has it can remove or forge the mark. statement.html alone does not."
)

Alpha = Annotated[
    float | None, Option(help="The chance of a false accusation. Default: 1e-6, or 0.001 for calibrated schemes.")
]


@app.command()
def verify(
    suspects: Annotated[
        list[str],
        Argument(metavar="SUSPECT...", help="A model, an .onnx or .tflite file, a URL, or an endpoint's file."),
    ],
    keys: Annotated[list[Path], Option("--key", help="The key file. With several, each tests every suspect.")],
    alpha: Alpha = None,
    evidence: Annotated[Path | None, Option(help="A new folder for the evidence. It will hold the key.")] = None,
    commitments: Annotated[
        list[Path] | None, Option("--commitment", help="What `commit` wrote, once for each key. It fixes the level.")
    ] = None,
    options: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="OPTION=VALUE",
            help="For a URL: send=jpeg|png|tensor, field=NAME (form upload), body=JSON with {{image}}, reply=PATH, "
            "protocol=NAME, token_env=VARIABLE, headers.NAME=VALUE, budget=QUERIES, rate=PER_SECOND, concurrency=N. "
            "For an ONNX file too: layout=, scale=, channels=rgb|bgr, classes=FILE. docs/remote.md has the rest.",
        ),
    ] = None,
    arch: Arch = None,
    unaltered: Annotated[bool, Option("--unaltered", help="spread: send only ordinary images.")] = False,
    images: Annotated[str | None, Option(help="spread: a judge's labelled images, to probe with.")] = None,
    reference: Annotated[Path | None, Option(help="spread: the judge's own model, made without the key.")] = None,
    challenge: Annotated[str, Option(help="spread: the judge's text, which seeds the probes.")] = "",
    record: Annotated[Path | None, Option(help="ties: the folder in which your server kept its record.")] = None,
    clients: Annotated[
        list[str] | None, Option("--client", metavar="NAME", help="ties: read only her part of the record.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Test suspects with keys. Exit status: 0 if any pair is detected, else 4 if any is inconclusive, else 3."""
    pairs = [*product(suspects, keys)]
    with working():
        terms: dict[str, Any] = {
            "evidence": evidence,
            "arch": arch,
            "settings": settings(options),
            "unaltered": unaltered,
        }
        terms |= {"images": images, "reference": reference, "challenge": challenge}
        terms |= {"record": record, "clients": clients or ()}
        if alone := len(pairs) == 1 and len(set(commitments or ())) <= 1:
            commitment = commitments[0] if commitments else None
            verdicts = [netmark.verify(suspects[0], keys[0], alpha, commitment=commitment, **terms)]
        else:
            verdicts = netmark.verify_all(suspects, keys, alpha, commitments=commitments or (), **terms)
    results, lines = [], []
    for number, ((suspect, key), verdict) in enumerate(zip(pairs, verdicts, strict=True), 1):
        result, kept = verdict.model_dump(mode="json"), []
        if evidence:
            folder = evidence if alone else evidence / str(number)
            result |= {"evidence": str(folder), "discloses": _DISCLOSES}
            kept = [f"Evidence: {folder} (fingerprint {verdict.details['fingerprint']})", _DISCLOSES]
        if not alone:
            result |= {"suspect": _public(suspect), "key": str(key)}
            lines.append(_one_line(f"Pair {number} of {len(pairs)}: {result['suspect']} with {key}"))
        results.append(result)
        lines += _lines(verdict, *kept)
    show(as_json, results[0] if alone else results, *lines)
    outcomes = {verdict.outcome for verdict in verdicts}
    raise typer.Exit(next(status for outcome, status in _STATUS.items() if outcome in outcomes))


@app.command()
def commit(
    key: Key,
    out: Annotated[Path, Option(help="The commitment file to create.")],
    tsa: Annotated[str | None, Option(metavar="URL", help="An RFC 3161 authority, to time-stamp it.")] = None,
    alpha: Alpha = None,
    as_json: Json = False,
) -> None:
    """Fix the key, the decision rule and the recipients, before the model ships."""
    with working():
        made = netmark.commit(key, out, alpha=alpha, tsa=tsa)
    show(
        as_json,
        made.model_dump(mode="json") | {"commitment": str(out)},
        f"Commitment: {out} (SHA-256 {made.digest}, level {made.alpha:g}, recipients: {made.recipients})",
        f"Time-stamped at {made.stamp.time} by {made.stamp.authority!r}. `recheck --root` checks who that is."
        if made.stamp
        else "It has no time-stamp. Publish it where its date can be proved, or commit with --tsa URL.",
        "The file discloses nothing of the key or the recipients.",
    )


@app.command()
def recheck(
    evidence: Annotated[Path, Argument(metavar="EVIDENCE_DIR", help="What `verify --evidence` wrote.")],
    root: Annotated[Path | None, Option(help="A PEM certificate that you trust to vouch for the time-stamp.")] = None,
    controls: Annotated[
        list[str] | None,
        Option("--control", metavar="MODEL", help="An honest model of your own. A key that detects it is rejected."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Recompute a verdict from its evidence, offline. Exit status: 0 if all of it matches, 2 if not."""
    with working():
        found = netmark.recheck(evidence, root=root, controls=controls or ())
    inexact = f"{found.inexact_requests:,} kept requests differ from those made here, as far as rounding can explain."
    show(
        as_json,
        found.model_dump(mode="json"),
        "The evidence rechecks: its hashes match, its requests are the key's probes, and its replies give its verdict.",
        *_lines(
            found,
            f"Suspect: {found.suspect}",
            inexact if found.inexact_requests else "",
            found.commitment_message,
            *(f"Correction: {correction}" for correction in found.corrections),
            f"The key detects none of your controls ({len(found.controls)} tested)." if found.controls else "",
        ),
        f"Fingerprint: {found.fingerprint}",
    )


def _lines(verdict: Verdict, *more: str) -> list[str]:
    control = "" if verdict.control_recall is None else f" (the model before marking: {verdict.control_recall:.0%})"
    whose = " ".join(str(verdict.details[part]) for part in ("whose_copy", "uncovered") if part in verdict.details)
    lines = (
        f"{whose and 'Is it ours? '}{verdict.outcome}: {verdict.message.removesuffix(whose).rstrip()}",
        whose and f"Whose copy? {whose}",
        "" if verdict.recall is None else f"Recall: {verdict.recall:.0%}{control}",
        str(verdict.details.get("alignment", "")),
        f"Scheme: {verdict.scheme}. Basis: {verdict.basis}. Level: {verdict.alpha:g}. Queries: {verdict.queries:,}.",
        *more,
    )
    return [*map(_one_line, lines)]


def _one_line(text: str) -> str:
    """Some text is a stranger's. `show` lets line breaks through, and one could start a fake verdict."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _public(suspect: str) -> str:
    """A URL may hold credentials before its host or in its query."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", suspect) if "://" in suspect else suspect
