"""`python -m apex check`, and the table of what we lack."""

import importlib
import json
import re
import sys

import pytest

from apex._cli import check
from apex._cli.main import main
from apex._core.lacking import LACKING

PROGRAM = """\
import importlib, os, apex
import apex.optimizers as fused
from apex.normalization.fused_layer_norm import FusedLayerNorm as Norm, NoSuchNorm
from . import syncbn
try:
    from apex import amp
except ImportError:
    amp = None
raise SystemExit("café")

def train(parallel):
    from apex import parallel
    from apex.RNN.models import LSTM
    kernels = importlib.import_module("amp_C")
    amp.initialize(fused.FusedAdam.step, fused.FusedNothing, kernels.multi_tensor_scale)
    return apex.fp16_utils.FP16_Optimizer, parallel.weight, os.nothing
"""
FOUND = {
    "apex.amp.initialize": "present",
    "apex.fp16_utils.FP16_Optimizer": "present",
    "apex.parallel": "present",
    "apex.normalization.fused_layer_norm.FusedLayerNorm": "present",
    "apex.optimizers.FusedAdam": "present",
    "amp_C.multi_tensor_scale": "present",
    "apex.RNN": "lacking",
    "apex.normalization.fused_layer_norm.NoSuchNorm": "lacking",
    "apex.optimizers.FusedNothing": "lacking",
}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Writes files and checks their folder. Returns the status, the states by name, the output."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["check", str(tmp_path)])
        output = "".join(capsys.readouterr())
        rows = re.findall(r"(?m)^(present|lacking) +(\S+)", output)
        return status, {name: state for state, name in rows}, output

    return run


@pytest.mark.parametrize(
    "content",
    [
        PROGRAM,
        PROGRAM.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n{PROGRAM}".encode("latin-1"),
    ],
    ids=["plain", "windows", "declared"],
)
def test_every_way_of_reaching_a_name(run, content):
    status, found, output = run({"train.py": content})
    assert (status, found) == (1, FOUND)
    assert LACKING["apex.RNN"] in output and re.search(r"train\.py:1[34]\)", output)


def test_notebooks_are_read_and_what_is_not_the_programs_is_not(run):
    source = ["!pip install x\n", "%load_ext y\n", "from apex.optimizers import FusedSGD"]
    cells = [{"cell_type": "code", "source": source}, {"cell_type": "markdown", "source": "a b"}]
    files = {"a.ipynb": json.dumps({"cells": cells}), "syncbn.py": "", "b.py": "import syncbn"}
    files.update(dict.fromkeys([".git/a.py", "env/site-packages/a.py"], "import apex.RNN"))
    assert run(files)[:2] == (0, {"apex.optimizers.FusedSGD": "present"})


def notebook(*sources):
    return json.dumps({"cells": [{"cell_type": "code", "source": text} for text in sources]})


@pytest.mark.parametrize(
    "cell",
    [
        "%%writefile setup.sh\ngit clone URL\npip install ./apex",
        "!pip install -v \\\n    --global-option=--cuda_ext ./",
        "if True:\n    cards = !nvidia-smi",
        "pip install apex",
        "mkdir out",
        "rm -rf out\ncp ../a.txt .",
        "!pip install -v \\\r\n    --no-cache-dir ./\r\n",
        "%%bash\nif true; then ls; fi",
        "amp.initialize?",
        "print('%d'\n    %x)",
        "  x = 1",
    ],
)
def test_what_ipython_runs_is_read(run, cell):
    status, found, output = run({"a.IPYNB": notebook(cell, "import amp_C")})
    assert (status, found) == (0, {"amp_C": "present"}) and "a.IPYNB, cell 2)" in output


def test_neither_a_broken_cell_nor_a_magic_hides_a_name(run):
    cells = notebook("import apex", "def f(:", "%time apex.RNN.GRU()", "%%time\napex.pyprof")
    _, found, output = run({"a.ipynb": cells})
    assert found == {"apex.RNN": "lacking", "apex.pyprof": "lacking"}
    assert re.search(r"not read .*a\.ipynb, cell 2", output)
    _, found, _ = run({"a.ipynb": notebook("import apex\n%timeit -n 10 -r3 apex.RNN.GRU()")})
    assert found == {"apex.RNN": "lacking"}


@pytest.mark.parametrize("magic", ["%%capture", "%%time", "%%writefile train.py", "%%unheard_of"])
def test_a_cell_magic_does_not_excuse_a_cell(run, magic):
    status, found, _ = run({"a.ipynb": notebook(f"{magic}\nmkdir out\nimport apex.RNN")})
    assert (status, found) == (1, {"apex.RNN": "lacking"})
    status, _, output = run({"a.ipynb": notebook(f"{magic}\nwget a b\nimport apex.RNN")})
    assert status == 1 and re.search(r"not read .*a\.ipynb, cell 1", output)


def test_a_variable_with_the_name_of_a_magic_hides_nothing(run):
    cell = "!ls\nimport apex\nrun = apex.RNN\nenv += apex.pyprof"
    assert run({"a.ipynb": notebook(cell)})[1] == {"apex.RNN": "lacking", "apex.pyprof": "lacking"}


def test_the_attribute_files_of_macos_are_passed_over(run):
    files = {"._a.py": b"\0\5\26\7\0\2\0\0Mac OS X", "a.py": "import amp_C"}
    assert run(files)[:2] == (0, {"amp_C": "present"})


def test_a_variable_hides_an_import_only_in_its_scope(run):
    program = """if True:
    import apex
    top = __import__("apex.parallel")
    def parse(apex):
        return apex.lower(), lambda: apex.upper(), top.parallel
    class Settings:
        apex: bool = True
        def model(self):
            return apex.RNN.GRU()
    """
    assert run({"a.py": program})[:2] == (1, {"apex.RNN": "lacking", "apex.parallel": "present"})


@pytest.mark.parametrize(
    "name, content",
    [("a.py", "print 'old'"), ("a.py", "import apex".encode("utf-16")), ("a.ipynb", "[]")],
)
def test_a_file_that_cannot_be_read_is_named(run, name, content):
    status, found, output = run({name: content, "b.py": "import amp_C"})
    assert (status, found) == (1, {"amp_C": "present"})
    assert re.search(f"not read .*{name}", output)


def test_a_module_that_one_of_ours_imports_is_not_followed(run):
    program = "from apex.contrib.bottleneck import bottleneck\nbottleneck.torch.nn.Conv2d"
    assert run({"a.py": program})[:2] == (
        0,
        {"apex.contrib.bottleneck.bottleneck.torch": "present"},
    )


def test_an_object_that_has_the_name_of_its_module(run):
    states = {"loss_scalers": "present", "verbosity": "present", "nothing": "lacking"}
    program = "from apex import amp\n" + "\n".join(f"amp._amp_state.{name}" for name in states)
    assert run({"a.py": program})[1] == {f"apex.amp._amp_state.{n}": states[n] for n in states}


def test_nothing_to_read_is_an_error(run, capsys):
    assert "no Python source" in run({"a.txt": ""})[2]
    assert main(["check", "nowhere"]) == 1 and "nowhere" in capsys.readouterr().err


def test_we_have_no_name_that_is_listed_as_lacking():
    have = [name for name in LACKING if check.resolve(name).state == check.PRESENT]
    assert not have, "delete their rows in apex/_core/lacking.py"


@pytest.mark.parametrize("name", ["apex.RNN", "apex.contrib.torchsched", "syncbn"])
def test_importing_what_we_lack_gives_advice(name):
    statements = [f"import {name}.inner", "from {} import {}".format(*name.rpartition(".")[::2])]
    for statement in statements[: 1 + ("." in name)]:
        with pytest.raises(ModuleNotFoundError, match=re.escape(LACKING[name])):
            exec(statement)
    assert importlib.util.find_spec(name) is None


def test_a_programs_own_package_may_have_a_name_that_we_lack(tmp_path, monkeypatch):
    (tmp_path / "bnp").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert list(importlib.import_module("bnp").__path__) == [str(tmp_path / "bnp")]
    del sys.modules["bnp"]
