"""`apex run` is its command, but for the hook that it leaves in each Python process."""

import json
import os
import signal
import subprocess
import sys

import pytest

from apex._cli.main import main

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals and a shell")
UNUSED = "apex run: nothing was fused, since no transformers Trainer trained\n"

# All that the hook needs of transformers, which would take seconds to import.
TRAINER = """
import os
class Trainer:
    model, model_init = "model", None
    def train(self): return "trained"
    def call_model_init(self): pass
    def is_world_process_zero(self): return os.environ.get("RANK", "0") == "0"
"""
SCRIPT = """
import json, types, apex
from transformers.trainer import Trainer
def fuse(trainer, **options):
    print(json.dumps(options))
    return types.SimpleNamespace(summary=lambda: "the summary")
apex.fuse = fuse
assert Trainer().train() == "trained"
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/trainer.py").write_text(TRAINER)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "temporary").mkdir()
    path = os.pathsep.join(filter(None, (str(tmp_path / "mine"), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "TMPDIR": str(tmp_path / "temporary"), "PYTHONPATH": path}

    def start(*words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "apex", "run", *words]
        return subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes)

    return start


def ended(process):
    return (*process.communicate(timeout=120), process.returncode)


def test_flags_are_the_options_of_fuse(start, tmp_path):
    flags = ["--no-loss", "--unpad", "--memory", "22", "--exclude", "a", "--exclude", "b"]
    out, err, status = ended(start("--fp8", *flags, "train.py", "--graphs"))
    assert (err, status) == ("the summary\n", 0)
    options = {"loss": False, "unpad": True, "fp8": True, "memory": 22, "exclude": ["a", "b"]}
    assert json.loads(out) == options
    assert not list((tmp_path / "temporary").glob("apex*"))


def test_children_are_fused_and_one_rank_reports(start):
    launcher = (
        "import os, subprocess as s, sys\n"
        "for r in '01': s.check_call([sys.executable, 'train.py'], env=dict(os.environ, RANK=r))"
    )
    found = ended(start("--memory", "least", "--", sys.executable, "-c", launcher))
    assert found == ('{"memory": "least"}\n' * 2, "the summary\n", 0)


def test_it_imports_nothing_and_hides_nothing(start, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sitecustomize.py").write_text("OWNER = 'me'")
    program = (
        "import sys, sitecustomize\n"
        "assert not {'apex', 'torch', 'transformers'} & set(sys.modules)\n"
        "assert not any(entry.endswith('startup') for entry in sys.path)\n"
        "print(sitecustomize.OWNER, *sys.argv[1:]); sys.exit(7)"
    )
    found = ended(start(sys.executable, "-c", program, "-h", "--no", "--", "--memory"))
    assert found == ("me -h --no -- --memory\n", UNUSED, 7)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGPIPE"])
def test_signals_reach_the_command(start, name):
    process = start("sh", "-c", "echo ready; exec sleep 60")
    assert process.stdout.readline() == "ready\n"
    process.send_signal(getattr(signal, name))
    assert ended(process) == ("", "", -getattr(signal, name))


def test_a_python_without_us_says_so_and_goes_on(start):
    program = "import sys; sys.modules['apex'] = None; import transformers.trainer; print('on')"
    out, err, status = ended(start(sys.executable, "-c", program))
    assert (out, status) == ("on\n", 0) and "cannot fuse trainers" in err


def test_bad_commands(start, capsys):
    assert ended(start("./absent")) == (
        "",
        "error: cannot start ./absent: No such file or directory\n",
        127,
    )
    assert main(["run", "--no-memory"]) == 2 and "give a command" in capsys.readouterr().err
    for text in ("0", "nan", "most"):
        with pytest.raises(SystemExit):
            main(["run", "--memory", text])
        assert f"positive number of GiB or 'least', got '{text}'" in capsys.readouterr().err
