"""Running attacks on one model, with the thief and all that she has on one side, and the measuring on the other."""

import copy
import math
import os
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from filelock import FileLock
from torch import Tensor, nn

from netmark.attacks import Attack, AttackOutput, Thief
from netmark.attacks.common.own_models import alone
from netmark.core import registry
from netmark.core.errors import KeyRejected, NetmarkError
from netmark.core.key import Key
from netmark.core.modality import DataLike, load_inputs, modality_of
from netmark.core.records import Details, Gap
from netmark.core.samples import Data
from netmark.models import formats
from netmark.models.base import accuracy, correct, run, spec_of, weights_of
from netmark.models.formats import weights
from netmark.models.formats.assembly import net_of, origin_of
from netmark.models.guards import Filter
from netmark.models.views import outputs_of
from netmark.schemes.common.keys import scheme_of
from netmark.schemes.common.service import Service
from netmark.training import seeded
from netmark.verification.judge import verdict_on
from netmark.verification.suspects import as_suspect

T = TypeVar("T")

_KINSHIP = 0.3
"""Fine-tuning leaves most layers far more like their origin than this cosine. Unrelated layers have about 0."""


class Backbone(NamedTuple):
    """The pretrained weights that the owner started from, and that a thief can have too."""

    tensors: dict[str, Tensor]
    """Under the model's own names."""
    start: str
    """Where the thief's own model starts, in words."""


SCRATCH = Backbone({}, "from scratch")


def backbone_of(model: nn.Module, named: formats.ModelLike | None = None) -> Backbone:
    """The one that the user names, or else the one that the model records and whose weights it resembles."""
    if named is not None:
        name = Path(named).name if isinstance(named, str | os.PathLike) else type(named).__name__
        return Backbone(_fitting(_read(named)[0], model), f"from the pretrained {shown_text(name)}, as named")
    if not (recorded := _recorded(model)):
        return SCRATCH
    name = shown_text(Path(recorded).name)
    try:
        tensors, classes = _read(recorded)
        tensors = _fitting(tensors, model)
    except NetmarkError:
        return Backbone({}, f"from scratch, since the model's recorded origin, {name}, could not be loaded")
    # timm records a tag even for a network trained from scratch, and Transformers may record the model's own folder.
    own, spec = model.state_dict(), spec_of(model)
    cosines = [_cosine(tensor, own[key]) for key, tensor in tensors.items() if tensor.ndim > 1]
    if (spec and spec.classes == classes) or not torch.tensor(cosines).median() > _KINSHIP:
        return SCRATCH
    return Backbone(tensors, f"from the pretrained {name}, which the model records as its origin")


def _recorded(model: nn.Module) -> str | None:
    spec, origin = spec_of(model), origin_of(model)
    if spec is None:
        return None
    library, _, name = spec.arch.partition(":")
    if library == "timm":
        settings = origin and origin.config.get("pretrained_cfg")
        tag = settings.get("tag") if isinstance(settings, dict) else None
        return f"hf-hub:timm/{name}" if "." in name else f"hf-hub:timm/{name}.{tag}" if tag else None
    return str(spec.arguments.get("_name_or_path") or "") if library == "transformers" else None


def _read(source: formats.ModelLike) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """Its tensors and its classes. A bare checkpoint, or a backbone with no head, has no classes."""
    try:
        loaded = source if isinstance(source, nn.Module) else formats.load(source)
    except NetmarkError:
        if not isinstance(source, str | os.PathLike):
            raise
        found = weights.find(source)
        if not (file := found if isinstance(found, Path) else found.file("model.safetensors")):
            raise
        return weights.read(file).tensors, ()
    if outputs_of(loaded) == "embeddings":
        return net_of(loaded).state_dict(), ()
    return loaded.state_dict(), spec.classes if (spec := spec_of(loaded)) else ()


def _fitting(donor: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The model may hold the backbone under a prefix."""
    own, found = model.state_dict(), dict[str, Tensor]()
    for name, tensor in own.items():
        endings = (name.split(".", cut)[-1] for cut in range(name.count(".") + 1))
        if (match := next((donor[end] for end in endings if end in donor), None)) is not None:
            found |= {name: match.detach().cpu().clone()} if match.shape == tensor.shape else {}
    if 2 * len(found) <= len(own):
        raise NetmarkError(
            f"The backbone has only {len(found)} of the model's {len(own)} tensors. "
            "Give the pretrained model that yours was fine-tuned from."
        )
    return found


def _cosine(first: Tensor, second: Tensor) -> float:
    return float(torch.cosine_similarity(first.flatten().float(), second.flatten().float().cpu(), 0))


def shown_text(file_name: str) -> str:
    return os.fsencode(file_name).decode(errors="replace")


def shown_name(model: formats.ModelLike) -> str:
    """No folders, because reports get shared."""
    if isinstance(model, str | os.PathLike):
        return shown_text(Path(model).name)
    return (
        spec.arch if isinstance(model, nn.Module) and (spec := spec_of(model)) and spec.arch else type(model).__name__
    )


class Unaided(NamedTuple):
    """The best model that the thief can make without stealing."""

    model: nn.Module
    right: Tensor
    """Which of the held-out samples it gets right."""
    start: str


class AttackData:
    """The data of an attack: the thief's share, her auxiliary samples, and the samples that she does not hold."""

    def __init__(self, data: Data, aux: DataLike | None, share: float, seed: int) -> None:
        self.data, self.seed, modality = data, seed, modality_of(data.shape)
        own, self.held_out = data.thief_split(share)
        self.own = own.to(torch.device("cpu"))  # attacks go over these again and again, so they leave the disk
        self.aux = modality.stand_in(self.own) if aux is None else load_inputs(aux, data.shape, data.details)
        source = (
            f"a stand-in for auxiliary data: {modality.stand_in_words}" if aux is None else "the auxiliary data given"
        )
        kind = f"test {modality.noun}" if data.has_test else f"{modality.noun}, which the owner may have trained on"
        self.description = (
            f"The thief holds {len(self.own):,} labelled {kind}, and {len(self.aux):,} {modality.noun} from {source}."
        )
        self._alone: Unaided | None = None

    def reseeded(self, seed: int) -> "AttackData":
        """The same samples, and her own model if she has trained it, in the hands of another thief."""
        other = copy.copy(self)
        other.seed = seed
        return other

    def thief(self, model: nn.Module) -> Thief:
        return Thief(model, self.own, self.aux, self.data.classes, self.data.mirrors, self.seed, self.data.details)

    def alone(self, like: nn.Module, backbone: Backbone | None = None, kept: Path | None = None) -> Unaided:
        """The thief's own model. The first call trains it for all attacks, unless it is `kept` in that file already."""
        if self._alone is None:
            thief, backbone = self.thief(like), backbone or backbone_of(like)
            train = partial(thief.once, "alone", lambda: alone(thief, backbone.tensors))
            if kept:
                kept.parent.mkdir(exist_ok=True)
                with FileLock(kept.with_suffix(".lock")):
                    if not kept.exists():
                        formats.save(train(), kept)
            model = formats.as_model(kept) if kept else train()
            self._alone = Unaided(model, self.right(model), backbone.start)
        return self._alone

    def right(self, model: nn.Module) -> Tensor:
        return correct(model, self.held_out)


class Target:
    """One model under attack. Attacks on it share the thief, and so share her work."""

    def __init__(self, model: nn.Module, attack_data: AttackData) -> None:
        self.model, self.attack_data = model, attack_data
        self.thief = attack_data.thief(copy.deepcopy(weights_of(model)).eval())
        self.thief.allowance = lambda: self.gap.allowance
        self.thief.unaided = lambda: attack_data.alone(weights_of(model)).model

    @cached_property
    def right(self) -> Tensor:
        return self.attack_data.right(self.model)

    @property
    def accuracy(self) -> float:
        return int(self.right.sum()) / len(self.right)

    @cached_property
    def gap(self) -> Gap:
        """Both models answer the same samples, so only those on which they differ add to the error."""
        _, hers, start = self.attack_data.alone(weights_of(self.model))
        error = 100 * 1.96 * math.sqrt(int((hers != self.right).sum()) + 1) / len(hers)
        return Gap(stolen=self.accuracy, alone=int(hers.sum()) / len(hers), error=error, start=start)

    def attacked(self, attack: Attack) -> Iterator[tuple[AttackOutput, float, float]]:
        """Each stage of the attack, with its accuracy and its cost in points."""
        self.thief.modality.require(attack)
        attack.require(weights_of(self.model))
        stages = attack.run(self.thief)
        for number in count():
            # Seeding each stage keeps whatever the caller does between them from changing the attack.
            with seeded((self.thief.stream / attack.name / number).integer(2**32)):
                output = next(stages, None)
            if output is None:
                return
            if output.accuracy is not None:
                yield output, output.accuracy, 0.0
                continue
            after = accuracy(output.model, self.attack_data.held_out)
            yield output, after, 100 * (self.accuracy - after)

    def evidence(self, key: Key) -> Key:
        """The key with which the owner tests what the running attack has made."""
        return key

    def findings(self, output: AttackOutput) -> Details:
        """The attack's own details, and what can be added to them without a key."""
        if isinstance(output.model, Filter):
            flagged = run(output.model, self.attack_data.held_out, output.model.flags)
            return output.details | {"false_alarms": float(flagged.float().mean())}
        if output.claim is None:
            return output.details
        if output.accused:
            recall, outcome = _recall(output.model, output.claim), _outcome(output.model, output.claim)
            return output.details | {"accuser_recall": recall, "false_claim": outcome}
        return output.details | {
            "thief_recall": _recall(output.model, output.claim),
            "forged_claim": _outcome(output.model, output.claim),
            "forged_claim_on_original": _outcome(self.model, output.claim),
        }


def _recall(model: nn.Module, claim: Key) -> float | None:
    return registry.resolve("schemes", claim.scheme, claim.options).recall(as_suspect(model, claim.classes), claim)


def _outcome(model: nn.Module, claim: Key) -> str:
    try:
        outcome = verdict_on(model, claim).outcome
    except KeyRejected:
        return "rejected"
    return "accepted" if outcome == "detected" else outcome


def marked_target(model: nn.Module, attack_data: AttackData, key: Key) -> Target:
    """A marked model as a thief meets it: behind its wrapper, if the scheme has one."""
    target, served = Target(model, attack_data), scheme_of(key).served(model, key)
    return ServedTarget(target, served) if isinstance(served, Service) else target


class ServedTarget(Target):
    """A model whose mark lies in its answers. An attack is its client, whose queries are the trigger set.

    One that asks for a copy of the weights starts again as a thief to whom they leaked. She has no need of the
    service, and so gets no mark.
    """

    def __init__(self, leaked: Target, served: Service) -> None:
        self.model, self.attack_data, self.leaked = served, leaked.attack_data, leaked.thief
        self.api = _Api(type(served)(leaked.thief.model, served.key))
        self.leaked.allowance = lambda: self.gap.allowance
        self.thief = self.client = _Client(**vars(leaked.thief)).holding(self.api)

    def attacked(self, attack: Attack) -> Iterator[tuple[AttackOutput, float, float]]:
        self.thief, self.api.record, self.api.guarded = self.client, {}, True
        stages = super().attacked(attack)
        try:
            first = next(stages)
        except _NeedsWeights:
            self.thief, self.api.record = self.leaked, {}
            yield from super().attacked(attack)
            return
        self.api.guarded = False
        yield first
        yield from stages

    def evidence(self, key: Key) -> Key:
        return self.api.evidence() if self.api.record else key


class _NeedsWeights(Exception):
    pass


class _Api(Service):
    """A service whose record the harness can exchange."""

    def __init__(self, service: Service) -> None:
        super().__init__(service, service.key)
        self.guarded, self._service = True, lambda: service  # so that it is no submodule

    def forward(self, inputs: Tensor) -> Tensor:
        return self._recording()(inputs)

    def evidence(self) -> Key:
        return self._recording().evidence()

    def _recording(self) -> Service:
        (service := self._service()).record = self.record
        return service

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A client copies the architecture, for a model of her own. The wrapper is not part of it."""
        return copy.deepcopy(self.model, memo)


class _Client(Thief):
    def copy(self) -> nn.Module:
        if isinstance(self.model, _Api) and self.model.guarded:
            raise _NeedsWeights
        return super().copy()

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """The queries behind shared work go on the record of every attack that uses it, and of no other."""
        api = self.model
        if not isinstance(api, _Api):
            return super().once(name, make)
        earlier, api.record = api.record, {}
        made = super().once(name, make)
        api.record = self._memory.setdefault(("queries of", name), api.record) | earlier
        return made
