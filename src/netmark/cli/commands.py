"""The commands. Each imports torch only through the twin that it calls, so `--help` and `list` answer at once."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import netmark
from netmark import files, registry
from netmark.cli.console import accuracies, settings, show, working

if TYPE_CHECKING:
    from netmark.records import Audit

app = typer.Typer(
    help="Watermark an image classifier, prove ownership from its answers, and test the mark against thieves.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they could print local variables, and those hold the secret
    rich_markup_mode=None,
)

Data = Annotated[str, Option(help="A path or a data set's name.")]
Aux = Annotated[str | None, Option(help="The thief's unlabelled images. By default a stand-in is generated.")]
Key = Annotated[Path, Option(help="The key file.")]
Folder = Annotated[Path, Option(help="The folder for report.html and results.csv.")]
Set = Annotated[list[str] | None, Option("--set", metavar="OPTION=VALUE", help="See `netmark list KIND NAME`.")]
Train = Annotated[list[str] | None, Option("--train", metavar="FIELD=VALUE", help="Change the training recipe.")]
Epochs = Annotated[float | None, Option(help="Passes over the data. By default the recipe decides.")]
Recipe = Annotated[str, Option(help="fast, or thesis for the long recipes of Lederer's thesis.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds training. Keys never depend on it.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]

_STATUS = {"detected": 0, "not-detected": 3, "inconclusive": 4}


@app.command()
def demo(out: Folder = Path("netmark-demo"), as_json: Json = False) -> None:
    """Train, mark, verify and audit a model on real digits."""
    with working():
        result = netmark.demo(out)
    _show_audit(result, out, as_json, "Honest model")


@app.command()
def train(
    arch: Annotated[str, Option(help="See `netmark list archs`.")],
    data: Data,
    out: Annotated[Path, Option(help="The model file to write.")],
    epochs: Epochs = None,
    seed: Seed = 0,
    recipe: Recipe = "fast",
    changes: Train = None,
    as_json: Json = False,
) -> None:
    """Train an unmarked model."""
    with working():
        files.check_apart(out, data=data)
        loaded = netmark.load_data(data)
        model = netmark.train(
            arch, loaded, out=out, epochs=epochs, seed=seed, recipe=recipe, settings=settings(changes)
        )
        accuracy = netmark.accuracy(model, loaded)
    show(as_json, {"accuracy": accuracy, "model": str(out)}, accuracies(accuracy), f"Model: {out}")


@app.command()
def embed(
    data: Data,
    out: Annotated[Path, Option(help="The marked model to write.")],
    key: Annotated[Path, Option(help="The key file to create. An existing file is never overwritten.")],
    model: Annotated[Path | None, Argument(help="A trained model. Leave it out to train --arch from scratch.")] = None,
    arch: Annotated[str | None, Option(help="See `netmark list archs`.")] = None,
    scheme: Annotated[str, Option(help="See `netmark list schemes`.")] = registry.DEFAULT_SCHEME,
    options: Set = None,
    budget: Annotated[float | None, Option(help="The most accuracy, in points, that marking may cost.")] = None,
    epochs: Epochs = None,
    seed: Seed = 0,
    recipe: Recipe = "fast",
    changes: Train = None,
    as_json: Json = False,
) -> None:
    """Mark a model and create its key."""
    with working():
        _, made = netmark.embed(
            model,
            data,
            registry.resolve("schemes", scheme, settings(options)),
            arch=arch,
            out=out,
            key=key,
            budget=budget,
            epochs=epochs,
            seed=seed,
            recipe=recipe,
            settings=settings(changes),
        )
    show(
        as_json,
        {"scheme": made.scheme, **made.notes, "model": str(out), "key": str(key)},
        f"Marked with {made.scheme}, saved, reloaded and verified.",
        accuracies(made.notes["accuracy"], made.notes.get("accuracy_before")),
        f"Model: {out}",
        f"Key: {key} (keep it secret, and keep a copy: it cannot be made again)",
    )


@app.command()
def verify(
    suspect: Annotated[str, Argument(help="A model file.")],
    key: Key,
    alpha: Annotated[
        float | None, Option(help="The chance of a false accusation. Default: 1e-6, or 0.001 for calibrated schemes.")
    ] = None,
    unaltered: Annotated[bool, Option("--unaltered", help="spread: send only ordinary images.")] = False,
    images: Annotated[str | None, Option(help="spread: a judge's labelled images, to probe with.")] = None,
    reference: Annotated[Path | None, Option(help="spread: the judge's own model, made without the key.")] = None,
    challenge: Annotated[str, Option(help="spread: the judge's text, which seeds the probes.")] = "",
    as_json: Json = False,
) -> None:
    """Test a suspect. Exit status: 0 detected, 3 not detected, 4 inconclusive."""
    with working():
        verdict = netmark.verify(
            suspect, key, alpha, unaltered=unaltered, images=images, reference=reference, challenge=challenge
        )
    control = "" if verdict.control_recall is None else f" (the model before marking: {verdict.control_recall:.0%})"
    show(
        as_json,
        verdict.model_dump(mode="json"),
        f"{verdict.outcome}: {verdict.message}",
        "" if verdict.recall is None else f"Recall: {verdict.recall:.0%}{control}",
        f"Scheme: {verdict.scheme}. Basis: {verdict.basis}. Level: {verdict.alpha:g}. Queries: {verdict.queries:,}.",
    )
    raise typer.Exit(_STATUS[verdict.outcome])


@app.command()
def attack(
    model: Annotated[Path, Argument(help="The model to attack.")],
    name: Annotated[str, Option("--with", help="See `netmark list attacks`.")],
    data: Data,
    out: Annotated[Path, Option(help="The attacked model to write.")],
    aux: Aux = None,
    options: Set = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Attack a model as a thief would, without its key."""
    with working():
        method = registry.resolve("attacks", name, settings(options))
        result = netmark.attack(model, method, data, aux, out=out, seed=seed)
    show(
        as_json,
        {"accuracy": result.accuracy, "accuracy_before": result.accuracy_before, "model": str(out), **result.details},
        accuracies(result.accuracy, result.accuracy_before),
        *(
            f"{fact.replace('_', ' ').capitalize()}: {value}"
            for fact, value in result.details.items()
            if fact not in ("curve", "thief")
        ),
        f"Model: {out}",
    )


@app.command()
def audit(
    marked: Annotated[Path, Argument(help="The marked model.")],
    key: Key,
    data: Data,
    out: Folder,
    aux: Aux = None,
    suite: Annotated[str, Option(help="quick, thesis or lee.")] = "quick",
    control: Annotated[
        Path | None, Option(help="An unmarked model to compare with. By default one is trained.")
    ] = None,
    share: Annotated[float, Option(help="The share of the test set that the thief holds.")] = 0.5,
    seed: Seed = 0,
    show_triggers: Annotated[bool, Option("--show-triggers", help="Put secret triggers in the report.")] = False,
    as_json: Json = False,
) -> None:
    """Run a suite of attacks on a marked model and write a report."""
    with working():
        result = netmark.audit(
            marked,
            key,
            data,
            aux,
            suite=suite,
            out=out,
            control=control,
            share=share,
            seed=seed,
            show_triggers=show_triggers,
        )
    _show_audit(result, out, as_json, "Unmarked control")


@app.command("list")
def list_(
    kind: Annotated[str, Argument(help="schemes, attacks, archs or datasets.")],
    name: Annotated[str | None, Argument(help="A scheme or attack, to list its options.")] = None,
    as_json: Json = False,
) -> None:
    """List what netmark offers."""
    with working():
        rows = netmark.list(kind, name)
    heads = [row["name"] + (f"={row['default']}" if row.get("default") else "") for row in rows]
    width = max(map(len, heads), default=0)
    show(as_json, rows, *(f"{head:{width}}  {row['summary']}" for head, row in zip(heads, rows, strict=True)))


def _show_audit(result: "Audit", out: Path, as_json: bool, control: str) -> None:
    from netmark.stats import written

    rows = [("Marked model", result.marked), (control, result.control)]
    rows += [(f"After {record.label}", record.result.marked) for record in result.attacks if record.result]
    width = max(len(label) for label, _ in rows)
    show(
        as_json,
        result.model_dump(mode="json") | {"report": str(out / "report.html")},
        *(
            f"{label:{width}}  {score.verdict.outcome:12}  accuracy {score.accuracy:6.2%}  "
            f"p {written(score.verdict.log10_p)}"
            for label, score in rows
        ),
        result.conclusion,
        f"Report: {out / 'report.html'}",
    )
