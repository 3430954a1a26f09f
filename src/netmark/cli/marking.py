"""The commands that make models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import netmark
from netmark import files, registry
from netmark.cli.app import Data, Epochs, Json, Recipe, Seed, Set, Train, app
from netmark.cli.console import accuracies, settings, show, working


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
