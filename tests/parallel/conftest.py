import pytest

from tests.amp.loops import reset_amp
from tests.parallel.ranks import Ranks


@pytest.fixture(autouse=True)
def no_kernels_here(request):
    """Where kernels run at all, they do in the ranks' own processes."""
    request.applymarker(pytest.mark.no_launch)
    yield
    reset_amp()


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    """On gloo, which also lets both use the same GPU."""
    ranks = Ranks(2, "gloo", tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="session")
def nccl_rank(tmp_path_factory):
    ranks = Ranks(1, "nccl", tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="session")
def gloo_rank(tmp_path_factory):
    ranks = Ranks(1, "gloo", tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    ranks = Ranks(4, "gloo", tmp_path_factory)
    yield ranks
    ranks.stop()
