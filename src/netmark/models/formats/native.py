"""netmark's own files: safetensors, with the architecture, preprocessing and class names in the header."""

from collections import ChainMap
from typing import Literal

from pydantic import Field
from torch import nn

from netmark.core import files, tensorfile
from netmark.core.errors import NetmarkError
from netmark.core.modality import modalities
from netmark.core.records import Details
from netmark.models.adapter import adapted
from netmark.models.base import Classifier, Spec, spec_of, weighted_layers
from netmark.models.building import built_if_known, classifier
from netmark.models.description import Description, check_limits
from netmark.models.formats.assembly import Origin, bounded, fill, origin_of, own_net, redescribed
from netmark.models.formats.weights import StoredWeights
from netmark.models.guards import GUARDS, Guard, bare
from netmark.models.libraries import explained

FORMAT = 1
TAG = "netmark-model"
MOST_GUARDS = 100


class _Header(tensorfile.Header):
    spec: Spec | None
    """None for a module that takes plain inputs and says nothing of itself."""
    guards: list[tuple[str, Details]] = Field(max_length=MOST_GUARDS)
    """Innermost first."""
    origin: Origin | None = None
    """For a timm or Transformers model, so that it can become a folder again."""
    outputs: Literal[1] | None = None
    """Where one logit stands for two classes."""


def save(model: nn.Module, path: files.PathLike) -> None:
    guards: list[tuple[str, Details]] = []
    inner = model
    while isinstance(inner, Guard):
        guards.insert(0, (inner.kind, inner.settings))
        inner = inner.model
    origin = origin_of(inner)
    header = _Header(
        format=FORMAT,
        spec=inner.spec if isinstance(inner, Classifier) else None,
        guards=guards,
        outputs=1 if _has_one_logit(inner) else None,
        origin=origin if origin and origin.format in ("timm", "transformers") else None,
    )
    files.write(
        path,
        tensorfile.pack(
            TAG, header.model_dump_json(exclude=None if header.outputs else {"outputs"}), model.state_dict()
        ),
    )


def _has_one_logit(model: nn.Module) -> bool:
    """In the networks that netmark can build by name, the head is the last layer."""
    spec, layers = spec_of(model), weighted_layers(model)
    return bool(spec and len(spec.classes) == 2 and layers and len(layers[-1].weight) == 1)


def load(stored: StoredWeights, given: Description, instance: nn.Module | None) -> nn.Module:
    header = tensorfile.header(_Header, stored.metadata[TAG], FORMAT, stored.file)
    spec = header.spec
    model: nn.Module
    if spec:
        check_limits(spec)
    with bounded(stored.tensors):
        built = built_if_known(spec, header.outputs) if spec else None
    if built is not None:
        model = built
    elif (net := own_net(given, None if instance is None else bare(instance))) is not None:
        model = classifier(net, spec) if spec else net
        given = given.but(arch="", arguments={})  # the class may have moved since
    else:
        raise NetmarkError(
            f"{stored.file} holds the weights of a class that is not built into netmark, and files never carry code. "
            "Name it with --arch package.module:Class, or in Python: netmark.load(path, arch=YourModel())."
        )
    if header.origin:
        model.netmark_origin = header.origin  # type: ignore[assignment]
    if spec:
        model = redescribed(model, given)
    with explained(f"rebuild the filters in {stored.file}"), bounded(stored.tensors):
        for kind, settings in header.guards:
            model = _guard(kind)(adapted(model), **settings)
    fill(model, stored.tensors, stored.file)
    return model if spec else redescribed(model, given)


def _guard(kind: str) -> type[nn.Module]:
    return ChainMap(GUARDS, *(dict(each.guards) for each in modalities()))[kind]
