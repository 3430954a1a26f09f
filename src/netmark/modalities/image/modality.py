"""Pictures: stored as 8-bit NCHW pixels, and fed to a model as floats in [0, 1]."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netmark.core.errors import KeyRejected
from netmark.core.key import Key
from netmark.core.modality import DataLike, Modality
from netmark.core.records import Details
from netmark.core.samples import Data, Samples, Shape, floats
from netmark.core.streams import Stream
from netmark.modalities.image import pictures
from netmark.modalities.image.span import ImageWrappers, Span
from netmark.models.base import Framing, Spec, device_of, predict, run, spec_of
from netmark.training import seeded

_FLIPS = (), (2,), (3,), (2, 3)
_MOST_VALUES = 200_000_000
_WIDEST_BORDER = 4096
_SKETCH = 8


class Image(Modality):
    name = "image"
    noun = "images"
    rank = 3
    stored_type = torch.uint8
    default_scheme = "spread"
    stand_in_words = "equal parts of abstract pictures, turned copies and blends of her own images"
    contract = "pixels in [0, 1]"

    def load(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        from netmark.modalities.image.data.load import load_images  # verifying reads no data

        return load_images(source, shape, framing)

    def load_inputs(self, source: DataLike, shape: Shape, details: Details) -> Tensor:
        from netmark.modalities.image.data.load import load_pixels

        return load_pixels(source, shape, details)

    def load_unlabelled(self, source: DataLike, shape: Shape | None, framing: Framing | None) -> Data:
        from netmark.modalities.image.data.load import load_unlabelled

        return Data.without_labels(load_unlabelled(source, shape, framing), framing.details if framing else None)

    def stored(self, inputs: Tensor) -> Tensor:
        return pictures.quantised(inputs)

    def external(self, inputs: Tensor, details: Details) -> Tensor:
        return span.widened(inputs) if (span := Span.of(details)) else inputs

    def internal(self, given: Any, shape: Shape, details: Details) -> Tensor:
        if (span := Span.of(details)) and np.shape(given)[1:] == shape:
            return span.narrowed(np.asarray(given))
        return super().internal(given, shape, details)

    def normalisation(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        std, mean = torch.std_mean(inputs, (0, 2, 3))
        return mean, std.clamp(min=0.01)

    def varied(self, inputs: Tensor, strength: Tensor | float = 1.0) -> Tensor:
        return pictures.varied(inputs, strength)

    def made_up(self, stream: Stream, count: int, key: Key) -> Tensor:
        return pictures.abstract(stream, count, key.shape)

    def noise(self, stream: Stream, count: int, key: Key) -> Tensor:
        return pictures.static(stream, count, key.shape)

    def stand_in(self, own: Samples) -> Tensor:
        """12 for each of her own, as Lee et al. have on MNIST."""
        count = max(1, min(4 * len(own), 20_000, _MOST_VALUES // 3 // own.inputs[0].numel()))
        parts = []
        with seeded(0):
            for number, index in enumerate(torch.randint(len(own), (count,)).split(500)):
                first, second = floats(own.inputs[index]), floats(own.inputs[torch.randint_like(index, len(own))])
                turned = self.augmented(first.flip(2), self.extent(own.shape) // 8, flip=True)
                blends = torch.lerp(first, second, torch.rand(len(index), 1, 1, 1))
                drawn = pictures.abstract(Stream(b"stand-in") / number, len(index), own.shape)
                parts += [drawn, self.stored(turned), self.stored(blends)]
        return torch.cat(parts)

    def moved(self, inputs: Tensor, moves: Tensor) -> Tensor:
        return pictures.moved(inputs, moves)

    def blended(self, first: Tensor, second: Tensor, shares: Tensor) -> Tensor:
        weights = shares.int().view(-1, 1, 1, 1)
        return ((weights * first + (256 - weights) * second + 128) >> 8).byte()

    def cropped(self, inputs: Tensor) -> Tensor:
        return pictures.cropped(inputs)

    def packed(self, inputs: Tensor, room: int) -> Tensor:
        if inputs.nbytes <= room or inputs.shape[1] not in (1, 3):
            return super().packed(inputs, room)
        return pictures.as_jpegs(inputs, room)

    def unpacked(self, packed: Tensor, shape: Shape, most: int) -> Tensor:
        return pictures.from_jpegs(packed, shape, most)

    def sketch(self, inputs: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(inputs, _SKETCH).flatten(1)

    def received(self, content: bytes, shape: Shape, framing: Framing) -> Tensor:
        from netmark.modalities.image.data.pictures import decode_one

        return decode_one(content, shape, framing)

    def augmented(self, inputs: Tensor, shift: int, flip: bool) -> Tensor:
        return pictures.augmented(inputs, shift, flip)

    def extent(self, shape: Shape) -> int:
        return min(shape[1:])

    def fine_tuning_rate(self, shape: Shape) -> float:
        """Lee et al.'s rate for small grey images, for those up to 32 pixels, or for larger ones."""
        return 1e-4 if max(shape[1:]) > 32 else 0.01 if shape[0] == 1 else 5e-4

    def clipped(self, inputs: Tensor) -> Tensor:
        return inputs.clamp(0, 1)

    def occluded(self, inputs: Tensor, share: float) -> Tensor:
        def band(side: int) -> Tensor:
            centre, width = torch.rand(2, len(inputs), 1, 1, device=inputs.device)
            return ((torch.arange(side, device=inputs.device) + 0.5) / side - centre).abs() < share * width / 2

        patch = band(inputs.shape[2])[..., None] & band(inputs.shape[3])[:, :, None]
        return torch.where(patch, torch.rand_like(inputs), inputs)

    def pretext(self, inputs: Tensor, classes: int) -> Samples:
        """Telling which way each image was flipped."""
        parts = inputs.tensor_split(len(flips := _FLIPS[:classes]))
        labels = torch.cat([torch.full((len(part),), number) for number, part in enumerate(parts)])
        return Samples(torch.cat([part.flip(axes) for part, axes in zip(parts, flips, strict=True)]), labels)

    def preprocessing(self, spec: Spec) -> dict[str, Tensor]:
        kept = {"pixel_mean": torch.tensor(spec.mean), "pixel_std": torch.tensor(spec.std)}
        sides = torch.tensor(spec.shape[1:])
        cut = torch.tensor(spec.framing.uncropped(*spec.shape[1:])) - sides
        if cut.any() and (cut >= 0).all():  # what the crop takes from above and below, and from left and right
            first = torch.tensor([*map(spec.framing.margin, (sides + cut).tolist(), sides.tolist())])
            kept["border"] = torch.stack([first, cut - first], 1)
        return kept

    def check_key(self, key: Key) -> None:
        if (span := Span.of(key.details)) and len(span.low) != key.shape[0]:
            raise KeyRejected.because("its range of values does not fit its images")
        if key.claim.keys() & {"pixel_mean", "pixel_std"}:
            for name in ("pixel_mean", "pixel_std"):
                shared = name in key.claim and key.claim[name].numel() == 1
                key.require(name, (torch.float32, torch.float64), 1 if shared else key.shape[0])
        if "border" in key.claim:
            key.require("border", torch.int64, 2, 2, below=_WIDEST_BORDER)

    def better_preprocessing(self, model: nn.Module, data: Data) -> str:
        # Reading data needs no model formats.
        from netmark.models.pairing import CLEAR_GAIN, FEWEST, clearly_better, examined

        # Not balanced: larger inputs override a model's proper bias against rare classes, which would pass for a gain.
        sample = data.train.sample(FEWEST)
        right = predict(model, sample) == sample.labels
        before = float(right.float().mean())
        if before > 1 - CLEAR_GAIN:
            return ""
        std, mean = torch.std_mean(floats(sample[:64].inputs), (0, 2, 3))
        measured = tuple(mean.tolist()), tuple(std.clamp(min=0.01).tolist())
        written = "the data's own mean {} and std {}".format(*(",".join(f"{v:.3f}" for v in part) for part in measured))
        usual = _USUAL | {written: measured}
        results = {
            name: run(model, sample, _normalised(model, other)).argmax(1) == sample.labels
            for name, other in usual.items()
            if len(other[0]) in (1, sample.shape[0])
        }
        name, now_right = max(results.items(), key=lambda result: int(result[1].sum()))
        after = float(now_right.float().mean())
        if after - before < max(CLEAR_GAIN, (1 - before) / 3) or not clearly_better(now_right, right, 1e-3):
            return ""
        # Nor is it a gain to override a bias towards rare classes, so it must show on a balanced sample too.
        balanced, answers = examined(model, data)
        others = run(model, balanced, _normalised(model, usual[name])).argmax(1)
        if (others == balanced.labels).sum() <= (answers == balanced.labels).sum() + CLEAR_GAIN / 2 * len(balanced):
            return ""
        return f"{before:.0%} right as it is, but {after:.0%} with {name}"

    def thumbnails(self, inputs: Tensor) -> list[bytes]:
        return [pictures.png(self.stored(floats(image))) for image in inputs]

    @property
    def forms(self) -> object:
        return import_module("netmark.modalities.image.forms").FORMS  # training needs none

    @property
    def wrappers(self) -> object:
        return ImageWrappers()

    @property
    def guards(self) -> Mapping[str, type[nn.Module]]:
        return import_module("netmark.modalities.image.guards").GUARDS  # they import Pillow


_Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
_USUAL: dict[str, _Normalisation] = {
    "pixels in [0, 1], not normalised": ((0.0,), (1.0,)),
    "pixels from 0 to 255": ((0.0,), (1 / 255,)),
    "mean 0.5 and std 0.5": ((0.5,), (0.5,)),
    "ImageNet's mean 0.485,0.456,0.406 and std 0.229,0.224,0.225": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


def _normalised(model: nn.Module, other: _Normalisation) -> Callable[[Tensor], Tensor]:
    """The model with its own normalisation undone, and another in its place."""
    spec = spec_of(model)
    own = (spec.mean, spec.std) if spec else ((0.0,), (1.0,))
    mean, std, own_mean, own_std = (torch.tensor(v, device=device_of(model)).view(-1, 1, 1) for v in (*other, *own))
    return lambda pixels: model((pixels - mean) / std * own_std + own_mean)


MODALITY = Image()
