import pytest

from tests.amp.loops import reset_amp


@pytest.fixture(autouse=True)
def fresh_amp(request):
    """amp's state belongs to the process, and it has no kernels of its own."""
    request.applymarker(pytest.mark.no_launch)
    reset_amp()
    yield
    reset_amp()
