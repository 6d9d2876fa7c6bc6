import os
import subprocess
import sys

import pytest

import apex


def python(script, **env):
    command = [sys.executable, "-B", "-c", script]
    return subprocess.check_output(command, env={**os.environ, **env}, text=True).strip()


def test_import_is_quick_and_needs_no_pytorch():
    script = (
        "import sys, time, typing; start = time.process_time(); import apex;"
        "assert 'torch' not in sys.modules; print(time.process_time() - start)"
    )
    assert min(float(python(script)) for _ in range(3)) < 0.05


def test_importing_families_writes_nothing_and_leaves_cuda_alone(tmp_path):
    script = (
        "import torch, apex; apex.optimizers.FusedAdam, apex.normalization.FusedLayerNorm(8);"
        "from apex._core import driver;"
        "print(torch.cuda.is_initialized(), driver.library.cache_info().misses)"
    )
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR", "APEX_CACHE_DIR"], str(tmp_path))
    assert python(script, **homes) == "False 0"
    assert list(tmp_path.iterdir()) == []


def test_import_after_sys_modules_was_restored():
    script = """
import importlib.util, sys
from unittest import mock
with mock.patch.dict(sys.modules):
    import apex
import apex._cli
apex._core.registry.MODULES["apex.gone"] = "apex-gone"
print(importlib.util.find_spec("apex.gone"), sum("Family" in str(f) for f in sys.meta_path))
"""
    assert python(script) == "None 1"


@pytest.mark.parametrize("order", ["import apex; hook()", "hook(); import apex"])
def test_import_beside_a_hook_that_also_asks_every_finder(order):
    script = f"""
import sys
class Hook:
    def find_spec(self, *args):
        specs = (finder.find_spec(*args) for finder in sys.meta_path if finder is not self)
        return next(filter(None, specs), None)
def hook():
    sys.meta_path.insert(0, Hook())
{order}
print(type(apex._norm.__loader__).__name__)
"""
    assert python(script) == "_GuardedLoader"


def test_unknown_names():
    assert not hasattr(apex, "nothing") and not hasattr(apex.contrib, "nothing")
    with pytest.raises(ModuleNotFoundError):
        __import__("apex.nothing")


def test_root_helpers_warn():
    with pytest.warns(apex.DeprecatedFeatureWarning, match="old thing"):
        apex.deprecated_warning("old thing")
    with pytest.warns(UserWarning, match="--option needs cuDNN 99999999"):
        assert not apex.check_cudnn_version_and_warn("--option", 99_999_999)
