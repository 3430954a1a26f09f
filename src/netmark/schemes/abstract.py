"""Abstract pictures, each with its own random label (Adi et al. 2018)."""

from pydantic import Field
from torch import Tensor

from netmark import pictures
from netmark.errors import NetmarkError
from netmark.io.datasets import load_pixels
from netmark.key import Key
from netmark.schemes._base import Job
from netmark.schemes._triggers import RandomLabelScheme

IMAGES = "Pictures of your own, as a path or a data set's name. By default the key generates them."


class Abstract(RandomLabelScheme):
    name = "abstract"
    family = "abstract"

    images: str | None = Field(None, description=IMAGES)

    def claim(self, job: Job, key: Key) -> Key:
        return key.claiming(images=own_or_generated(self.images, self.size, key))


def own_or_generated(source: str | None, count: int, key: Key) -> Tensor:
    """`count` different pictures, chosen by the key from `source` or else generated from it."""
    if source is None:
        return pictures.abstract(key.stream / "pictures", count, key.shape)
    pixels = load_pixels(source, key.shape)
    distinct = pixels[(key.stream / "pictures").permutation(len(pixels))[: 2 * count]].unique(dim=0)
    if len(distinct) < count:
        raise NetmarkError(f"{source} gives {len(distinct)} different pictures, but size is {count}. Lower size.")
    return distinct[(key.stream / "choice").permutation(len(distinct))[:count]]
