import pytest

from apex.contrib.sparsity import ASP
from tests.parallel.conftest import two_ranks  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_asp(request):
    request.applymarker(pytest.mark.no_launch)  # The kernels are PyTorch's.
    ASP.reset()
    yield
    ASP.reset()
