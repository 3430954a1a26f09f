"""The commands that test a suspect, and that make and check evidence."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import netmark
from netmark.cli.app import Arch, Json, Key, app
from netmark.cli.console import settings, show, working
from netmark.records import Verdict

_STATUS = {"detected": 0, "not-detected": 3, "inconclusive": 4}
_DISCLOSES = (
    "The folder holds the whole key: whoever has it can remove or forge the mark. statement.html alone does not."
)

Alpha = Annotated[
    float | None, Option(help="The chance of a false accusation. Default: 1e-6, or 0.001 for calibrated schemes.")
]


@app.command()
def verify(
    suspect: Annotated[str, Argument(help="A model, an .onnx file, a URL, or a .toml or .json file of an endpoint.")],
    key: Key,
    alpha: Alpha = None,
    evidence: Annotated[Path | None, Option(help="A new folder for the evidence. It will hold the key.")] = None,
    commitment: Annotated[Path | None, Option(help="What `commit` wrote. It fixes the level.")] = None,
    options: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="OPTION=VALUE",
            help="For a URL: send=jpeg|png|tensor, field=NAME (form upload), body=JSON with {{image}}, reply=PATH, "
            "protocol=NAME, token_env=VARIABLE, headers.NAME=VALUE, budget=QUERIES, rate=PER_SECOND, concurrency=N. "
            "docs/remote.md has the rest.",
        ),
    ] = None,
    arch: Arch = None,
    unaltered: Annotated[bool, Option("--unaltered", help="spread: send only ordinary images.")] = False,
    images: Annotated[str | None, Option(help="spread: a judge's labelled images, to probe with.")] = None,
    reference: Annotated[Path | None, Option(help="spread: the judge's own model, made without the key.")] = None,
    challenge: Annotated[str, Option(help="spread: the judge's text, which seeds the probes.")] = "",
    as_json: Json = False,
) -> None:
    """Test a suspect. Exit status: 0 detected, 3 not detected, 4 inconclusive."""
    with working():
        verdict = netmark.verify(
            suspect,
            key,
            alpha,
            evidence=evidence,
            commitment=commitment,
            arch=arch,
            settings=settings(options),
            unaltered=unaltered,
            images=images,
            reference=reference,
            challenge=challenge,
        )
    kept = [f"Evidence: {evidence} (fingerprint {verdict.details['fingerprint']})", _DISCLOSES] if evidence else []
    extra = {"evidence": str(evidence), "discloses": _DISCLOSES} if evidence else {}
    show(as_json, verdict.model_dump(mode="json") | extra, *_lines(verdict, *kept))
    raise typer.Exit(_STATUS[verdict.outcome])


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
    as_json: Json = False,
) -> None:
    """Recompute a verdict from its evidence, offline. Exit status: 0 if all of it matches, 2 if not."""
    with working():
        found = netmark.recheck(evidence, root=root)
    inexact = f"{found.inexact_requests:,} kept images differ from those made here, as far as rounding can explain."
    show(
        as_json,
        found.model_dump(mode="json"),
        "The evidence rechecks: its hashes match, its requests are the key's probes, and its replies give its verdict.",
        *_lines(
            found, f"Suspect: {found.suspect}", inexact if found.inexact_requests else "", found.commitment_message
        ),
        f"Fingerprint: {found.fingerprint}",
    )


def _lines(verdict: Verdict, *more: str) -> list[str]:
    control = "" if verdict.control_recall is None else f" (the model before marking: {verdict.control_recall:.0%})"
    whose = str(verdict.details.get("whose_copy", ""))
    lines = (
        f"{whose and 'Is it ours? '}{verdict.outcome}: {verdict.message.removesuffix(whose).rstrip()}",
        whose and f"Whose copy? {whose}",
        "" if verdict.recall is None else f"Recall: {verdict.recall:.0%}{control}",
        str(verdict.details.get("alignment", "")),
        f"Scheme: {verdict.scheme}. Basis: {verdict.basis}. Level: {verdict.alpha:g}. Queries: {verdict.queries:,}.",
        *more,
    )
    # Some of this text is a stranger's. `show` lets line breaks through, and one could start a fake verdict.
    return ["".join(letter if letter.isprintable() else " " for letter in line) for line in lines]
