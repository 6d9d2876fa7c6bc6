import warnings

import pytest

import apex


@pytest.fixture
def lenient(device, monkeypatch):
    """For the modes in which the reference runs with a warning."""
    monkeypatch.setenv("APEX_STRICT", "0")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", apex.FallbackWarning)
        yield device
