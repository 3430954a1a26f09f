"""The data sets that netmark knows by name. Importing this loads no heavy library."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    summary: str
    credit: str
    repo: str = ""
    """The Hugging Face data set that holds it. Empty for the one that is installed with netmark."""
    files: tuple[str, ...] = ("*/train-*.parquet", "*/test-*.parquet")
    """Patterns for the files to fetch from `repo`."""


DATASETS: dict[str, Entry] = {
    "digits": Entry("5,000 MNIST digits that need no download: 10 classes, 28x28 grey", "LeCun, Cortes and Burges"),
    "mnist": Entry("Handwritten digits: 10 classes, 28x28 grey", "LeCun, Cortes and Burges", "ylecun/mnist"),
    "fashion-mnist": Entry("Clothes: 10 classes, 28x28 grey", "Zalando Research", "zalando-datasets/fashion_mnist"),
    "emnist": Entry(
        "The digits split of EMNIST: 10 classes, 28x28 grey",
        "Cohen, Afshar, Tapson and van Schaik",
        "tanganke/emnist_digits",
        ("raw/emnist-digits-*.gz",),
    ),
    "cifar10": Entry("Animals and vehicles: 10 classes, 32x32 colour", "Krizhevsky", "uoft-cs/cifar10"),
    "cifar100": Entry("Everyday things: 100 classes, 32x32 colour", "Krizhevsky", "uoft-cs/cifar100"),
    "cinic10": Entry(
        "CIFAR-10 extended with ImageNet pictures: 10 classes, 32x32 colour",
        "Darlow, Crowley, Antoniou and Storkey",
        "flwrlabs/cinic10",
    ),
    "gtsrb": Entry(
        "German traffic signs: 43 classes, colour, mixed sizes",
        "Stallkamp, Schlipsing, Salmen and Igel",
        "tanganke/gtsrb",
    ),
    "tiny-imagenet": Entry(
        "A small ImageNet: 200 classes, 64x64 colour",
        "Stanford CS231n, from ImageNet",
        "zh-plus/tiny-imagenet",
        ("data/train-*.parquet", "data/valid-*.parquet"),
    ),
}


def known_as(spelling: str) -> str | None:
    """The name in `DATASETS` that `spelling` stands for, ignoring case and separators."""
    return next((name for name in DATASETS if _plain(name) == _plain(spelling)), None)


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower().removesuffix("-200"))  # Tiny ImageNet unpacks to tiny-imagenet-200
