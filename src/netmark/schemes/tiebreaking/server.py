"""The web application behind `netmark serve`. It takes one file as the body, or a batch as JSON, at any path."""

import json
import logging
from typing import Any

import torch
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from torch import Tensor, nn

from netmark.core.errors import NetmarkError, first_line
from netmark.core.key import Key
from netmark.core.samples import floats
from netmark.models.base import Framing, device_of, spec_of
from netmark.schemes.tiebreaking.coins import TieBreaker

MOST_BYTES, MOST_INSTANCES = 32 * 2**20, 1024
ANONYMOUS = "anonymous"


def application(model: nn.Module, breaker: TieBreaker, client_header: str, scores: bool) -> Starlette:
    key, spec, device = breaker.key, spec_of(model.eval()), device_of(model)
    breaker.is_inside = True

    def answered(body: bytes, client: str) -> tuple[dict[str, Any], int]:
        try:
            is_batch = body.lstrip().startswith(b"{")
            framing = spec.framing if spec else Framing(details=key.details)
            given = _instances(body, key) if is_batch else key.modality.received(body, key.shape, framing)
            inputs = floats(given)  # as it is stored, since the record must hold what the model saw
            with torch.no_grad():
                logits, ties = breaker.settled(inputs, model(inputs.to(device)), client)
        except NetmarkError as error:
            return {"error": str(error)}, 400
        try:
            breaker.keep(ties)
        except NetmarkError as error:  # an answer that is not on record would be a loss of accuracy for nothing
            logging.getLogger("netmark").error("%s", error)
            return {"error": "The server cannot write its record."}, 503
        answers: list[dict[str, Any]] = [{"label": key.classes[index]} for index in logits.argmax(1).tolist()]
        for answer, row in zip(answers, logits.softmax(1).tolist() if scores else (), strict=False):
            answer |= {"labels": key.classes, "scores": row}
        return {"predictions": answers} if is_batch else answers[0], 200

    async def predict(request: Request) -> JSONResponse:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                return JSONResponse({"error": f"A request may have up to {MOST_BYTES // 2**20} MiB."}, 413)
        named = request.headers.get(client_header, "").encode("latin-1").decode(errors="replace")
        return JSONResponse(*await run_in_threadpool(answered, bytes(body), named or ANONYMOUS))

    return Starlette(routes=[Route("/{path:path}", predict, methods=["POST"])])


def _instances(body: bytes, key: Key) -> Tensor:
    cause = "it has no such list"
    try:
        if isinstance(given := json.loads(body).get("instances"), list) and 0 < len(given) <= MOST_INSTANCES:
            return key.modality.internal(given, key.shape, key.details)
    except (ValueError, TypeError, RecursionError, OverflowError) as error:
        cause = first_line(error).rstrip(".")
    raise NetmarkError(f'Send {{"instances": [...]}} with 1 to {MOST_INSTANCES:,} {key.modality.noun}: {cause}.')
