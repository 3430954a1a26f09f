"""netmark's own files: safetensors, with the architecture, preprocessing and class names in the header."""

from collections import ChainMap
from typing import Literal

from pydantic import Field
from torch import nn

from netmark.core import files, tensorfile
from netmark.core.errors import NetmarkError
from netmark.core.modality import modalities, modality_of
from netmark.core.records import Details
from netmark.models.adapter import adapted
from netmark.models.base import Classifier, Spec, spec_of, weighted_layers
from netmark.models.building import built_if_known, classifier
from netmark.models.description import Description, check_limits
from netmark.models.formats.assembly import Origin, bounded, fill, origin_of, own_net, redescribed
from netmark.models.formats.weights import StoredWeights
from netmark.models.guards import GUARDS, Guard
from netmark.models.libraries import explained
from netmark.models.views import Head, LabelSets, Landmarks, outputs_of
from netmark.models.wrapping import wrappers_of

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
    outputs: Literal[0, 1] | None = None
    """Where one logit stands for two classes, or a backbone has none."""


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
        outputs=head_width(inner),
        origin=origin if origin and origin.format in ("timm", "transformers") else None,
    )
    files.write(
        path,
        tensorfile.pack(
            TAG, header.model_dump_json(exclude={"outputs"} if header.outputs is None else None), model.state_dict()
        ),
    )


def head_width(model: nn.Module) -> Literal[0, 1] | None:
    """Where it is not the number of classes. In the networks that netmark can build by name, the head comes last."""
    spec, layers = spec_of(model), weighted_layers(model)
    if outputs_of(model) == "embeddings":
        return 0
    return 1 if spec and len(spec.classes) == 2 and layers and len(layers[-1].weight) == 1 else None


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
    elif (net := own_net(given, None if instance is None else _innermost(instance))) is not None:
        model = (wrappers_of(modality_of(spec.shape)).around(net, spec) or classifier(net, spec)) if spec else net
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


def _innermost(model: nn.Module) -> nn.Module:
    return _innermost(model.model) if isinstance(model, Guard) else model


def _guard(kind: str) -> type[nn.Module]:
    layers: dict[str, type[nn.Module]] = {layer.kind: layer for layer in (Head, Landmarks, LabelSets)}
    return ChainMap(GUARDS, layers, *(dict(each.guards) for each in modalities()))[kind]
