"""`spread` with default options under every attack, over several keys. Resumable: each cell is a file under --out."""

import argparse
import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from common import cached, marked, table, trained
from five_points import scored
from netmark.modalities.image.schemes.spread import Spread, with_more_of
from netmark.modalities.image.schemes.tilt.carriers import Bands
from netmark.modalities.image.schemes.tilt.teacher import Reference, Tilting
from torch import nn

import netmark
from netmark.attacks.common.suites import SUITES, Line
from netmark.core.key import Key
from netmark.core.records import AttackRecord
from netmark.core.samples import Data
from netmark.experiments.attack_data import AttackData, Target
from netmark.models.base import accuracy
from netmark.schemes.common.embedding import fine_tuning_recipe
from netmark.training import fit, seeded

QUERIES = 20_000
OTHERS = (
    *(Line(f"distort, {kind}", "distort", {"transform": kind}) for kind in ("jpeg", "resize", "shift")),
    Line("adaptive-evade", "adaptive-evade", {}),
    *(Line(f"adaptive-steal, {way}", "adaptive-steal", {"counter": way}) for way in ("project", "overwrite")),
)


def in_domain(other_arch: str) -> list[Line]:
    return [
        Line(f"in-domain steal, {answers}, {arch or 'same'}", "steal", {"answers": answers, "arch": arch, "own": False})
        for answers in ("labels", "scores")
        for arch in (None, other_arch)
    ]


def control(original: nn.Module, data: Data, key: Key, seed: int) -> nn.Module:
    """The same extra training, on the same images, with no tilt and no anchoring."""
    scheme, model = Spread(), copy.deepcopy(original)
    with seeded(seed):
        reference, _ = Reference.calibrated(original, data.test.sample(5000))
        images = with_more_of(reference.unsure(data.train, key.stream / "pool")[0], data.train)
        recipe = fine_tuning_recipe(scheme, model, data)
        plain = Tilting(*reference, Bands.of(key.claim), key.extras["signs"], 0, 0, key.claim["ordinary"], loss_scale=0)
        return fit(model, images, recipe.lasting(max(recipe.min_steps, scheme.steps)), plain)


def costs(folder: Path, arch: str, data: Data, seed: int) -> dict[str, float]:
    original = trained(folder / "original.safetensors", arch, data, seed=seed)
    model, key = marked(folder, original, data, "spread", seed=seed)
    measured = {"original": original, "control": control(original, data, key, seed), "marked": model}
    return {name: accuracy(each, data.test) for name, each in measured.items()}


def cell(line: Line, key: Key, target: Target) -> dict[str, Any]:
    return scored(line, key, target, None).model_dump(mode="json")


def shown(record: AttackRecord) -> str:
    """z and, in brackets, the thief's cost. Bold where she wins; italic where the mark is lost at too high a cost."""
    if record.result is None:
        return "n/a"
    score = record.result.marked
    text = f"{score.verdict.details.get('z', 0):.1f} ({score.cost:.1f})"
    return text if score.verdict.outcome == "detected" else f"**{text}**" if record.wins else f"*{text}*"


def z(model: nn.Module | Path, key: Key, **options: Any) -> str:
    return f"{netmark.verify(model, key, **options).details['z']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--aux", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--arch", default="lenet5")
    parser.add_argument("--other-arch", default="lenet3")
    parser.add_argument("--seeds", type=int, nargs="+", default=[201, 202, 203])
    parser.add_argument("--reserve", type=int, default=QUERIES, help="training images kept from the owner, for queries")
    parser.add_argument("--only", nargs="+", help="labels of the attacks to run")
    args = parser.parse_args()

    full = netmark.load_data(args.data)
    data = replace(full, train=full.train[: len(full.train) - args.reserve])
    lines = [
        line._replace(label=f"{suite}: {line.label}") for suite in ("thesis", "lee") for line in SUITES[suite].lines
    ]
    columns = []
    for seed in args.seeds:
        folder = args.out / str(seed)
        facts = cached(folder / "costs.json", partial(costs, folder, args.arch, data, seed))
        model, key = marked(folder, None, data, "spread")
        column = {f"Accuracy, {name}": f"{100 * facts[name]:.2f}" for name in ("original", "control", "marked")}
        column["z, original"] = z(folder / "original.safetensors", key)
        column["z, marked"], column["z, marked, unaltered images"] = z(model, key), z(model, key, unaltered=True)
        for aux, group in (args.aux, [*lines, *OTHERS]), (full.train.inputs[-QUERIES:], in_domain(args.other_arch)):
            target = Target(model, AttackData(data, aux, 0.5, seed))
            for line in group:
                if not args.only or line.label in args.only:
                    record = cached(folder / f"{line.label.replace(':', '')}.json", partial(cell, line, key, target))
                    column[line.label] = shown(AttackRecord.model_validate(record))
        columns.append(column)
    table(["", *(f"seed {seed}" for seed in args.seeds)], ([row, *(c[row] for c in columns)] for row in columns[0]))


if __name__ == "__main__":
    main()
