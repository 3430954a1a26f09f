"""Writes the stored files that every later release must open: `python tests/storing.py tests/fixtures/NAME`.

Run it once when a format's version rises, into a new folder. Never change a folder that a release has written.
"""

import copy
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from conftest import FIXTURES, secret

import netmark
from netmark.core import registry
from netmark.core.price import cheap_keys
from netmark.core.streams import Stream
from netmark.modalities.image import pictures
from netmark.models.base import weights_of
from netmark.schemes import Job
from netmark.schemes.common.keys import blank_key, scheme_of
from netmark.schemes.spreading.plan import Plan
from netmark.training import seeded
from netmark.training.tuning import varied_copies

FIRST = FIXTURES / "format-1"
STUDY = """data = "glyphs.npz"
archs = "lenet1"
sizes = [20]
schemes = "abstract"
attacks = { name = "prune", rate = 0.3 }
"""
SMALLER = {
    "deepmarks": {"groups": 12},
    "ipguard": {"controls": 2, "size": 50},
    "mea": {"size": 160},
    "null-embedding": {"size": 64},
    "riga": {"bits": 24},
}


def glyphs(path):
    """Ten noisy figures of 14x14 pixels, some with another showing through. Stored studies depend on every pixel."""
    stream, ink = Stream(b"glyphs"), np.stack([pictures.lettering(str(figure), 2) for figure in range(10)])
    labels, others, places, faint = (stream.integers(below, 4, 1500)[row] for row, below in enumerate([10, 10, 5, 150]))
    images = (stream / "noise").integers(70, 1500, 14, 14)
    for image, label, other, place, share in zip(images, labels, others, places, faint, strict=True):
        image[:, place : place + 10] += (185 - share // 2) * ink[label] + share // 2 * ink[other]
    np.savez(path, images=images.astype(np.uint8), labels=labels)
    return path


def verdict_on(folder):
    key = netmark.Key.load(folder / "owner.key")
    verdict = netmark.verify(scheme_of(key).served(netmark.load(folder / "model.safetensors"), key), key)
    return {"digest": key.digest} | verdict.model_dump(include={"outcome", "log10_p", "recall", "recipients"})


def mark(model, data, name, folder):
    """As `embed` does, but a model this small may pay any accuracy."""
    scheme = registry.find("schemes", name)
    scheme = scheme.parse(SMALLER.get(name, {"size": 24} if "size" in scheme.model_fields else {}))
    with seeded(0):
        job = Job(copy.deepcopy(model), data, data.train, scheme.recipe(model, data).lasting(600), 100, model)
        scheme.embed(job, blank_key(scheme, model, data, secret(name), trained=True)).save(folder / "owner.key")
    netmark.save(weights_of(job.model), folder / "model.safetensors")


def main(out, scratch):
    out.mkdir()
    os.environ["NETMARK_CACHE"] = str(scratch)
    data = netmark.load_data(glyphs(scratch / "glyphs.npz"))
    model = netmark.train("lenet1", data, out=out / "models" / "plain.safetensors")
    for attack in "distort", "evade":
        netmark.attack(model, attack, data, out=out / "models" / f"{attack}.safetensors")
    for name in sorted(set(registry.summaries("schemes")) - {"spread"}):
        with cheap_keys(name != "abstract"):  # two keys of full cost pin it, and keep the tests quick
            mark(model, data, name, out / "marked" / name)

    spread = out / "marked" / "spread"
    for name in "first", "later":  # the second is listed beside the key
        copies, _ = netmark.embed(model, data, key=spread / "owner.key", recipients=[name], budget=3)
    netmark.save(copies["later"], spread / "model.safetensors")

    suspect, key = out / "marked" / "abstract" / "model.safetensors", out / "marked" / "abstract" / "owner.key"
    netmark.commit(key, scratch / "commitment.json")
    netmark.verify(suspect, key, evidence=out / "evidence", commitment=scratch / "commitment.json")
    netmark.audit(suspect, key, data, control=model, out=out / "audit")
    (scratch / "study.toml").write_text(STUDY)
    netmark.study(scratch / "study.toml", out / "study")
    shutil.copy(scratch / "study.toml", out)
    for made_again in (
        "audit/report.html",
        "study/report.html",
        "study/private/finished.json",
        "study/private/.gitignore",
        "study/private/.lock",
    ):
        (out / made_again).unlink(missing_ok=True)

    expected = {folder.name: verdict_on(folder) for folder in sorted((out / "marked").iterdir())}
    expected |= {path.name: netmark.accuracy(path, data) for path in sorted((out / "models").iterdir())}
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def added_schemes(out, scratch):
    """Release 0.3 kept the format, but rebuilt `spread` and added `ties`."""
    data, model = netmark.load_data(glyphs(scratch / "glyphs.npz")), netmark.load(FIRST / "models/plain.safetensors")
    spread, ties = out / "marked" / "spread", out / "marked" / "ties"
    with cheap_keys(), patch.object(Plan, "within", lambda *_: Plan(400, 2000, 1000, 300, 1000)):
        for name in "first", "later":
            copies, _ = netmark.embed(model, data, key=spread / "owner.key", recipients=[name], budget=3)
        _, key = netmark.embed(model, data, "ties", out=ties / "model.safetensors", key=ties / "owner.key", budget=1)
    netmark.save(copies["later"], spread / "model.safetensors")
    pixels, breaker = varied_copies(data.test).inputs / 255, netmark.TieBreaker(key, out / "record")
    for client in "Ada", "Bo":
        breaker(pixels, model(pixels), client)
    sqlite3.connect(breaker.disk.file).execute("PRAGMA wal_checkpoint(TRUNCATE)")
    breaker.disk.file.with_suffix(".lock").unlink()
    expected = {folder.name: verdict_on(folder) for folder in (spread, ties)}
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (added_schemes if "release" in sys.argv[1] else main)(Path(sys.argv[1]), Path(scratch))
