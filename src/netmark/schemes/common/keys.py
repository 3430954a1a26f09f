"""Starting a key, and checking one."""

import math

from torch import nn

from netmark.core import memory, registry
from netmark.core.errors import KeyRejected, NetmarkError
from netmark.core.key import Key
from netmark.core.samples import Data, Samples
from netmark.models.base import correct, spec_of
from netmark.models.views import claim_of
from netmark.schemes.common.base import Scheme


def scheme_of(key: Key) -> Scheme:
    """The key's scheme, once the key has passed its checks."""
    kind = registry.find("schemes", key.scheme).of_key(key)
    try:
        scheme: Scheme = kind.parse(key.options)
    except NetmarkError as error:
        raise NetmarkError(f"The key's options are not ones that {kind.name} takes. {error}") from None
    key.check()
    try:
        key.modality.require(scheme)
        ordinary(key)
        with memory.explained("check the key"):
            scheme.authenticate(key)
    except NetmarkError:
        raise
    except (LookupError, RuntimeError, ArithmeticError, ValueError, TypeError):
        raise KeyRejected.because(f"it lacks what a {key.scheme} key holds") from None
    return scheme


def blank_key(scheme: Scheme, model: nn.Module, data: Data, secret: bytes, *, trained: bool) -> Key:
    """A key before any mark: everyday samples, and the model's preprocessing where it is known.

    A verifier maps a suspect's labels and finds its preprocessing with these. They are part of the claim, so those
    choices owe nothing to the labels or signs, and a forger cannot steer them.
    """
    key = Key(scheme.name, scheme.model_dump(mode="json"), data.classes, data.shape, secret).describing(data.details)
    key.modality.require(scheme)
    size = math.prod(data.shape) * key.modality.stored_type.itemsize
    count = max(60, min(4 * len(data.classes), scheme.ordinary_values // size))
    sample = data.train.balanced(3 * count, key.stream / "ordinary")
    known = (sample[correct(model, sample)] if trained and data.labelled else sample).balanced(count)
    key = key.claiming(ordinary=known.inputs, ordinary_labels=known.labels, **claim_of(model))
    return key.claiming(**key.modality.preprocessing(spec)) if (spec := spec_of(model)) else key


def ordinary(key: Key) -> Samples:
    return Samples(key.claim["ordinary"], key.claim["ordinary_labels"])
