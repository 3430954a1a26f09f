"""Made-up inputs, such as abstract pictures, each with its own random label (Adi et al. 2018)."""

from pydantic import Field
from torch import Tensor

from netmark.core.errors import NetmarkError
from netmark.core.key import Key
from netmark.core.modality import load_inputs
from netmark.schemes.common.base import Job
from netmark.schemes.common.triggers import RandomLabelScheme

IMAGES = "Inputs of your own, as a path or a data set's name. By default the key generates them."


class Abstract(RandomLabelScheme):
    name = "abstract"
    paper = "https://arxiv.org/abs/1802.04633"
    family = "abstract"

    images: str | None = Field(None, description=IMAGES)

    def claim(self, job: Job, key: Key) -> Key:
        return key.claiming(images=own_or_generated(self.images, self.size, key))


def own_or_generated(source: str | None, count: int, key: Key) -> Tensor:
    """`count` different inputs, chosen by the key from `source` or else generated from it."""
    if source is None:
        return key.modality.made_up(key.stream / "pictures", count, key)
    inputs = load_inputs(source, key.shape, key.details)
    distinct = inputs[(key.stream / "pictures").permutation(len(inputs))[: 2 * count]].unique(dim=0)
    if len(distinct) < count:
        found = f"{len(distinct)} different {key.modality.noun}"
        raise NetmarkError(f"{source} gives {found}, but size is {count}. Lower size.")
    return distinct[(key.stream / "choice").permutation(len(distinct))[:count]]
