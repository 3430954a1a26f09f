"""The owner's key: a 256-bit secret, and the tensors that verification needs beside it."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveInt, TypeAdapter
from torch import Tensor

from netmark.core import files, price, roster, tensorfile
from netmark.core.errors import KeyRejected, NetmarkError
from netmark.core.files import PathLike
from netmark.core.labelmap import MAX_CLASSES
from netmark.core.modality import Modality, modality_of
from netmark.core.records import Details
from netmark.core.samples import Shape
from netmark.core.streams import Stream

FORMAT = 2
RECORDED = "record_"
"""Extras whose names start so hold a server's record, which grows after the key is made and committed to."""
_STATED = "scheme", "options", "classes", "shape", "notes", "recipients", "cost"  # alike in a key and in its header
_DETAILS = TypeAdapter[Details](Details)

Side = int | range | None
"""The length of an axis: exactly this, any in a range, or any but 0."""


class _Header(tensorfile.Header):
    secret: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    scheme: str
    options: Details
    classes: Annotated[tuple[str, ...], Field(min_length=2)]
    shape: tuple[PositiveInt, ...]
    notes: dict[str, float | None]
    recipients: tuple[str, ...] = ()
    cost: Annotated[int, Field(ge=1, le=price.MOST_COST)] | None = None
    checksum: str = ""


@dataclass(frozen=True, eq=False)
class Key:
    """Whoever holds a key can verify the mark, and can remove it. Keep it secret."""

    scheme: str
    options: Details = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)
    shape: Shape
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    claim: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    """What is fixed before the labels or signs are drawn. Changing any of it redraws them all."""
    extras: Mapping[str, Tensor] = field(default_factory=dict, repr=False)
    """What comes after the draw. A verifier derives it again, or uses it only where it cannot help an accusation."""
    notes: Mapping[str, float | None] = field(default_factory=dict, repr=False)
    """What `embed` measured: `accuracy`, `accuracy_before`, `recall`, `control_recall` and `log10_p`."""
    recipients: tuple[str, ...] = field(default=(), repr=False)
    """Who has a copy. Each one's own mark follows from her place here, or in format 1 from her name."""
    cost: int | None = field(default_factory=price.cost_of_new_keys, repr=False)
    """log2 of scrypt's N in `bound`. None in a key of format 1, which only hashes."""
    register: roster.Register = field(default_factory=roster.Register, repr=False)

    @property
    def modality(self) -> Modality:
        return modality_of(self.shape).of_key(self)

    @cached_property
    def details(self) -> Details:
        """Of its inputs. See `Modality`."""
        if "details" not in self.claim:
            return {}
        try:
            return _DETAILS.validate_json(self.require("details", torch.uint8, None).numpy().tobytes())
        except ValueError:
            raise KeyRejected.because("it describes its inputs in a way that `embed` never does") from None

    def describing(self, details: Details) -> Self:
        written = bytearray(_DETAILS.dump_json(details))
        return self.claiming(details=torch.frombuffer(written, dtype=torch.uint8)) if details else self

    @property
    def stream(self) -> Stream:
        """Randomness for making the claim."""
        return Stream(self.secret) / "claim"

    @cached_property
    def bound(self) -> Stream:
        """Randomness for labels and signs. It depends on the secret and on the whole claim."""
        facts = [self.scheme, self.options, self.classes, self.shape]
        if self.cost is None:
            return Stream(self.secret) / "bound" / _digest(facts, self.claim)
        return Stream(price.stretched(self.secret, _digest([*facts, self.cost], self.claim), self.cost))

    def bound_to(self, recipient: str) -> Stream:
        """Randomness for one recipient's own labels or signs."""
        if self.cost is None:
            return self.bound / "recipient" / recipient
        return self.bound / "place" / self._places[recipient]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.recipients, 1)}

    def adding(self, names: Sequence[str]) -> Self:
        """The key with these recipients too. Each new one gets a place that nobody else has had."""
        if self.cost is None:
            return replace(self, recipients=tuple(dict.fromkeys((*self.recipients, *names))))
        return replace(self, recipients=self.register.entered(_tag(self.secret), self.recipients, names))

    @property
    def digest(self) -> str:
        """SHA-256 of all that the key holds. It discloses nothing, since the secret is among that."""
        return _checksum(*self._contents())

    @property
    def seal(self) -> Tensor:
        """Kept among the extras, it shows that neither the secret nor the claim has changed since."""
        return torch.from_numpy((self.bound / "seal").bytes(16))

    def require_seal(self) -> None:
        if not torch.equal(self.require("extras/seal", torch.uint8, 16), self.seal):
            raise KeyRejected.because("its seal is not the one that its secret gives")

    def claiming(self, **tensors: Tensor) -> Self:
        return replace(self, claim={**self.claim, **tensorfile.plain(tensors)})

    def keeping(self, **tensors: Tensor) -> Self:
        return replace(self, extras={**self.extras, **tensorfile.plain(tensors)})

    def require(self, name: str, dtype: torch.dtype | tuple[torch.dtype, ...], *sides: Side, below: int = 0) -> Tensor:
        """A tensor of the claim, or of the extras as `extras/NAME`, once it has this type and shape.

        Floats must be finite, and integers in [0, `below`) if that is given. The checksum proves none of this: whoever
        writes a key can compute it.
        """
        part, _, short = name.rpartition("/")
        tensor = (self.extras if part else self.claim).get(short)
        if tensor is None:
            raise KeyRejected.because(f"it lacks the tensor '{short}'")
        sound = (
            tensor.dtype in (dtype if isinstance(dtype, tuple) else (dtype,))
            and tensor.ndim == len(sides)
            and all(map(_fits, tensor.shape, sides))
            and (not tensor.is_floating_point() or bool(tensor.isfinite().all()))
            and (not below or bool(((tensor >= 0) & (tensor < below)).all()))
        )
        if not sound:
            raise KeyRejected.because(f"its tensor '{short}' has a type, shape or value that `embed` never gives it")
        return tensor

    def require_inputs(self, name: str, labels: str | None = None) -> Tensor:
        """Stored inputs of the key's shape, with a class for each in the tensor `labels`."""
        samples = self.require(name, self.modality.stored_type, None, *self.shape)
        if labels:
            self.require(labels, torch.int64, len(samples), below=len(self.classes))
        return samples

    def check(self) -> None:
        """Reject a key whose parts that are common to all schemes are unsound, as far as it has them."""
        if len(self.classes) > MAX_CLASSES or not 0 <= (self.notes.get("control_recall") or 0) <= 1:
            raise KeyRejected.because("its header holds values that `embed` never writes")
        if self.cost is not None and len(self._places) < len(self.recipients):
            raise KeyRejected.because("it gives one recipient two places")
        if self.claim.keys() & {"ordinary", "ordinary_labels"}:
            self.require_inputs("ordinary", "ordinary_labels")
        self.modality.check_key(self)

    def save(self, path: files.PathLike) -> None:
        """Write the key, and beside it its list of recipients, so that only you can read them.

        The list is written even if it is empty, so that a key without one is known to have been parted from it.

        Args:
            path: A file that does not exist yet. The list gets the same name with `.recipients` added.

        Returns:
            Nothing.

        Raises:
            NetmarkError: If the file exists, since a key is never replaced, or cannot be written.

        Examples:
            >>> from pathlib import Path
            >>> key.save("owner.key")
            >>> sorted(file.name for file in Path().iterdir())
            ['owner.key', 'owner.key.recipients']
        """
        files.write(path, self.packed(), secret=True)
        if self.cost is not None and not isinstance(self.recipients, roster.Partial):
            self.register.key = Path(path).expanduser().resolve()
            roster.start(self.register.key, _tag(self.secret), max(self.recipients, self.register.given, key=len))

    def packed(self) -> bytes:
        """The key file's content."""
        header, tensors = self._contents()
        header = header.model_copy(update={"checksum": _checksum(header, tensors)})
        return tensorfile.pack(files.KEY_TAG, header.model_dump_json(exclude_none=True), tensors)

    def _contents(self) -> tuple[_Header, dict[str, Tensor]]:
        tensors = {f"claim/{name}": tensor for name, tensor in self.claim.items()}
        tensors |= {f"extras/{name}": tensor for name, tensor in self.extras.items()}
        stated = {name: getattr(self, name) for name in _STATED}
        return _Header(format=1 if self.cost is None else FORMAT, secret=self.secret.hex(), **stated), tensors

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        """Read a key.

        Args:
            path: The file that `embed` or `save` wrote.

        Returns:
            The key, with any recipients that were added later and are listed beside it.

        Raises:
            NetmarkError: If the file is missing, is not a key, is damaged or altered, or comes from a newer netmark.

        Examples:
            >>> key.save("owner.key")
            >>> netmark.Key.load("owner.key")
            Key(scheme='abstract', shape=(1, 28, 28))
        """
        file = Path(path).expanduser()
        metadata, tensors = tensorfile.unpack(file, "key")
        if files.KEY_TAG not in metadata:
            raise NetmarkError(f"{file} is not a netmark key. Give the file that `embed` wrote for --key.")
        header = tensorfile.header(_Header, metadata[files.KEY_TAG], FORMAT, file)
        if header.checksum != _checksum(header, tensors) or (header.cost is None) != (header.format < 2):
            raise NetmarkError(f"The key {file} is damaged: it does not match its checksum. Restore it from a copy.")
        claim, extras = (
            {name.removeprefix(part): tensor for name, tensor in tensors.items() if name.startswith(part)}
            for part in ("claim/", "extras/")
        )
        secret = bytes.fromhex(header.secret)
        stated = {name: getattr(header, name) for name in _STATED}
        key = cls(secret=secret, claim=claim, extras=extras, **stated)
        key.check()
        if key.cost is None:
            return key.adding(roster.read(file))
        key.register.key = file.resolve()
        return replace(key, recipients=roster.placed(file, _tag(secret), key.recipients))


def _tag(secret: bytes) -> str:
    """Tells one key's list from another's, and discloses nothing."""
    return (Stream(secret) / "list").seed[:8].hex()


def _fits(length: int, side: Side) -> bool:
    return length in side if isinstance(side, range) else length > 0 if side is None else length == side


def _checksum(header: _Header, tensors: Mapping[str, Tensor]) -> str:
    return _digest(header.model_dump(mode="json", exclude={"checksum"}, exclude_none=True), tensors)


def _digest(facts: object, tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of content, not of a file's bytes, so that it does not depend on the safetensors version."""
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in names]
    digest = hashlib.sha256(json.dumps([facts, layout], sort_keys=True).encode())
    for name in names:
        if tensors[name].numel():  # an empty one may have strides that cannot be viewed as bytes
            digest.update(tensors[name].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


KeyLike = Key | PathLike


def as_key(key: KeyLike) -> Key:
    return key if isinstance(key, Key) else Key.load(key)
