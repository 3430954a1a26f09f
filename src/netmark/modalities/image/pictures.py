"""Eight-bit pictures: converting them, varying them, and making them from a key.

Those made from a key use integer arithmetic, so that a verifier gets the same ones anywhere.
"""

import io
import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from netmark.core import memory
from netmark.core.samples import Samples, Shape
from netmark.core.streams import Stream

_MOST = 2**30  # bytes that the images in a key may unpack to

# A 3x5 font. Each octal digit is one row, top first.
_ROWS = (
    "25755 65656 34443 65556 74647 74644 34553 55755 72227 11152 55655 44447 57755 65555 25552 65644 25573 65655 "
    "34216 72222 55557 55552 55775 55255 55222 71247 75557 26227 61247 61216 55711 74616 34757 71222 75757 75716"
)
_GLYPHS = dict(zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", _ROWS.split(), strict=True))


class Images(Samples):
    """Samples as `load_data` gives them for pictures."""

    @property
    def pixels(self) -> Tensor:
        return self.inputs


def png(image: Tensor) -> bytes:
    from PIL import Image  # slow to import, and seldom needed

    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def abstract(stream: Stream, count: int, shape: Shape) -> Tensor:
    """Abstract pictures: ellipses and bars in flat colours, on a plain ground."""
    channels, height, width = shape
    rows, columns = np.arange(height)[:, None] * 256 // height, np.arange(width) * 256 // width
    canvas = np.broadcast_to((stream / "ground").bytes(count, channels, 1, 1), (count, *shape)).copy()
    for layer in range(12):
        y, x, a, b, kind = (stream / layer / "form").integers(256, 5, count, 1, 1)
        # Each test sets a column of numbers against a row, so that only its answers take the size of a picture.
        down, across = rows - y, columns - x
        tall, wide = 16 + a // 4, 16 + b // 4
        ellipse = (down * wide) ** 2 < (tall * wide) ** 2 - (across * tall) ** 2
        reach = np.ceil(np.sqrt(200 * ((a - 128) ** 2 + (b - 128) ** 2))).astype(np.int64)  # exact at these sizes
        along, aside = down * (a - 128), across * (b - 128)
        bar = (along < reach - aside) & (along > -reach - aside)
        inside = (ellipse & (kind < 160)) | (bar & (kind >= 160))
        np.copyto(canvas, (stream / layer / "colour").bytes(count, channels, 1, 1), where=inside[:, None])
    return torch.from_numpy(canvas)


def static(stream: Stream, count: int, shape: Shape) -> Tensor:
    """Pictures whose every pixel is uniform noise."""
    return torch.from_numpy(stream.bytes(count, *shape))


def word(stream: Stream, length: int) -> str:
    letters = list(_GLYPHS)
    return "".join(letters[index] for index in stream.integers(len(letters), length))


def lettering(text: str, scale: int) -> NDArray[np.bool_]:
    """The text's ink, with a margin of one dot on every side."""
    glyphs = [[[int(row) >> bit & 1 for bit in (2, 1, 0)] + [0] for row in _GLYPHS[letter]] for letter in text.upper()]
    return np.pad(np.hstack(glyphs), ((1, 1), (1, 0))).repeat(scale, 0).repeat(scale, 1).astype(bool)


def conformed(pixels: Tensor, shape: Shape) -> Tensor:
    """8-bit images of another size or number of channels, squashed into `shape`."""
    if pixels.shape[1] != shape[0]:
        grey = (part.float().mean(1, keepdim=True).round().to(torch.uint8) for part in pixels.split(1024))
        pixels = torch.cat(list(grey)).expand(-1, shape[0], -1, -1)
    if pixels.shape[2:] != shape[1:]:
        pixels = F.interpolate(pixels, shape[1:], mode="bilinear", antialias=True)
    return pixels.contiguous()


def quantised(inputs: Tensor) -> Tensor:
    """Floats in [0, 1] as 8-bit pixels."""
    return (inputs.detach().float().clamp(0, 1) * 255).round().to(torch.uint8)


def augmented(pixels: Tensor, shift: int, flip: bool) -> Tensor:
    """Each image moved by up to `shift` pixels, with its edge repeated, and mirrored half of the time if `flip`."""
    count, _, height, width = pixels.shape
    device = pixels.device
    if shift:
        windows = F.pad(pixels, (shift,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
        rows, columns = torch.randint(2 * shift + 1, (2, count), device=device)
        pixels = windows[torch.arange(count, device=device), :, rows, columns]
    if flip:
        pixels = torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, pixels.flip(3), pixels)
    return pixels


def moved(pixels: Tensor, moves: Tensor) -> Tensor:
    """Each image shifted by up to a twelfth of its side, with its edge repeated. A move is two digits in base 9."""
    step = max(1, min(pixels.shape[2:]) // 48)
    reach = min(4, max(1, min(pixels.shape[2:]) // 12))
    height, width = pixels.shape[2:]
    down, across = (((digit + 4) % 9 - 4).clamp(-reach, reach) * step for digit in (moves // 9, moves % 9))
    rows, columns = (torch.arange(-reach * step, side + reach * step).clamp(0, side - 1) for side in (height, width))
    windows = pixels.index_select(2, rows).index_select(3, columns).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(len(pixels)), :, down + reach * step, across + reach * step]


def cropped(pixels: Tensor) -> Tensor:
    """A turned and relit part of each float image, enlarged to fill it."""
    count, channels = pixels.shape[:2]
    drawn = torch.rand(count, 5 + channels, device=pixels.device) - 0.5
    zoom, turn, across, down, contrast, tint = drawn.split([1, 1, 1, 1, 1, channels], 1)
    zoom, turn = 0.58 + 0.36 * zoom, 0.7 * turn
    cos, sin, slack = zoom * turn.cos(), zoom * turn.sin(), 2 * (1 - zoom)
    frame = torch.cat([cos, -sin, slack * across, sin, cos, slack * down], 1).view(-1, 2, 3)
    grid = F.affine_grid(frame, [*pixels.shape], align_corners=False)
    part = F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    return ((part - 0.5) * (1 + contrast[..., None, None]) + 0.5 + 0.25 * tint[..., None, None]).clamp(0, 1)


def as_jpegs(pixels: Tensor, room: int) -> Tensor:
    """As many of the images as fit, each after four bytes of its length."""
    from PIL import Image

    packed = bytearray()
    for image in pixels:
        Image.fromarray(image.movedim(0, 2).squeeze(2).numpy()).save(file := io.BytesIO(), "JPEG", quality=85)
        if packed and len(packed) + 4 + file.tell() > room:
            break
        packed += file.tell().to_bytes(4) + file.getvalue()
    return torch.frombuffer(packed, dtype=torch.uint8)


def from_jpegs(packed: Tensor, shape: Shape, most: int) -> Tensor:
    from PIL import Image

    stream, images = io.BytesIO(packed.numpy().tobytes()), list[NDArray[np.uint8]]()
    while length := int.from_bytes(stream.read(4)):
        try:
            with Image.open(io.BytesIO(stream.read(length)), formats=["JPEG"]) as image:
                if (len(image.getbands()), image.height, image.width) != shape or len(images) == most:
                    raise ValueError
                memory.check((len(images) + 1) * math.prod(shape), "The key's images", "Use a larger machine.", _MOST)
                images.append(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))
        except (OSError, Image.DecompressionBombError):
            raise ValueError from None
    return torch.from_numpy(np.stack(images)).contiguous()


def varied(pixels: Tensor, strength: Tensor | float = 1.0) -> Tensor:
    """Float images turned, stretched, bent, relit and faintly overlaid with another, each by its own `strength`.

    At 1 an image keeps its class, and is about as new to a model that knows it by heart as an unseen one is.
    """
    count, channels, height, width = pixels.shape
    drawn = torch.randn(count, 42 + channels, device=pixels.device).clamp(-2, 2) * strength
    affine, flow, turn, zoom, overlay, gain, tint = drawn.split([6, 32, 1, 1, 1, 1, channels], 1)
    similar = torch.cat([1 + 0.06 * zoom, -0.1 * turn, 0 * turn, 0.1 * turn, 1 + 0.06 * zoom, 0 * turn], 1)
    with torch.autocast(pixels.device.type, enabled=False):
        grid = F.affine_grid((similar + 0.05 * affine).view(-1, 2, 3), [*pixels.shape], align_corners=False)
        grid += 0.06 * F.interpolate(flow.reshape(-1, 2, 4, 4), (height, width), mode="bilinear").movedim(1, 3)
        bent = F.grid_sample(pixels.float(), grid, padding_mode="reflection", align_corners=False)
    bent = bent.lerp(bent.roll(1, 0), 0.15 * overlay.relu()[..., None, None])
    return (bent * (1.05 + 0.15 * gain + 0.04 * tint)[..., None, None]).clamp(0, 1)
