import pytest

from apex._models.rules import projections


@pytest.fixture(autouse=True)
def small_layers_take_kernels(monkeypatch):
    monkeypatch.setattr(projections, "LEAST_OUTPUT", 0)
