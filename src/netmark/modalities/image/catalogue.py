"""The architectures and data sets for images. Importing this does not import torch."""

from netmark.core.catalogue import Arch, Entry, Settings

LENET: Settings = {"rate": 0.014, "epochs": 1.5, "batch": 256, "min_steps": 300, "smoothing": 0.1}
DEEP: Settings = {
    "rate": 0.012,
    "epochs": 12,
    "batch": 256,
    "min_steps": 300,
    "smoothing": 0.1,
    "shift": 2,
    "flip": True,
}
AIR: Settings = DEEP | {"batch": 1024, "rate": 0.025, "weight_decay": 0.1}

# Table 6.7 of the thesis. Its epoch counts are where early stopping ended, out of at most 200.
_THESIS: Settings = {"optimiser": "sgd", "rate": 0.1, "weight_decay": 5e-4, "batch": 64, "epochs": 200, "patience": 20}
_STEPS: Settings = _THESIS | {"schedule": "steps", "mixed_precision": False}
_COSINE: Settings = _STEPS | {"schedule": "cosine", "shift": 4, "flip": True}
_ADAM: Settings = _STEPS | {"optimiser": "adam", "rate": 1e-3, "weight_decay": 0}


def _arch(summary: str, function: str, arguments: tuple[object, ...], fast: Settings, thesis: Settings) -> Arch:
    builder = f"netmark.modalities.image.architectures:{function}"
    return Arch(summary, builder, arguments, {"fast": fast, "thesis": thesis})


ARCHS = {
    "lenet1": _arch("LeNet-1: two convolutions and one linear layer.", "lenet", ((4, 12), ()), LENET, _ADAM),
    "lenet3": _arch("LeNet-3: two convolutions and two linear layers.", "lenet", ((6, 16), (84,)), LENET, _STEPS),
    "lenet5": _arch("LeNet-5: two convolutions, three linear layers.", "lenet", ((6, 16), (120, 84)), LENET, _STEPS),
    "simplenet": _arch("SimpleNet: 13 convolutions.", "simplenet", (), DEEP, _STEPS),
    "densenet": _arch("The thesis's DenseNet, with growth 16.", "densenet", (), DEEP, _COSINE),
    "resnet10": _arch("A small residual network that trains on a CPU.", "resnet10", (), DEEP, _COSINE),
    "resnet18": _arch("ResNet-18.", "resnet", ((2, 2, 2, 2),), DEEP, _COSINE),
    "resnet34": _arch("ResNet-34.", "resnet", ((3, 4, 6, 3),), DEEP, _COSINE),
    "resnet50": _arch("ResNet-50, with bottleneck blocks.", "resnet", ((3, 4, 6, 3), 64, True), DEEP, _COSINE),
    "resnet56": _arch("ResNet-56: deep and narrow.", "resnet", ((9, 9, 9), 16), DEEP, _COSINE),
    "airnet": _arch("A wide, shallow network that trains in seconds on a GPU.", "airnet", (), AIR, _COSINE),
    "vgg16": _arch("VGG-16 with batch normalisation.", "vgg16", (), DEEP, _COSINE),
}


_GREY, _COLOUR = (1, 28, 28), (3, 32, 32)

DATASETS: dict[str, Entry] = {
    "digits": Entry("5,000 MNIST digits that need no download: 10 classes, 28x28 grey", "LeCun, Cortes and Burges"),
    "mnist": Entry(
        "Handwritten digits: 10 classes, 28x28 grey",
        "LeCun, Cortes and Burges",
        "ylecun/mnist",
        (60_000, 10_000, _GREY, 10),
    ),
    "fashion-mnist": Entry(
        "Clothes: 10 classes, 28x28 grey",
        "Zalando Research",
        "zalando-datasets/fashion_mnist",
        (60_000, 10_000, _GREY, 10),
    ),
    "emnist": Entry(
        "The digits split of EMNIST: 10 classes, 28x28 grey",
        "Cohen, Afshar, Tapson and van Schaik",
        "tanganke/emnist_digits",
        (240_000, 40_000, _GREY, 10),
        ("raw/emnist-digits-*.gz",),
    ),
    "cifar10": Entry(
        "Animals and vehicles: 10 classes, 32x32 colour", "Krizhevsky", "uoft-cs/cifar10", (50_000, 10_000, _COLOUR, 10)
    ),
    "cifar100": Entry(
        "Everyday things: 100 classes, 32x32 colour", "Krizhevsky", "uoft-cs/cifar100", (50_000, 10_000, _COLOUR, 100)
    ),
    "cinic10": Entry(
        "CIFAR-10 extended with ImageNet pictures: 10 classes, 32x32 colour",
        "Darlow, Crowley, Antoniou and Storkey",
        "flwrlabs/cinic10",
        (90_000, 90_000, _COLOUR, 10),
    ),
    "gtsrb": Entry(
        "German traffic signs: 43 classes, colour, mixed sizes",
        "Stallkamp, Schlipsing, Salmen and Igel",
        "tanganke/gtsrb",
        (26_640, 12_630, _COLOUR, 43),
    ),
    "tiny-imagenet": Entry(
        "A small ImageNet: 200 classes, 64x64 colour",
        "Stanford CS231n, from ImageNet",
        "zh-plus/tiny-imagenet",
        (100_000, 10_000, (3, 64, 64), 200),
        ("data/train-*.parquet", "data/valid-*.parquet"),
    ),
}
