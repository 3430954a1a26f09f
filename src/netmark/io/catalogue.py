"""The data sets that netmark knows by name. Importing this loads no heavy library."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    summary: str
    credit: str
    repo: str = ""
    """The Hugging Face data set that holds it. Empty for the one that is installed with netmark."""
    files: tuple[str, ...] = ()
    """Patterns for the files to fetch from `repo`."""
    mirrors: bool = True
    """False where flipping a colour image can change its class."""


DATASETS: dict[str, Entry] = {
    "digits": Entry("5,000 MNIST digits, 28x28 grey; needs no download", "LeCun, Cortes and Burges"),
}


def known_as(spelling: str) -> str | None:
    """The name in `DATASETS` that `spelling` stands for, ignoring case and separators."""
    return next((name for name in DATASETS if _plain(name) == _plain(spelling)), None)


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]|200$", "", name.lower())  # Tiny ImageNet unpacks to tiny-imagenet-200
