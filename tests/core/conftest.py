import shutil

import pytest

from tests.core import toys


@pytest.fixture
def variant(tmp_path, monkeypatch):
    """A toy kernel with an empty cache and an empty `prebuilt/` folder of its own."""
    monkeypatch.setenv("APEX_CACHE_DIR", str(tmp_path / "cache"))
    shutil.copy(toys.KERNELS / "scale.cu", tmp_path)
    (tmp_path / "prebuilt").mkdir()
    return toys.scale_variant(folder=tmp_path)
