"""`spread` and `ties` on spoken digits, with default options and fresh keys.

Give the folder `recordings` of the Free Spoken Digit Dataset. Each speaker said each digit 50 times: the owner has
takes 20 to 49, the thief takes 10 to 19, and nothing is trained on takes 0 to 9.
"""

import argparse
import io
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
import torch
import uvicorn
from common import cached, marked, table, trained
from side_effects import LEVELS, TESTS, accused
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from torch import Tensor, nn

import netmark
from netmark.core.samples import Data, Samples, floats
from netmark.modalities.audio import sounds
from netmark.modalities.audio.guards import TRANSFORMS, Degradation
from netmark.models.base import accuracy, correct, run
from netmark.training import seeded

RATE = 8000
STUDENTS = {"mel-cnn": 10, "wave-cnn": 20}
"""With their epochs. The second learns more slowly."""
Row = list[Any]
"""A suspect's accuracy, -log10 p, the tilt's z, and the queries."""


def takes(folder: Path, first: int, last: int) -> tuple[list[Path], list[str]]:
    files = [file for file in sorted(folder.glob("*.wav")) if first <= int(file.stem.split("_")[2]) <= last]
    return files, [file.name[0] for file in files]


def whole(folder: Path, first: int, last: int, model: nn.Module) -> Samples:
    data = netmark.load_data(takes(folder, first, last), model.spec.shape, model.spec.framing)
    return data.train + data.test


class Hers(Data):
    """The thief holds all of `test`, since accuracy is measured elsewhere."""

    def thief_split(self, share: float = 0.5) -> tuple[Samples, Samples]:
        return self.test, self.test[:100]


def verified(suspect: Any, key: netmark.Key, unseen: Samples, model: Any = None, **options: Any) -> Row:
    verdict = netmark.verify(suspect, key, **options)
    return [accuracy(model or suspect, unseen), -verdict.log10_p, verdict.details.get("z", 0), verdict.queries]


@contextmanager
def served(model: nn.Module) -> Iterator[str]:
    """A server that takes uploads and answers with a label, and shares no code with netmark."""

    async def answer(request: Request) -> JSONResponse:
        clip, rate = soundfile.read(io.BytesIO(await request.body()), dtype="float32")
        if rate != RATE:
            return JSONResponse({"error": "8 kHz only"}, 400)
        with torch.no_grad():
            logits = model(nn.functional.pad(torch.from_numpy(clip), (0, RATE - len(clip)))[None, None])
        return JSONResponse({"label": str(int(logits.argmax()))})

    app = Starlette(routes=[Route("/", answer, methods=["POST"])])
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


class Int8(nn.Module):
    def __init__(self, model: nn.Module, folder: Path) -> None:
        from onnxruntime import InferenceSession
        from onnxruntime.quantization import QuantType, quantize_dynamic

        super().__init__()
        self.file = folder / "int8.onnx"
        netmark.export(model, folder / "marked.onnx")
        quantize_dynamic(folder / "marked.onnx", self.file, weight_type=QuantType.QInt8)
        self.session = InferenceSession(self.file)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, {"inputs": inputs.numpy()})[0])


def survival(folder: Path, model: nn.Module, key: netmark.Key, hers: Data, unseen: Samples) -> dict[str, Row]:
    rows = {"Intact": verified(model, key, unseen)}
    rows["ONNX, int8"] = verified((int8 := Int8(model, folder)).file, key, unseen, int8)
    with served(model) as url:
        rows["Behind a server: WAV in, labels out"] = verified(
            netmark.Endpoint(url=url, send="wav"), key, unseen, model
        )
    for name, transform in TRANSFORMS.items():
        for amount in transform.ladder[-2:]:
            guard = Degradation(model, name, amount, RATE)
            rows[f"`{name}`, {transform.unit} {amount:g}"] = verified(guard, key, unseen)
    tunings = {"`fine-tune`, on her labels": {"with_aux": False}, "`fine-tune`, as by default": {}}
    for name, options in tunings.items():
        rows[name] = verified(netmark.attack(model, "fine-tune", hers, **options).model, key, unseen)
    return rows


def queries(own: Samples, count: int) -> Samples:
    """Her clips, and altered copies of them."""
    with seeded(0):
        copies = own[torch.arange(count - len(own)) % len(own)]
        altered = [sounds.quantised(sounds.varied(floats(part), 2.0)) for part in copies.batches(100)]
    return own + Samples(torch.cat(altered), copies.labels)


def stolen(answers: Samples, data: Data, key: netmark.Key, unseen: Samples, **options: Any) -> dict[str, Row]:
    taught = partial(netmark.train, data=replace(data, train=answers), seed=1, settings={"smoothing": 0})
    return {arch: verified(taught(arch, epochs=count), key, unseen, **options) for arch, count in STUDENTS.items()}


def under_ties(folder: Path, original: nn.Module, data: Data, asked: Samples, unseen: Samples) -> dict[str, Any]:
    _, key = marked(folder, original, data, "ties")
    breaker, logits = netmark.TieBreaker(key, record := folder / "record"), run(original, unseen)
    answers = breaker(asked.inputs, run(original, asked), "thief").argmax(1)
    others = torch.stack([breaker(unseen.inputs, logits, f"client {number}").argmax(1) for number in range(20)])
    lost = 100 * (accuracy(original, unseen) - float((others == unseen.labels).float().mean()))
    rows = stolen(asked.relabelled(answers), data, key, unseen, record=record)
    return {"rows": rows, "lost": lost, "ties": breaker.disk.counts()["thief"]}


def embedded(folder: Path, original: nn.Module, data: Data, unseen: Samples) -> Row:
    start = time.process_time()
    model, _ = marked(folder, original, data, "spread")
    seconds, lost = (
        time.process_time() - start,
        100 * (correct(original, unseen).float() - correct(model, unseen).float()),
    )
    loss = f"{lost.mean():.2f} ± {lost.std() / len(lost) ** 0.5:.2f}"
    return [
        f"{accuracy(original, unseen):.1%}",
        loss,
        f"{seconds:.0f}",
        f"{(folder / 'owner.key').stat().st_size / 1e6:.1f}",
    ]


def worst(runs: list[dict[str, Row]]) -> None:
    """Each column's worst over the keys."""
    rows = []
    for name in runs[0]:
        right, evidence, z, asked = zip(*(each[name] for each in runs), strict=True)
        found = f"{sum(each >= 6 for each in evidence)} of {len(runs)}"
        rows.append([name, f"{min(right):.1%}", found, f"{min(evidence):z.1f}", f"{min(z):.1f}", f"{max(asked):,}"])
    table(["Suspect", "Accuracy", "Detected", "-log10 p", "The tilt's z", "Queries"], rows)


def measure(args: argparse.Namespace) -> None:
    data = netmark.load_data(takes(args.recordings, 20, 49))
    original = trained(args.out / "mel-cnn.safetensors", "mel-cnn", data)
    unseen, own = (whole(args.recordings, first, first + 9, original) for first in (0, 10))
    hers, asked = Hers(**vars(data) | {"test": own}), queries(own, args.queries)
    costs, survived, tied, copies = [], [], [], []
    for number in range(args.keys):
        for folder in (ties := args.out / f"ties-{number}"), args.out / f"spread-{number}":
            folder.mkdir(exist_ok=True)
        costs.append(cached(folder / "cost.json", partial(embedded, folder, original, data, unseen)))
        model, key = marked(folder, original, data, "spread")
        survived.append(cached(folder / "survival.json", partial(survival, folder, model, key, hers, unseen)))
        tied.append(cached(ties / "stolen.json", partial(under_ties, ties, original, data, asked, unseen)))
        copies.append(model)
    answers = asked.relabelled(run(model, asked).argmax(1))
    tilted = [cached(folder / "stolen.json", partial(stolen, answers, data, key, unseen))]
    table(["Unmarked", "Points lost", "CPU seconds", "Key, MB"], costs)
    for title, runs in ("spread", survived), ("Stolen from spread", tilted), ("From ties", [t["rows"] for t in tied]):
        print(title, end="\n\n")
        worst(runs)
    table(["Ties", "Points lost"], ([each["ties"], f"{each['lost']:.2f}"] for each in tied))
    if args.pairs:
        siblings = [trained(args.out / f"sibling-{seed}.safetensors", "mel-cnn", data, seed=seed) for seed in (1, 2)]
        counts = accused(key, [original, *siblings, *copies[:-1]], args.pairs)
        rows = ([name, *(counts[name, level] for level in LEVELS)] for name in (*TESTS.values(), "The verdict"))
        table([f"{args.pairs:,} pairs", *(f"Accused at {level}" for level in LEVELS)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--keys", type=int, default=3)
    parser.add_argument("--queries", type=int, default=7200, help="of a thief who steals labels")
    parser.add_argument("--pairs", type=int, default=1000, help="of an honest sibling and a fresh secret")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.out.mkdir(parents=True, exist_ok=True)
    measure(args)


if __name__ == "__main__":
    main()
