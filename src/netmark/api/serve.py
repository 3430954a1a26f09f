"""Serving a model, with its near-ties broken by each client's coins."""

import socket

from netmark.core import progress
from netmark.core.errors import NetmarkError
from netmark.core.files import PathLike
from netmark.core.key import KeyLike, as_key
from netmark.models.base import count_classes, weights_of
from netmark.models.formats import ArchLike, ModelLike, as_model
from netmark.models.libraries import imported
from netmark.models.wrapping import reading
from netmark.schemes.common.keys import ordinary, scheme_of
from netmark.schemes.tiebreaking import recorded
from netmark.schemes.tiebreaking.coins import TieBreaker


def serve(
    model: ModelLike,
    key: KeyLike,
    record: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    client_header: str = "X-Client",
    scores: bool = False,
    arch: ArchLike | None = None,
) -> None:
    """Answer POST requests until the process is stopped. It checks no credentials, so put it behind your gateway.

    Args:
        model: The model that the key was made with, or anything that `load` takes.
        key: A key of the scheme `ties`, or of `spread` with the option `ties`; or its file.
        record: The folder that keeps the tied queries. Several servers on one machine may share it.
        host: The address to listen on.
        port: 0 takes any that is free.
        client_header: The header in which the gateway names the client. Requests without it share one name.
        scores: Answer with each class's probability too. They show a thief which queries are ties.
        arch: As for `load`.

    Returns:
        Nothing, once the process gets SIGINT or SIGTERM.

    Raises:
        NetmarkError: If the key breaks no ties or does not fit the model, the folder cannot be written, or the port is
            taken.

    Examples:
        >>> netmark.serve(model, "ties.key", "record", port=8000)  # doctest: +SKIP
        >>> netmark.serve(marked, key, "record")
        Traceback (most recent call last):
        netmark.core...: This abstract key breaks no ties...
    """
    recorded.require_rule(key := as_key(key))
    scheme_of(key)
    module = reading(weights_of(as_model(model, arch)), key.shape, key.details)
    if (count := count_classes(module, ordinary(key).inputs)) != len(key.classes):
        raise NetmarkError(f"The model has {count:,} classes, and the key {len(key.classes):,}. Give the key's model.")
    uvicorn, _ = imported("uvicorn", "serve"), imported("starlette", "serve")
    from netmark.schemes.tiebreaking.server import application

    app = application(module, TieBreaker(key, record), client_header, scores)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise NetmarkError(f"Cannot listen on {host}, port {port}: {error}. Choose another.") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        progress.note(f"Serving on {host}, port {listener.getsockname()[1]}")
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, server_header=False)).run([listener])
