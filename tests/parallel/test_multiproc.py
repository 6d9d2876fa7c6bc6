import pytest
import torch

from apex.parallel import multiproc

SCRIPT = """
import sys, time
print(*sys.argv[1:])
if "fail" in sys.argv:
    sys.exit(3) if sys.argv[-1] == "1" else time.sleep(600)
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)

    def run(gpus, *arguments):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return multiproc.main(["script.py", *arguments])

    return run


@pytest.mark.parametrize("gpus, arguments", [(2, ["--world-size", "8"]), (0, ["--world-size=2"])])
def test_one_process_for_each_gpu(launch, tmp_path, capfd, gpus, arguments):
    assert launch(gpus, "--lr", "1", *arguments, "data") == 0
    assert capfd.readouterr().out == "--lr 1 data --world-size 2 --rank 0\n"
    assert (tmp_path / "GPU_1.log").read_text() == "--lr 1 data --world-size 2 --rank 1\n"


def test_a_failure_stops_the_other_ranks(launch):
    assert launch(2, "fail") == 3


def test_without_a_gpu_it_asks_for_a_size(launch, capsys):
    with pytest.raises(SystemExit):
        launch(0)
    assert "--world-size" in capsys.readouterr().err
