"""The training loop. Embedding, fine-tuning, stealing and autoencoders all run through it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from netmark.core import progress
from netmark.core.errors import Diverged, NotApplicable
from netmark.core.memory import recycling
from netmark.core.modality import modality_of
from netmark.core.samples import Samples, floats
from netmark.models.adapter import is_plain
from netmark.models.base import M, device_of, run, task_of
from netmark.models.wrapping import Wrapped
from netmark.training.checkpoints import Checkpoint
from netmark.training.objective import Objective
from netmark.training.optimiser import Optimiser
from netmark.training.recipe import Recipe

_CHECK_EVERY = 100  # steps between looks at the loss; each look waits for the device
_WORTH_RECORDING = 20  # steps


def fit(model: M, samples: Samples, recipe: Recipe, objective: Objective | None = None, title: str = "Training") -> M:
    """Train `model` in place and return it in eval mode."""
    for _ in epochs(model, samples, recipe, objective, title):
        pass
    return model


def epochs(
    model: nn.Module, samples: Samples, recipe: Recipe, objective: Objective | None = None, title: str = "Training"
) -> Iterator[int]:
    """Train `model` in place, pausing after each epoch with the model in eval mode."""
    if isinstance(model, Wrapped) and model.learns_by_itself:
        if objective is not None:
            raise NotApplicable("This method trains by gradients, and this model has none. Choose another.")
        model.learn(samples)
        yield 1
        return
    objective = objective or Objective()
    objective.task, objective.smoothing, modality = task_of(model), recipe.smoothing, modality_of(samples.shape)
    validation = None
    if recipe.patience:
        samples = samples.sample(len(samples))
        cut = max(1, len(samples) // 10)
        validation, samples = samples[:cut], samples[cut:]
    device = device_of(model)
    steps, per_epoch = recipe.steps(len(samples)), recipe.steps_per_epoch(len(samples))
    mixed = recipe.mixed_precision and has_bfloat16(device)
    batches, rate = _Batches(samples, recipe.batch, device), torch.zeros((), device=device)

    def learn(inputs: Tensor, labels: Tensor) -> Tensor:
        batch = modality.augmented(floats(inputs), recipe.shift, recipe.flip)
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = objective.loss(model, batch, labels)
        loss.backward()
        optimiser.step(rate)
        return loss.detach()

    def state() -> list[Tensor]:
        parts = [*_tensors(model), *objective.state(), *optimiser.state(), batches.order]
        return parts + (stopper.state() if stopper else [])

    checkpoint = Checkpoint(state, samples, recipe, device)
    replays = device.type == "cuda" and steps >= _WORTH_RECORDING and objective.replayable and can_replay(model)
    replays = replays and is_plain(model)  # an adapter at work looks at values
    advance: Callable[[Tensor, Tensor], Tensor] = Replayed(learn, device) if replays else learn
    with objective.attached(model), recycling(), _mended(model, mixed and device.type == "cpu"):
        trained = [*model.parameters(), *objective.parameters()]
        optimiser = Optimiser(trained, recipe, torch.bfloat16 if mixed else torch.float32)
        stopper = validation and _EarlyStop(model, validation, recipe.patience)
        for step in progress.track(range(steps), title, steps):
            if step < checkpoint.done:
                continue
            epoch, place = divmod(step, per_epoch)
            if place == 0:
                model.train()
            objective.progress = (step + 0.5) / steps
            rate.fill_(recipe.rate_at(objective.progress, epoch))
            loss = advance(*batches.at(place))

            epoch_ends = place + 1 == per_epoch or step + 1 == steps
            if (epoch_ends or step % _CHECK_EVERY == 0) and not _finite([loss, *trained]):
                raise Diverged(
                    f"Training diverged by step {step + 1}: the loss or a weight is no longer a finite number. "
                    f"Lower the learning rate, now {recipe.rate:g}."
                )
            if epoch_ends:
                model.eval()
                yield epoch + 1
                if stopper and stopper.gives_up():
                    break
            checkpoint.passed(step + 1, loss)
        checkpoint.finished(steps)
        if stopper:
            stopper.restore_best()
        model.eval()


@contextmanager
def _mended(model: nn.Module, needed: bool) -> Iterator[None]:
    """In bfloat16 on a CPU, a strided convolution of an input of width 1 leaves garbage in its weight's gradient."""
    with ExitStack() as hooks:
        for layer in model.modules() if needed else ():
            if isinstance(layer, nn.Conv1d | nn.Conv2d) and max(layer.stride) > 1:
                hooks.enter_context(layer.register_forward_hook(_again_in_float32, prepend=True))
        yield


def _again_in_float32(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not inputs or inputs[0].shape[-1] > 1:
        return output
    with torch.autocast("cpu", enabled=False):
        return layer.forward(inputs[0].float()).to(output.dtype)


class _Batches:
    """Full batches of stored inputs and labels on the device, shuffled anew for each epoch."""

    def __init__(self, samples: Samples, size: int, device: torch.device) -> None:
        room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else math.inf
        self.samples = samples.to(device) if samples.in_memory and samples.inputs.nbytes < room else samples
        self.size, self.device = size, device
        self.order = torch.arange(len(samples), device=self.samples.labels.device)

    def at(self, place: int) -> tuple[Tensor, Tensor]:
        if place == 0:
            self.order = torch.randperm(len(self.order), device=self.order.device)
        index = self.order[place * self.size : (place + 1) * self.size]
        return self.samples.take(index).to(self.device), self.samples.labels.index_select(0, index).to(self.device)


@torch.no_grad()
def _finite(tensors: list[Tensor]) -> bool:
    return bool(torch.stack([tensor.sum() for tensor in tensors]).isfinite().all())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed training's randomness, and leave the caller's as it was. Key material never comes from here."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def has_bfloat16(device: torch.device) -> bool:
    """In hardware, that is. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can lower it
    return device.type == "cpu" and uses_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _EarlyStop:
    """Remembers the weights with the lowest validation loss."""

    def __init__(self, model: nn.Module, validation: Samples, patience: int) -> None:
        self.model, self.validation, self.patience = model, validation, patience
        self.lowest, self.waited = torch.tensor(math.inf), torch.tensor(0)
        self.best = self._snapshot()

    def state(self) -> list[Tensor]:
        return [self.lowest, self.waited, *self.best]

    def gives_up(self) -> bool:
        loss = task_of(self.model).loss(run(self.model, self.validation), self.validation.labels)
        self.waited += 1
        if loss < self.lowest or self.lowest.isinf():
            self.lowest, self.waited = loss, torch.tensor(0)
            self.best = self._snapshot()
        return int(self.waited) >= self.patience

    @torch.no_grad()
    def restore_best(self) -> None:
        for tensor, best in zip(_tensors(self.model), self.best, strict=True):
            tensor.copy_(best)

    def _snapshot(self) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in _tensors(self.model)]


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


_WARM_UP = 3  # plain steps, in which libraries choose kernels and allocate workspaces


def can_replay(model: nn.Module) -> bool:
    """Only torch's own layers, and classes that say so, are known not to branch or draw numbers in Python."""
    kinds = {type(module) for module in model.modules()}
    return all(getattr(nn, kind.__name__, None) is kind or getattr(kind, "replayable", False) for kind in kinds)


class Replayed:
    """A function of CUDA tensors of fixed shapes. Its result is valid until the next call."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device, self.calls = function, device, 0
        self.stream, self.graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        self.arguments: list[Tensor] = []

    def __call__(self, *arguments: Tensor) -> Tensor:
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= _WARM_UP:
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    self.result = self.function(*arguments)
                torch.cuda.current_stream().wait_stream(self.stream)
                return self.result
            if not self.arguments:
                self.arguments = [argument.clone() for argument in arguments]
                with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.result = self.function(*self.arguments)
            for kept, argument in zip(self.arguments, arguments, strict=True):
                kept.copy_(argument)
            self.graph.replay()
        return self.result
