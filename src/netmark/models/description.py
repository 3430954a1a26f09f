"""What a checkpoint does not say about itself: its architecture, preprocessing and class names."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, StringConstraints, field_validator, model_validator

from netmark.core import labelmap
from netmark.core.catalogue import PRETRAINED
from netmark.core.errors import NetmarkError, first_line
from netmark.core.files import PathLike
from netmark.core.options import Options, field_name
from netmark.core.records import Details
from netmark.core.samples import Shape, numbered
from netmark.models.base import Framing, Interpolation, Spec

MAX_SIDE = 4096
MAX_CHANNELS = 64
MAX_CONFIG_BYTES = 32 * 2**20

DescriptionLike = PathLike | Mapping[str, Any]
Size = PositiveInt | tuple[PositiveInt, PositiveInt]

_PREPROCESSING = {"size", "resize", "interpolation", "mean", "std"}
_EXAMPLE = """\
size = 224                    # or [height, width]
resize = 256                  # the shorter side, before the centre is cut out; leave it out to squash
interpolation = "bilinear"
mean = [0.485, 0.456, 0.406]  # one value for each channel
std = [0.229, 0.224, 0.225]
classes = ["cat", "dog"]      # optional, in the order of the outputs; or the path of a labels file"""


class Description(Options):
    """Comes from the user's `arch`, or from a library's configuration. Whatever is left out is unknown."""

    arch: Annotated[str, StringConstraints(strip_whitespace=True)] = ""
    arguments: Details = {}  # noqa: RUF012  # pydantic copies it
    size: Size | None = None
    resize: Size | None = None
    interpolation: Interpolation = "bilinear"
    rounding: Literal["even", "down"] = "even"
    mean: tuple[float, ...] = Field((), max_length=MAX_CHANNELS)
    std: tuple[PositiveFloat, ...] = ()
    classes: tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...] = ()

    @field_validator("arch")
    @classmethod
    def _usual_spelling(cls, arch: str) -> str:
        library, colon, name = (part.strip() for part in arch.partition(":"))
        if "/" in arch:  # a folder, or a name on the hub
            return f"{library.lower()}:{name}" if library.lower() == "pretrained" else arch
        if library.lower() in ("timm", "pretrained", "torchvision", "torchvision.models"):
            return f"{library.removesuffix('.models')}:{name}".lower()
        return f"{library}:{name}" if colon else arch.lower()

    @field_validator("interpolation", mode="before")
    @classmethod
    def _any_case(cls, name: Any) -> str:
        return str(name).strip().lower()

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_channel(cls, values: Any) -> Any:
        return [values] if isinstance(values, int | float | str) else values

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.size or self.resize or self.mean or self.std) and not (self.size and self.mean and self.std):
            raise ValueError("give size, mean and std together. For plain pixels, each mean is 0 and each std is 1")
        if len(self.mean) != len(self.std):
            raise ValueError("mean and std each take one value for each channel")
        if max(*pair(self.size or 0), *pair(self.resize or 0)) > MAX_SIDE:
            raise ValueError(f"size and resize are limited to {MAX_SIDE} pixels a side")
        check_classes(len(self.classes))
        return self

    @classmethod
    def of(cls, spec: Spec) -> Self:
        if len(spec.shape) != 3:
            raise NetmarkError("A description is for a model of images, and this model is none. Leave `arch` out.")
        if spec.shape[0] > MAX_CHANNELS:
            raise NetmarkError(
                f"The model takes {spec.shape[0]:,} channels, and the limit is {MAX_CHANNELS}. Check it."
            )
        fields = spec.model_dump(exclude={"shape", "framing", "processor"})
        fields |= spec.framing.model_dump(exclude={"details"})
        for name in ("mean", "std"):
            fields[name] *= spec.shape[0] // (len(fields[name]) or 1)
        return cls.parse(fields | {"size": spec.shape[1:]})

    def require_preprocessing(self) -> None:
        if self.size is None:
            raise undescribed(self.arch)

    @property
    def shape(self) -> Shape:
        if self.size is None:
            raise undescribed(self.arch)
        return (len(self.mean), *pair(self.size))

    @property
    def framing(self) -> Framing:
        return Framing(resize=self.resize, interpolation=self.interpolation, rounding=self.rounding)

    def over(self, recorded: "Description") -> "Description":
        """What the model records, with this description's class names and preprocessing in place of its own."""
        if self.arch and self.arch != recorded.arch:
            raise NetmarkError(f"The model records that it is {recorded.arch}, not {self.arch}. Leave `arch` out.")
        stated = self.model_dump(include=_PREPROCESSING if self.size else set())
        stated |= self.model_dump(include={"rounding"}, exclude_defaults=True)
        arguments = recorded.arguments | self.arguments
        return recorded.but(**stated, classes=self.classes or recorded.classes, arguments=arguments)

    def spec(self, count: int) -> Spec:
        """For a network with `count` outputs."""
        if len(self.classes) not in (0, count):
            raise NetmarkError(
                f"The model has {count} outputs, but {len(self.classes)} class names. Give one name for each output."
            )
        fields = self.model_dump(include={"arch", "arguments", "mean", "std"})
        return Spec(shape=self.shape, classes=self.classes or numbered(count), framing=self.framing, **fields)


def undescribed(arch: str = "") -> NetmarkError:
    # Only an architecture that the user has to name belongs in their description.
    line = f'arch = "{arch}"\n' if arch and not arch.startswith("transformers:") else ""
    return NetmarkError(
        "The model does not record its preprocessing. Write it down as it was in training, in a file such as "
        f"model.toml, and give that file as --arch (in Python, arch=):\n\n{line}{_EXAMPLE}"
    )


def check_limits(spec: Spec) -> None:
    check_classes(len(spec.classes))
    if len(spec.shape) == 3:
        Description.of(spec)
    elif not (spec.shape and len(spec.mean) == len(spec.std) in (1, spec.shape[0])):
        raise NetmarkError("The model's normalisation does not fit its inputs. Restore its file from a copy.")


def check_classes(count: int) -> None:
    if count > labelmap.MAX_CLASSES:
        raise NetmarkError(f"The model has {count:,} classes, and the limit is {labelmap.MAX_CLASSES:,}. Check it.")


def pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def read(arch: DescriptionLike | None) -> Description:
    """The user's `arch`: a name, the path of a TOML file, or that file's fields."""
    if arch is None or isinstance(arch, Mapping):
        return _stated(arch or {}, Path())
    if not os.fspath(arch).strip().lower().endswith(".toml"):
        return Description.parse({"arch": os.fspath(arch)})
    file = Path(arch).expanduser()
    try:
        return _stated(tomllib.loads(config_text(file)), file.parent)
    except NetmarkError as error:
        raise NetmarkError(f"Cannot use {file}. {error}") from None
    except (ValueError, OSError, RecursionError) as error:
        cause = first_line(error).rstrip(".")
        raise NetmarkError(f"Cannot use {file}, which should be TOML in UTF-8. {cause}.") from None


def is_pretrained(arch: object) -> bool:
    return isinstance(arch, str | os.PathLike | Mapping) and read(arch).arch.startswith(PRETRAINED)


def _stated(fields: Mapping[str, Any], folder: Path) -> Description:
    """Only the user may name a labels file: a library's configuration never comes this way."""
    classes = {name: labelmap.names(value, folder) for name, value in fields.items() if field_name(name) == "classes"}
    return Description.parse({**fields, **classes})


def config_text(file: Path) -> str:
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"It is larger than the limit of {MAX_CONFIG_BYTES // 2**20} MiB")
    return file.read_text("utf-8-sig")
