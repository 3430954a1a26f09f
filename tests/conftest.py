import hashlib
from functools import cache

import pytest
import torch
from hypothesis import settings

import netmark

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run side by side


def secret(name):
    return hashlib.sha256(str(name).encode()).digest()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETMARK_CACHE", str(tmp_path_factory.mktemp("cache")))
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
