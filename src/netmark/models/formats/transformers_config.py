"""Models of the Transformers library: their configuration, their preprocessing, and their weights' stored names.

Each processor class reads its fields in its own way, so they are not interpreted here. The processor is shown a few
pictures, and its normalisation and framing are taken from what it does to them.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from PIL import Image
from torch import Tensor, nn

from netmark.core import labelmap, tensorfile
from netmark.core.errors import NetmarkError, first_line
from netmark.core.samples import numbered
from netmark.models import adapter
from netmark.models.base import Framing, Spec
from netmark.models.description import MAX_SIDE, Description, check_classes
from netmark.models.formats.assembly import bounded, require_fit
from netmark.models.formats.weights import Folder
from netmark.models.libraries import IMAGES, encoder_in, imported, transformers_class, transformers_classifiers

PROCESSOR = "preprocessor_config.json"


def processor_in(*folders: Folder) -> dict[str, Any]:
    """That of the first folder that has one."""
    found = (each.json(PROCESSOR) or each.json("processor_config.json").get("image_processor") for each in folders)
    return next(filter(None, found), {})


def described(settings: dict[str, Any], processor: dict[str, Any]) -> Description:
    """With no processor, the preprocessing is unknown."""
    check_classes(settings.get("num_labels") or 0)  # the library makes up a name for each
    with _quiet():
        config = transformers_class(settings)[1]
        channels = getattr(config, "num_channels", 3)
        preprocessing = measured(processor, config.model_type, channels) if processor else {}
    classes = () if encoder_in(settings) else class_names(config)
    fields = {"arch": f"transformers:{config.model_type}", "arguments": settings, "classes": classes}
    return Description.parse(fields | {"rounding": "down"} | preprocessing)


def class_names(config: Any) -> tuple[str, ...]:
    """Names such as LABEL_3 are no names."""
    names = labelmap.in_order(config.id2label.items())
    return () if len(names) == 1 or names == [f"LABEL_{number}" for number in range(len(names))] else tuple(names)


def trained(
    settings: dict[str, Any],
    tensors: dict[str, Tensor],
    source: str,
    later: Collection[str] = (),
    *,
    head: str = IMAGES,
    new_head: bool = False,
) -> nn.Module:
    """The library gets the weights but not the folder, so it follows nothing that the folder points to.

    `later` names weights that an adapter will bring. With `new_head`, only the encoder's weights have to fit.
    """
    with _quiet(), bounded(tensors):
        kind, config = transformers_class(settings, head)
        net, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            output_loading_info=True,
        )
    unused = [name for name in report["unexpected_keys"] if ".pooler." not in name]  # left over from pretraining
    if set(later).intersection(report["missing_keys"]):  # the adapter's head takes the place of pretraining's
        unused = [name for name in unused if name.startswith(f"{net.base_model_prefix}.")]
    if new_head:
        own = f"{net.base_model_prefix}."
        later, unused = [name for name in net.state_dict() if not name.startswith(own) or ".pooler." in name], []
    missing = [name for name in report["missing_keys"] if name not in later and not name.startswith("pooler.")]
    require_fit(source, missing, unused, [found[0] for found in report["mismatched_keys"] if found[0] not in later])
    dtypes = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    if len(dtypes) == 1:  # the library renames weights
        adapter.stored_as(net, dict.fromkeys(net.state_dict(), dtypes.pop()))
    else:
        adapter.stored_as(net, {name: tensor.dtype for name, tensor in tensors.items()})
    return net


def save(net: Any, classes: tuple[str, ...], folder: Path) -> None:
    """The library writes the weights, because the names that it stores are not those in memory."""
    with _quiet():
        try:
            net.save_pretrained(folder, state_dict=tensorfile.plain(net.state_dict()))
        except safetensors.SafetensorError as error:  # its word for a full disk
            raise OSError(first_line(error)) from None
        count = net.config.num_labels  # it is out of date if a thief has exchanged the head
        if classes and (len(classes) != max(2, count) or (count > 1 and classes != numbered(count))):
            config = type(net.config).from_dict(net.config.to_dict())
            config.id2label = dict(enumerate(classes))
            config.label2id = {name: number for number, name in enumerate(classes)}
            config.save_pretrained(folder)


@contextmanager
def _quiet() -> Iterator[None]:
    logging = imported("transformers").utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


_LARGEST_ERROR = 2 / 255


def measured(settings: dict[str, Any], model_type: str, channels: int) -> dict[str, Any]:
    """The fields of a description, for the processor with these settings."""
    processor = _processor(settings, model_type)
    sides = [side for name in ("size", "crop_size") for side in dict(getattr(processor, name, None) or {}).values()]
    if max(filter(None, sides), default=0) > MAX_SIDE:
        raise NetmarkError(f"The processor makes images larger than the limit of {MAX_SIDE} pixels a side.")
    mode = "L" if channels == 1 else "RGB"

    def processed(picture: Image.Image) -> Tensor:
        return processor(picture.convert(mode), return_tensors="pt")["pixel_values"][0].double()

    noise = np.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((400, 300), Image.Resampling.BICUBIC).convert(mode)
    black, white = (
        processed(Image.new(mode, picture.size, colour)).mean((1, 2), True) for colour in ("black", "white")
    )
    theirs = (processed(picture) - black) / (white - black)
    size = (theirs.shape[1], theirs.shape[2])

    def error(framing: Framing) -> float:
        return float((_framed(picture, framing, size) - theirs).abs().mean())

    best = min(_framings(processor, size), key=error)
    if (
        not error(best) < _LARGEST_ERROR
        or processed(picture.transpose(Image.Transpose.TRANSPOSE)).shape != theirs.shape
    ):
        raise NetmarkError(
            f"{type(processor).__name__} does more than resize, crop to one size and normalise, so netmark cannot "
            "reproduce it. In Python, put the model and those steps into one module that takes pixels in [0, 1]."
        )
    mean, std = ((values / (white - black)).flatten().round(decimals=6).tolist() for values in (-black, 1))
    return {"size": size, "mean": mean, "std": std} | best.model_dump(exclude={"details"})


def written(spec: Spec) -> dict[str, Any]:
    """The settings of a processor that does what the spec says."""
    crop = {"height": spec.shape[1], "width": spec.shape[2]}
    resize = spec.framing.resize or spec.shape[1:]
    return {
        "image_processor_type": "BitImageProcessor",  # it resizes, crops and normalises, and no more
        "size": {"shortest_edge": resize} if isinstance(resize, int) else dict(zip(crop, resize, strict=True)),
        "crop_size": crop,
        "resample": Image.Resampling[spec.framing.interpolation.upper()].value,
        "image_mean": spec.mean,
        "image_std": spec.std,
        "do_convert_rgb": spec.shape[0] == 3,
    }


def _framed(picture: Image.Image, framing: Framing, size: tuple[int, int]) -> Tensor:
    tall, wide = framing.resized((picture.height, picture.width), size)
    top, left = framing.margin(tall, size[0]), framing.margin(wide, size[1])
    resized = picture.resize((wide, tall), Image.Resampling[framing.interpolation.upper()])
    cut = np.array(resized.crop((left, top, left + size[1], top + size[0])))
    return torch.from_numpy(cut.reshape(*size, -1)).permute(2, 0, 1) / 255


def _processor(settings: dict[str, Any], model_type: str) -> Any:
    """Only a classifier's processor is built, because some others download files."""
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES as names

    known = {kind: names[kind].get("torchvision") for kind in transformers_classifiers() if kind in names}
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type") or known.get(model_type, "")
    name = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast").removesuffix("Pil")
    if settings.get("auto_map") or name not in known.values():
        raise NetmarkError(
            f"'{name}' is not the processor of a known classifier. State the preprocessing with --arch FILE.toml."
        )
    return getattr(imported("transformers"), name).from_dict(settings)


def _framings(processor: Any, size: tuple[int, int]) -> list[Framing]:
    """The ways in which processors turn their `size` into a resize."""
    stated = dict(processor.size or {})
    resizes: list[Any] = [None]
    for share in (1, getattr(processor, "crop_pct", None) or 224 / 256):
        if side := stated.get("shortest_edge"):
            resizes += [int(side / share)]
        elif stated.get("height"):
            resizes.append((int(stated["height"] / share), int(stated["width"] / share)))
    resample = processor.resample
    interpolation = (Image.Resampling(resample) if isinstance(resample, int) else resample).name.lower()
    return [Framing(resize=resize, interpolation=interpolation, rounding="down") for resize in resizes]
