"""The training loop. Embedding, fine-tuning, stealing and autoencoders all run through it."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import nn

from netmark import progress
from netmark.data import Images, floats
from netmark.errors import Diverged
from netmark.model import M, device_of, run
from netmark.training.augment import augmented
from netmark.training.objective import Objective
from netmark.training.optimiser import Optimiser
from netmark.training.recipe import Recipe

_CHECK_EVERY = 100  # steps between looks at the loss; each look waits for the device


def fit(model: M, images: Images, recipe: Recipe, objective: Objective | None = None, title: str = "Training") -> M:
    """Train `model` in place and return it in eval mode."""
    for _ in epochs(model, images, recipe, objective, title):
        pass
    return model


def epochs(
    model: nn.Module, images: Images, recipe: Recipe, objective: Objective | None = None, title: str = "Training"
) -> Iterator[int]:
    """Train `model` in place, pausing after each epoch with the model in eval mode."""
    objective = objective or Objective()
    objective.smoothing = recipe.smoothing
    stopper = None
    if recipe.patience:
        images = images.sample(len(images))
        cut = max(1, len(images) // 10)
        stopper, images = _EarlyStop(images[:cut], recipe.patience), images[cut:]
    device = device_of(model)
    pixels, labels = images.pixels.to(device), images.labels.to(device)
    steps, per_epoch = recipe.steps(len(images)), recipe.steps_per_epoch(len(images))
    mixed = recipe.mixed_precision and _has_bfloat16(device)

    with objective.attached(model):
        trained = [*model.parameters(), *objective.parameters()]
        optimiser = Optimiser(trained, recipe, torch.bfloat16 if mixed else torch.float32)
        for step in progress.track(range(steps), title, steps):
            epoch, place = divmod(step, per_epoch)
            if place == 0:
                batches = torch.randperm(len(images), device=device).split(recipe.batch)
                model.train()
            objective.progress = (step + 0.5) / steps
            batch = augmented(floats(pixels.index_select(0, batches[place])), recipe.shift, recipe.flip)
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                loss = objective.loss(model, batch, labels[batches[place]])
            loss.backward()
            optimiser.step(recipe.rate_at(objective.progress, epoch))

            epoch_ends = place + 1 == per_epoch or step + 1 == steps
            if (epoch_ends or step % _CHECK_EVERY == 0) and not all(t.isfinite().all() for t in (loss, *trained)):
                raise Diverged(
                    f"Training diverged by step {step + 1}: the loss or a weight is no longer a finite number. "
                    f"Lower the learning rate, now {recipe.rate:g}."
                )
            if epoch_ends:
                model.eval()
                yield epoch + 1
                if stopper and stopper.gives_up(model):
                    break
        if stopper:
            model.load_state_dict(stopper.best)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed training's randomness, and leave the caller's as it was. Key material never comes from here."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware, that is. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _EarlyStop:
    """Remembers the weights with the lowest validation loss."""

    def __init__(self, validation: Images, patience: int) -> None:
        self.validation, self.patience = validation, patience
        self.lowest, self.waited = math.inf, 0
        self.best: dict[str, torch.Tensor] = {}

    def gives_up(self, model: nn.Module) -> bool:
        loss = float(F.cross_entropy(run(model, self.validation.pixels), self.validation.labels))
        self.waited += 1
        if loss < self.lowest or not self.best:
            self.lowest, self.waited, self.best = loss, 0, copy.deepcopy(model.state_dict())
        return self.waited >= self.patience
