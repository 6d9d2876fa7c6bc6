import pytest


@pytest.fixture
def force(monkeypatch):
    def choose(forward, backward=None):
        monkeypatch.setenv("APEX_DENSE_FORWARD", forward)
        monkeypatch.setenv("APEX_DENSE_BACKWARD", backward or forward)

    return choose
