import gc
import hashlib
import itertools
import secrets
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import netmark
from netmark.core.price import cheap_keys

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run side by side


def pytest_collection_finish():
    """The libraries' objects stay, so no collection needs to visit them."""
    gc.freeze()
    gc.set_threshold(20_000)


def secret(name):
    return hashlib.sha256(str(name).encode()).digest()


@pytest.fixture(autouse=True)
def seeded_secrets(request, monkeypatch):
    """Each fresh secret differs from the last, and is the same in every run, so that no test fails by a key's luck."""
    numbers, fresh = itertools.count(), secrets.token_bytes
    name = f"tests/{request.node.path.name}::{request.node.name}".partition("@")[0]
    monkeypatch.setattr(
        secrets, "token_bytes", lambda size: secret((name, next(numbers))) if size == 32 else fresh(size)
    )


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("cache")).joinpath("study-secret").write_bytes(secret("study"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETMARK_CACHE", str(folder))
        yield


@pytest.fixture(scope="session", autouse=True)
def keys_are_cheap():
    with cheap_keys():
        yield


@pytest.fixture(scope="session")
def digits():
    return netmark.load_data("digits")


@pytest.fixture(scope="session")
def original(digits):
    return netmark.train("lenet5", digits, epochs=8)


@pytest.fixture(scope="session")
def rival(digits):
    """An honest model of the same task."""
    return netmark.train("lenet3", digits, epochs=6, seed=1)


@pytest.fixture(scope="session")
def marked(original, digits):
    """The original under a scheme, with its key. Tests share these, so they must not change them."""
    return cache(lambda scheme: netmark.embed(original, digits, scheme, secret=secret(scheme)))
