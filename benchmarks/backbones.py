"""The default scheme on a pretrained backbone: what it costs, what it survives, and whom it accuses.

The owner marks the backbone from unlabelled inputs. The thief reuses it for a task of her own, given as --task, whose
inputs the owner has never seen. A sibling is the public backbone, or the thief's model of that task made from it.
"""

import argparse
import copy
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
import uvicorn
from common import cached, table
from onnxruntime.quantization import quantize_dynamic
from side_effects import LEVELS, accused
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from torch import Tensor, nn

import netmark
from netmark.attacks.common.base import Thief
from netmark.attacks.common.chain import resolved
from netmark.core.modality import load_inputs
from netmark.core.samples import Data, Samples
from netmark.models.base import run
from netmark.models.formats import as_model
from netmark.models.views import Landmarks, shipped

NEIGHBOURS, UNSEEN, QUERIES = 10, 1000, 2000


def neighbours(embeddings: Tensor) -> Tensor:
    rows = F.normalize(embeddings, dim=1)
    return (rows @ rows.T).fill_diagonal_(-2).topk(NEIGHBOURS).indices


def behind_a_server(model: nn.Module, key: netmark.Key) -> netmark.Verdict:
    """It speaks OpenAI's embeddings for text, and TensorFlow Serving for pictures."""

    async def answer(request: Request) -> JSONResponse:
        body = await request.json()
        rows = run(model, key.modality.internal(body.get("input") or body["instances"], key.shape, {})).tolist()
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return JSONResponse({"data": data} if "input" in body else {"predictions": rows})

    path = "/v1/embeddings" if key.modality.name == "text" else "/v1/models/backbone:predict"
    server = uvicorn.Server(uvicorn.Config(Starlette(routes=[Route(path, answer, methods=["POST"])]), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            return netmark.verify(url, key)
        finally:
            server.should_exit = True
            thread.join()


def in_int8(model: nn.Module, key: netmark.Key) -> netmark.Verdict:
    with tempfile.TemporaryDirectory() as folder:
        netmark.export(model, whole := Path(folder, "whole.onnx"))
        quantize_dynamic(whole, small := Path(folder, "small.onnx"), op_types_to_quantize=["MatMul"])
        return netmark.verify(small, key)


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        fed = {"size": args.size, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]} if args.size else None
        self.args, self.public = args, as_model(args.model, fed)
        inputs = Data.without_labels(load_inputs(args.data, self.public.spec.shape)).train
        parts = inputs.sample(args.owned + UNSEEN + QUERIES).inputs
        self.owned, self.unseen, self.queries = parts.split([args.owned, UNSEEN, QUERIES])

    def attacked(self, model: nn.Module, key: netmark.Key, name: str, **options: Any) -> tuple[nn.Module, float | None]:
        """With her accuracy, if she has a task."""
        view = Landmarks.at(model, key.claim["landmarks"])
        own = Samples(self.queries[:20], run(view, self.queries[:20]).argmax(1))
        thief = Thief(view.eval(), own, self.queries, view.classes, False, 0)
        (*_, output) = (each for each in resolved(name, options).run(thief) if each.offered)
        return shipped(output.model), output.accuracy

    def thieves(self) -> dict[str, tuple[str, dict[str, Any]]]:
        task = {"task": self.args.task, "samples": self.args.samples}
        return {
            "A linear probe": ("transfer", task | {"layers": "last", "rate": 0.001, "epochs": 0.1}),
            "Fine-tuned gently": ("transfer", task | {"rate": self.args.gentle, "epochs": self.args.epochs}),
            "Turned at random": ("project", {"kept": 1}),
            "Projected to a quarter": ("project", {"kept": 0.25}),
        } | {name: (name, {}) for name in self.args.attacks}

    def marked(self, folder: Path) -> tuple[nn.Module, netmark.Key]:
        def embed() -> float:
            start = time.process_time()
            netmark.embed(
                self.public,
                Data.without_labels(self.owned),
                out=folder / "marked.safetensors",
                key=folder / "owner.key",
            )
            return time.process_time() - start

        folder.mkdir(parents=True, exist_ok=True)
        cached(folder / "seconds.json", embed)
        return as_model(folder / "marked.safetensors"), netmark.Key.load(folder / "owner.key")

    def cost(self, model: nn.Module, key: netmark.Key) -> list[float]:
        before, after = (run(each, self.unseen) for each in (self.public, model))
        layer = Landmarks.at(self.public, key.claim["landmarks"]).layer
        kept = (neighbours(after)[:, :, None] == neighbours(before)[:, None]).any(2).float()
        same = (layer(before).argmax(1) == layer(after).argmax(1)).float()
        return [float(part.mean()) for part in (same, kept, kept[:, 0], F.cosine_similarity(before, after))]

    def suspects(self, model: nn.Module, key: netmark.Key) -> dict[str, Callable[[], list[float | None]]]:
        def found(verify: Callable[..., netmark.Verdict]) -> list[float | None]:
            return [-verify(model, key).log10_p, None]

        def stolen(name: str, options: dict[str, Any]) -> list[float | None]:
            result, accuracy = self.attacked(model, key, name, **options)
            labels = lambda batch: run(result, key.modality.internal(batch, key.shape, {})).argmax(1)  # noqa: E731
            return [-netmark.verify(result if accuracy is None else labels, key).log10_p, accuracy]

        plain = {"Intact": netmark.verify, "In int8": in_int8, "Behind a server": behind_a_server}
        return {name: partial(found, verify) for name, verify in plain.items()} | {
            label: partial(stolen, *thief) for label, thief in self.thieves().items()
        }

    def siblings(self, key: netmark.Key) -> dict[str, Any]:
        made = [
            self.attacked(copy.deepcopy(self.public), key, name, **options)
            for name, options in [*self.thieves().values()][:2]
        ]
        counts = accused(key, [self.public, *(model for model, _ in made)], self.args.pairs)
        shares = [counts["The verdict", level] / self.args.pairs for level in LEVELS]
        return {"accuracies": [accuracy for _, accuracy in made], "accused": shares}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True, help="the owner's inputs, and others that measure the cost")
    parser.add_argument("--task", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", type=int, help="the side of a picture, if not the model's own")
    parser.add_argument("--owned", type=int, default=3000)
    parser.add_argument("--samples", type=int, default=2000, help="that the thief trains on")
    parser.add_argument("--gentle", type=float, default=2e-5, help="her learning rate")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--attacks", nargs="*", default=[], help="more, with their default options")
    parser.add_argument("--keys", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=1000)
    args = parser.parse_args()
    netmark.tune_allocator()
    bench, costs, results = Bench(args), [], {}
    for number in range(args.keys):
        model, key = bench.marked(folder := args.out / str(number))
        shares = cached(folder / "cost.json", partial(bench.cost, model, key))
        costs.append([number + 1, f"{cached(folder / 'seconds.json', float):.0f}", *(f"{each:.3f}" for each in shares)])
        for label, measure in bench.suspects(model, key).items():
            results.setdefault(label, []).append(cached(folder / f"{label}.json", measure))
    table(["Key", "CPU seconds", "Same landmark", "Ten nearest kept", "Nearest among the ten", "Cosine"], costs)
    rows = ([label, f"{min(p for p, _ in each):.1f}", each[0][1] or ""] for label, each in results.items())
    table(["Suspect", "Least -log10 p", "Her accuracy, first key"], rows)
    if args.pairs:
        print(cached(args.out / "siblings.json", partial(bench.siblings, key)))


if __name__ == "__main__":
    main()
