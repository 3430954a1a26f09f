"""Verification over HTTP with the default settings, against one request at a time.

The server is a process of its own on 127.0.0.1. It takes 50 ms for each request, and fails 5% of them.
"""

import argparse
import io
import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import marked, table, trained
from PIL import Image

import netmark

LATENCY, FAILURES, TARGET = 0.05, 0.05, 8


@contextmanager
def serving(weights: Path, latency: float, failures: float) -> Iterator[str]:
    """The model's URL."""
    context = multiprocessing.get_context("spawn")
    ports = context.Queue()
    (server := context.Process(target=serve, args=(weights, latency, failures, ports), daemon=True)).start()
    try:
        yield f"http://127.0.0.1:{ports.get(timeout=120)}"
    finally:
        server.kill()


def serve(weights: Path, latency: float, failures: float, ports: Any) -> None:
    torch.set_num_threads(1)
    model = netmark.load(weights).requires_grad_(False)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self) -> None:
            body, due = self.rfile.read(int(self.headers["Content-Length"])), time.monotonic() + latency
            if self.path == "/invocations":
                pixels = torch.tensor(json.loads(body)["inputs"], dtype=torch.float32)
            else:
                pixels = (
                    torch.from_numpy(np.atleast_3d(np.array(Image.open(io.BytesIO(body))))).movedim(2, 0)[None] / 255
                )
            failed = random.random() < failures
            reply = b"" if failed else json.dumps({"predictions": model(pixels).argmax(1).tolist()}).encode()
            time.sleep(max(0, due - time.monotonic()))
            self.send_response(503 if failed else 200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    ports.put(server.server_port)
    server.serve_forever()


def timed(url: str, key: netmark.Key, **fields: Any) -> tuple[float, netmark.Verdict]:
    with tempfile.TemporaryDirectory() as journal:
        start = time.perf_counter()
        verdict = netmark.verify(netmark.Endpoint(url, journal=journal, **fields), key)
        return time.perf_counter() - start, verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="spread", help="One request at a time takes 5 minutes with spread.")
    parser.add_argument("--folder", type=Path, default=Path("runs/remote"), help="Where the model and key are kept.")
    args = parser.parse_args()

    digits, folder = netmark.load_data("digits"), args.folder / args.scheme
    _, key = marked(folder, trained(args.folder / "model.safetensors", "lenet5", digits), digits, args.scheme)
    with serving(folder / "marked.safetensors", LATENCY, FAILURES) as url:
        runs = {
            "JPEG uploads, one request at a time": timed(url, key, send="jpeg", concurrency=1),
            "JPEG uploads, default settings": timed(url, key, send="jpeg"),
            "MLflow tensors in batches, default settings": timed(f"{url}/invocations", key),
        }
    (slow, expected), (fast, found), _ = runs.values()
    table(
        ["Run", "Seconds", "Times faster", "Queries", "Outcome", "log10 p"],
        (
            [
                name,
                f"{seconds:.1f}",
                f"{slow / seconds:.1f}",
                verdict.queries,
                verdict.outcome,
                f"{verdict.log10_p:.2f}",
            ]
            for name, (seconds, verdict) in runs.items()
        ),
    )
    if found != expected or found.outcome != "detected":
        sys.exit("The two runs of uploads must both detect the mark, with the same verdict.")
    if slow / fast < TARGET:
        sys.exit(f"The default settings must be at least {TARGET} times faster.")


if __name__ == "__main__":
    main()
