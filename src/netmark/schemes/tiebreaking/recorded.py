"""A record of ties inside a key, and the test of a suspect against it.

For a model made without a client's answers, her coins are fair and independent of what it says. So of the recorded
queries that it answers with one of their two classes, the number that follow her coins is binomial.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from netmark.core import memory, stats
from netmark.core.errors import Inconclusive, KeyRejected, NetmarkError, unknown
from netmark.core.files import PathLike
from netmark.core.key import RECORDED, Key
from netmark.core.streams import Stream
from netmark.core.suspect import DECLINED, Suspect
from netmark.schemes.common.base import Finding
from netmark.schemes.tiebreaking.record import Tie, TieRecord

ASSUMES = "that the record is whole, and not a selection"

_DEPTHS = 64, 256, 1024, 4096
"""How many of a client's ties each look uses."""
_MOST_ROWS, _MOST_BYTES = 200_000, 2**30
_INPUTS, _TIES, _CLIENTS = (f"{RECORDED}{part}" for part in ("inputs", "ties", "clients"))
_NAMES = TypeAdapter(list[str])


class TooFew(Inconclusive):
    pass


def coin(bound: Stream, tie: Tie) -> bool:
    """Whether the answer is the higher of the two classes."""
    return bool((bound / json.dumps(["tie", *tie[:4]])).seed[0] & 1)


def require_rule(key: Key) -> None:
    if "tie_rule" not in key.claim:
        raise NetmarkError(
            f"This {key.scheme} key breaks no ties. Embed with `--scheme ties`, or with spread and `--set ties=0.2`."
        )


def has_record(key: Key) -> bool:
    return _TIES in key.extras


def holding(key: Key, clients: Sequence[str], ties: Sequence[Tie]) -> Key:
    """The key with these ties, in place of any that it had. A test pays for all the `clients`."""
    places, kind = {name: place for place, name in enumerate(clients)}, key.modality.stored_type
    joined = bytearray().join(tie.input for tie in ties)
    inputs = torch.from_numpy(np.frombuffer(joined, np.uint8)).view(kind) if ties else torch.empty(0, dtype=kind)
    parts = {
        _INPUTS: inputs.view(len(ties), *key.shape),
        _TIES: torch.tensor([(places[tie.client], *tie[1:4]) for tie in ties], dtype=torch.int64).view(-1, 4),
        _CLIENTS: torch.frombuffer(bytearray(_NAMES.dump_json([*clients])), dtype=torch.uint8),
    }
    return replace(key, extras={**key.extras, **parts})


def from_disk(key: Key, folder: PathLike, only: Sequence[str] = ()) -> Key:
    """Each client gets an equal part of the memory, so naming `only` some leaves more for those."""
    require_rule(key)
    record = TieRecord(folder, key, create=False)
    counts, size = record.counts(), math.prod(key.shape) * key.modality.stored_type.itemsize
    if strangers := [name for name in only if name not in counts]:
        raise unknown("client", strangers[0], counts)
    room, ties = min(_MOST_ROWS, min(_MOST_BYTES, memory.room()) // size), list[Tie]()
    waiting = sorted(set(only or counts), key=lambda name: (-counts[name], name))
    while waiting:
        ties += record.of(waiting[-1], min(_DEPTHS[-1], (room - len(ties)) // len(waiting)))
        waiting.pop()
    if not all(isinstance(tie.input, bytes) and len(tie.input) == size for tie in ties):
        raise NetmarkError(f"{record.file} is damaged. Restore it from a copy.")
    return holding(key, [*counts], ties)


def check(key: Key) -> None:
    ties = key.require(f"extras/{_TIES}", torch.int64, range(_MOST_ROWS + 1), 4, below=2**32)
    key.require(f"extras/{_INPUTS}", key.modality.stored_type, range(len(ties), len(ties) + 1), *key.shape)
    key.require(f"extras/{_CLIENTS}", torch.uint8, None)
    names = clients(key)
    sound = (ties[:, 0] < len(names)) & (ties[:, 2] < ties[:, 3]) & (ties[:, 3] < len(key.classes))
    if not sound.all() or len(set(names)) < len(names) or len(set(map(tuple, ties.tolist()))) < len(ties):
        raise KeyRejected.because("its record of ties is not one that a server keeps")


def clients(key: Key) -> list[str]:
    return _NAMES.validate_json(key.extras[_CLIENTS].numpy().tobytes())


def inputs(key: Key) -> Tensor:
    return key.extras[_INPUTS]


def tested(suspect: Suspect, key: Key, alpha: float, queries: int) -> Finding:
    """Looks deeper and deeper into the records of the clients who lead, within so many `queries`.

    Each client at each depth is paid for, whether or not she is looked at, so it is harmless that the coins choose.
    """
    names, ties = clients(key), key.extras[_TIES]
    order = ties[:, 0].argsort(stable=True)
    rows = dict(enumerate(order.split(ties[:, 0].bincount(minlength=len(names)).tolist()))) if len(ties) else {}
    longest = max(map(len, rows.values()), default=0)
    depths = [depth for number, depth in enumerate(_DEPTHS) if not number or _DEPTHS[number - 1] < longest]
    paid = math.log10(len(depths) * max(1, len(names)) * (2 if names[1:] else 1))
    if not stats.reaches(-longest * math.log10(2) + paid, alpha):
        raise TooFew(f"The record holds {longest} ties of any one client, too few to reach the level {alpha:g}.")

    follows = torch.zeros(len(ties), dtype=torch.int64)  # 1 for the coin's class, and -1 for the other
    asked, own, pooled = torch.zeros(len(ties), dtype=torch.bool), dict.fromkeys(rows, 0.0), 0.0
    for number, depth in enumerate(depths):
        room, chosen = (queries - int(asked.sum())) // (len(depths) - number), {}
        depth = depth if number else max(1, min(depth, room // len(rows)))
        for client in sorted(rows, key=own.__getitem__):
            if (room := room - int((~asked[rows[client][:depth]]).sum())) >= 0:
                chosen[client] = rows[client][:depth]
        if len(fresh := (wanted := torch.cat([order[:0], *chosen.values()]))[~asked[wanted]]):
            follows[fresh], asked[fresh] = _followed(suspect, key, names, fresh), True
        own |= {client: min(own[client], _tail(follows[part])) for client, part in chosen.items()}
        if not number and names[1:]:  # a thief may have spread her queries over many names
            pooled = _tail(follows) + math.log10(2)
        if stats.is_settled(min(own.values()) + paid, alpha):
            break

    named = {names[client]: p + paid for client, p in own.items() if stats.reaches(p + paid, alpha)}
    found = sorted(named, key=named.__getitem__)
    details = {"assumes": ASSUMES, "clients": len(names), "clients_log10_p": {name: named[name] for name in found}}
    return Finding(min(0.0, pooled, min(own.values()) + paid), details=details, recipients=found)  # type: ignore[arg-type]


def without_record(found: Finding) -> Finding:
    said = "No server's record was given, so the ties of your clients were not tested. Give it as --record."
    return replace(found, details=found.details | {"limited": said})


def _followed(suspect: Suspect, key: Key, names: list[str], rows: Tensor) -> Tensor:
    ties, answers = key.extras[_TIES][rows], suspect.grouped(suspect.labels(inputs(key)[rows]))
    coins = torch.tensor([coin(key.bound, Tie(names[client], *rest, b"")) for client, *rest in ties.tolist()])  # type: ignore[call-arg]
    low, high = ((answers == suspect.grouped(ties[:, side])) & (answers != DECLINED) for side in (2, 3))
    return (high.long() - low.long()) * (2 * coins.long() - 1)


def _tail(follows: Tensor) -> float:
    return stats.binomial_tail(int((follows > 0).sum()), int(follows.count_nonzero()), 0.5)
