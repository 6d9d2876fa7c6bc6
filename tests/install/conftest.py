import itertools
import sys

import pytest

from tests.install import checkouts
from tests.install.environments import Environment, borrow, fetched_layer

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """One for all builds, so that a kernel is compiled once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def torch_layer(tmp_path_factory):
    """The PyTorch that runs the tests."""
    return borrow(tmp_path_factory.mktemp("torch"), "torch", "numpy")


@pytest.fixture
def environment(tmp_path, cache):
    """Makes environments, given their layers."""
    folders = (tmp_path / f"environment{number}" for number in itertools.count())
    return lambda *layers, **options: Environment(next(folders), layers, cache, **options)


@pytest.fixture
def fresh(environment, torch_layer):
    """A user's environment: PyTorch and the newest pip."""
    return environment(fetched_layer("pip", "setuptools"), torch_layer)


@pytest.fixture
def toys(tmp_path):
    return checkouts.toy_checkout(tmp_path / "a checkout" / "apex")


@pytest.fixture
def repository(tmp_path):
    """The same where a git URL can name it."""
    return checkouts.toy_checkout(tmp_path / "repository")


@pytest.fixture
def real(tmp_path):
    return checkouts.real_checkout(tmp_path / "a checkout" / "apex")
