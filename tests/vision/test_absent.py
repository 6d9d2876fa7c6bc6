"""Without the family, its packages are missing and not empty."""

import importlib
import sys

import pytest

import apex.contrib


@pytest.mark.parametrize("name", ["apex.contrib.focal_loss", "apex.contrib.groupbn"])
def test_the_import_fails_and_names_the_family(name, monkeypatch):
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(apex.contrib, "__path__", [])
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(ModuleNotFoundError, match="it is part of apex-vision"):
        importlib.import_module(name)
