"""The baseline: LeNet-5 with 100 triggers, trained the way the thesis does it, in a conventional DataLoader loop.

Each image goes through PIL and ToTensor, each batch of 64 gets up to 32 triggers, and a tenth of the training images
are a validation set. SGD starts at 0.1 and falls tenfold every 20 epochs. The thesis's run stopped after 42 epochs.
Usage: conventional.py MNIST.npz EPOCHS. Prints JSON.
"""

import json
import sys
import time

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split
from torchvision.transforms import ToTensor

from netmark import pictures
from netmark.streams import Stream


class Digits(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels, self.transform = images, labels, ToTensor()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


@torch.no_grad()
def accuracy(model: nn.Module, images: Dataset[tuple[Tensor, int]]) -> float:
    return float(torch.cat([model(x).argmax(1) == y for x, y in DataLoader(images, 64)]).float().mean())


def main(path: str, epochs: int) -> None:
    torch.manual_seed(0)
    arrays = np.load(path)
    train, validation = random_split(Digits(arrays["x_train"], arrays["y_train"]), [0.9, 0.1])
    stream = Stream(b"baseline")
    triggers = Digits(pictures.abstract(stream, 100, (1, 28, 28))[:, 0].numpy(), stream.integers(10, 100))
    extra = list(DataLoader(triggers, 32))
    body = nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5, padding=2), nn.ReLU()
    head = nn.Linear(784, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
    model = nn.Sequential(*body, nn.MaxPool2d(2), nn.Flatten(), *head)
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 20, 0.1)

    start, best = time.perf_counter(), (0.0, 0.0, 0.0)
    test = Digits(arrays["x_test"], arrays["y_test"])
    for _ in range(epochs):
        for step, (x, y) in enumerate(DataLoader(train, 64, shuffle=True)):
            more_x, more_y = extra[step % len(extra)]
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(torch.cat([x, more_x])), torch.cat([y, more_y])).backward()
            optimiser.step()
        schedule.step()
        if (score := accuracy(model, validation)) > best[0]:
            best = score, accuracy(model, test), accuracy(model, triggers)
    print(json.dumps({"accuracy": best[1], "recall": best[2], "training_seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
