"""The commands that make models, and the one that lists what there is."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import netmark
from netmark.cli.app import Arch, Data, Epochs, Json, Recipe, Seed, Set, Train, accuracies, app, settings, show, working
from netmark.core import files, roster, stats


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
        loaded = data if arch.lower().endswith(".toml") else netmark.load_data(data)  # a description may frame photos
        model = netmark.train(
            arch, loaded, out=out, epochs=epochs, seed=seed, recipe=recipe, settings=settings(changes, "--train")
        )
        accuracy = netmark.accuracy(model, loaded)
    show(as_json, {"accuracy": accuracy, "model": str(out)}, accuracies(accuracy), f"Model: {out}")


@app.command()
def embed(
    data: Data,
    out: Annotated[Path, Option(help="The marked model to write.")],
    key: Annotated[Path, Option(help="The key file to create. An existing file is never overwritten.")],
    model: Annotated[str | None, Argument(help="A trained model. Leave it out to train --arch from scratch.")] = None,
    arch: Annotated[
        str | None, Option(help="The architecture to train (see `netmark list archs`), or that of a bare checkpoint.")
    ] = None,
    scheme: Annotated[str | None, Option(help="See `netmark list schemes`. The default is spread.")] = None,
    recipients: Annotated[
        list[str] | None,
        Option(
            "--recipient", metavar="NAME", help="Make a traceable copy for her in --out. A key that exists gains her."
        ),
    ] = None,
    options: Set = None,
    budget: Annotated[float | None, Option(help="The most accuracy, in points, that marking may cost.")] = None,
    time: Annotated[str | None, Option(help="spread: the time that marking may take, such as 90s or 10m.")] = None,
    epochs: Epochs = None,
    seed: Seed = 0,
    recipe: Recipe = "fast",
    changes: Train = None,
    as_json: Json = False,
) -> None:
    """Mark a model and create its key."""
    with working():
        # A scheme's options ignore case. In capitals, none can be taken for one of `embed`'s own arguments.
        chosen: dict[str, Any] = {name.upper(): value for name, value in settings(options).items()}
        chosen |= {} if time is None else {"TIME": time}
        marked, made = netmark.embed(
            model,
            data,
            scheme,
            arch=arch,
            out=out,
            key=key,
            recipients=recipients or (),
            budget=budget,
            epochs=epochs,
            seed=seed,
            recipe=recipe,
            settings=settings(changes, "--train"),
            **chosen,
        )
    result: dict[str, Any] = {
        "scheme": made.scheme,
        **made.notes,
        "model": str(out),
        "key": str(key),
        "recipients": made.recipients,
    }
    lines = [f"Marked with {made.scheme}, saved, reloaded and verified."]
    if made.scheme in ("dawn", "ties"):
        lines = [f"The key is saved and verified. The weights carry no mark: {made.scheme} marks served answers."]
    elif made.scheme == "spread" and not stats.reaches(made.notes.get("twins_log10_p") or 0, stats.DEFAULT_ALPHA):
        lines.append("It has no twins that took, so a new head will remove the mark. More --time or --budget may help.")
    if recipients:
        result |= {
            "accuracy": min(marked.accuracies.values()),
            "copies": {name: str(path) for name, path in marked.made.items()},
        }
        lines += [f"Copy for {name}: {path} ({marked.accuracies[name]:.2%})" for name, path in marked.made.items()]
    if (worst := made.notes.get("worst_class")) is not None:
        result |= {"worst_class": made.classes[int(worst)], "varied": bool(made.notes["varied"])}
        lines.append(f"Worst class: {result['worst_class']!r} lost {result['worst_class_loss']:z.1f} points of recall")
    lines += [
        accuracies(result["accuracy"], result.get("accuracy_before"), varied=result.get("varied", False)),
        "The data has no labels, so that is agreement with the unmarked model." * (made.notes.get("labelled") == 0),
        "" if recipients else f"Model: {out}",
        f"Key: {key} (keep it secret, and keep a copy: it cannot be made again)",
    ]
    if (later := roster.beside(key.expanduser())).exists():
        lines.append(f"List of recipients: {later} (keep it beside the key)")
    show(as_json, result, *lines)


@app.command()
def serve(
    model: Annotated[str, Argument(help="The model that the key was made with.")],
    key: Annotated[Path, Option(help="A key of the scheme ties, or of spread with --set ties=POINTS.")],
    record: Annotated[Path, Option(help="The folder that keeps the tied queries, for `verify --record`.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    client_header: Annotated[str, Option(help="The header in which your gateway names the client.")] = "X-Client",
    scores: Annotated[bool, Option("--scores", help="Give probabilities too. They show a thief the ties.")] = False,
    arch: Arch = None,
) -> None:
    """Answer over HTTP, breaking near-ties with each client's own coins."""
    with working():
        netmark.serve(model, key, record, host=host, port=port, client_header=client_header, scores=scores, arch=arch)


@app.command()
def export(
    model: Annotated[str, Argument(help="A model file, a timm or Transformers folder, or a hub name.")],
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    arch: Arch = None,
    as_json: Json = False,
) -> None:
    """Write a model as one ONNX file, with its normalisation and class names."""
    with working():
        netmark.export(model, out, arch)
    show(as_json, {"model": str(out)}, f"Model: {out}")


@app.command("list")
def list_(
    kind: Annotated[str, Argument(help="schemes, attacks, archs or datasets.")],
    name: Annotated[str | None, Argument(help="A scheme or attack, to list its options and paper.")] = None,
    as_json: Json = False,
) -> None:
    """List what netmark offers."""
    with working():
        rows = netmark.list(kind, name)
    heads = [row["name"] + (f"={row['default']}" if row.get("default") else "") for row in rows]
    takes = [f"{row['inputs']} input  " if "inputs" in row else "" for row in rows]
    left, middle = (max(map(len, column), default=0) for column in (heads, takes))
    lines = [f"{head:{left}}  {on:{middle}}{row['summary']}" for head, on, row in zip(heads, takes, rows, strict=True)]
    papers = dict.fromkeys(f"Paper: {row['paper']}" for row in rows if name and row.get("paper"))
    show(as_json, rows, *lines, *papers)
