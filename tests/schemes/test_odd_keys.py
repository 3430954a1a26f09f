"""Keys with a valid checksum and unsound contents. Anyone can write one, and a judge may be handed it."""

import json
import math
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest
import torch
from conftest import FIXTURES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import netmark
from netmark import Key, NetmarkError
from netmark.core import files, registry, tensorfile
from netmark.core.errors import KeyRejected
from netmark.core.key import _digest
from netmark.models.base import predict
from netmark.schemes.common.keys import scheme_of

pytestmark = pytest.mark.quick


STORED = FIXTURES / "format-1"
TYPES = torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32, torch.float64, torch.complex64
VALUES = None, True, -1, 0, 1, 2, 0.5, 10**5, 10**12, 10**400, math.nan, math.inf, "", "x", [], {}, [1, 9999, 9999]
CHANGES = {
    "missing": lambda _: None,
    "empty": lambda tensor: tensor[:0],
    "one row": lambda tensor: tensor[:1],
    "short": lambda tensor: tensor[1:],
    "doubled": lambda tensor: torch.cat([tensor, tensor]),
    "narrow": lambda tensor: tensor[..., :1],
    "wide": lambda tensor: torch.cat([tensor] * 3, -1),
    "scalar": lambda tensor: tensor.flatten()[0],
    "flat": torch.flatten,
    "column": lambda tensor: tensor[..., None],
    "batched": lambda tensor: tensor[None],
    "repeated": lambda tensor: tensor[:1].expand_as(tensor),
    **{str(dtype): lambda tensor, dtype=dtype: tensor.to(dtype) for dtype in TYPES},
    **{
        f"all {value}": lambda tensor, value=value: torch.full(tensor.shape, value).to(tensor.dtype)
        for value in (0, -1, 2**40, 6e4, 1e38, math.nan, math.inf)
    },
}
scratch = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@cache
def stored(name):
    """`NAME-0.3` is the key that release 0.3 added."""
    release = FIXTURES / "release-0.3" if name.endswith("-0.3") else STORED
    return Key.load(release / "marked" / name.removesuffix("-0.3") / "owner.key")


@cache
def honest():
    return netmark.load(STORED / "models" / "plain.safetensors")


def changed(key, part, name, change):
    tensors = dict(getattr(key, part))
    if (tensor := CHANGES[change](tensors.pop(name))) is not None:
        tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    return replace(key, **{part: tensors})


def resealed(key):
    """With its labels or signs drawn again, as a forger would, so that they do not give the change away."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return registry.resolve("schemes", key.scheme, key.options).sealed(key)
    return key


def written(key, path, **fields):
    header, tensors = key._contents()
    facts = header.model_dump(mode="json", exclude={"checksum"}, exclude_none=True) | fields
    tensors = tensorfile.plain(tensors)
    path.write_bytes(tensorfile.pack(files.KEY_TAG, json.dumps(facts | {"checksum": _digest(facts, tensors)}), tensors))
    return path


def outcome(path):
    """Of testing an honest model. A calibrated key may be lucky once in a thousand, so that is not held against it."""
    try:
        verdict = netmark.verify(honest(), path)
    except NetmarkError as error:
        assert "\n" not in str(error)
        return "refused"
    json.dumps(verdict.model_dump(mode="json"), allow_nan=False)
    assert verdict.log10_p <= 0
    assert verdict.outcome != "detected" or verdict.basis == "calibrated"
    return verdict.outcome


@pytest.mark.parametrize("name", [*sorted(set(registry.summaries("schemes")) - {"ties"}), "spread-0.3", "ties-0.3"])
@settings(scratch, max_examples=12)
@given(chance=st.randoms(use_true_random=True))
def test_odd_tensors_and_options_give_a_clear_error_or_a_sound_verdict(name, tmp_path, chance):
    key, part = stored(name), chance.choice(["claim", "claim", "extras", "options"])
    part = part if getattr(key, part) else "extras"
    target = chance.choice(sorted(getattr(key, part)))
    if part == "options":
        key = resealed(replace(key, options=key.options | {target: chance.choice(VALUES[:10])}))
    else:
        key = changed(key, part, target, chance.choice([*CHANGES]))
    outcome(written(resealed(key) if part == "claim" else key, tmp_path / "k"))


@settings(scratch, max_examples=100)
@given(
    field=st.sampled_from(["format", "secret", "scheme", "options", "classes", "shape", "notes", "recipients", "cost"]),
    value=st.sampled_from([*VALUES, ["a"], ["a", "a"], ["\ud800", "b"], "spread", "../x"])
    | st.dictionaries(st.sampled_from(["size", "control_recall"]), st.sampled_from(VALUES), max_size=1),
)
def test_odd_header_fields_give_a_clear_error_or_a_sound_verdict(tmp_path, field, value):
    outcome(written(stored("abstract"), tmp_path / "k", **{field: value}))


@pytest.mark.parametrize("fields", [{"cost": 19}, {"cost": 10**12}, {"cost": 0}, {}, {"cost": 17, "format": 1}])
def test_a_cost_that_could_exhaust_memory_or_belies_the_format_is_refused(tmp_path, fields):
    with pytest.raises(NetmarkError, match="damaged"):
        Key.load(written(stored("abstract"), tmp_path / "k", **{"format": 2} | fields))


def test_an_unchanged_key_passes_through_these_tools(tmp_path):
    assert outcome(written(resealed(stored("abstract")), tmp_path / "k")) == "not-detected"


def test_huge_floats_cannot_choose_the_labels():
    """2^60 times an even number swallows the label that is drawn, and leaves that number's last digit."""
    key = stored("exp-weighting")
    images = key.claim["ordinary"][(answers := predict(honest(), key.claim["ordinary"])) % 2 == 0]
    forged = key.claiming(images=images, excluded=(10 + answers[answers % 2 == 0].double()) * 2.0**60)
    forged = scheme_of(key).sealed(forged)
    assert torch.equal(forged.extras["labels"].long(), predict(honest(), images))
    for each in forged, forged.keeping(labels=forged.extras["labels"].long()):
        with pytest.raises(KeyRejected):
            netmark.verify(honest(), each)
