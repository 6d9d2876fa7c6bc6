import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from apex._core import cache

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions and signals")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("APEX_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_entries_are_private(folder):
    assert cache.store("k", b"image") and cache.load("k") == b"image"
    assert folder.stat().st_mode & 0o777 == 0o700
    assert (folder / "k").stat().st_mode & 0o777 == 0o600


def test_a_setting_that_names_no_folder_leaves_kernels_in_memory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("APEX_CACHE_DIR", "~nobody-here/x")
    assert not cache.store("k", b"image") and cache.load("k") is None
    assert not list(tmp_path.iterdir())


def test_a_folder_that_others_can_write_is_not_used(folder):
    cache.store("k", b"image")
    folder.chmod(0o777)
    assert cache.load("k") is None
    assert not cache.store("other", b"image")


def test_a_folder_of_another_user_is_not_used(folder, monkeypatch):
    cache.store("k", b"image")
    if os.geteuid() == 0:
        os.chown(folder, 4321, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert cache.load("k") is None


@pytest.mark.parametrize("keep", [0, 10, 32, 40])
def test_a_truncated_entry_is_a_miss(folder, keep):
    cache.store("k", b"a whole image")
    os.truncate(folder / "k", keep)
    assert cache.load("k") is None
    assert cache.store("k", b"again") and cache.load("k") == b"again"


def test_a_killed_writer_leaves_no_entry_and_its_file_is_swept(folder):
    script = (
        "import os; from apex._core import cache;"
        "os.replace = lambda *_: os.kill(os.getpid(), 9); cache.store('k', b'image')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert cache.load("k") is None
    (partial,) = folder.iterdir()
    os.utime(partial, (0, 0))
    assert cache.store("k", b"image")
    assert [path.name for path in folder.iterdir()] == ["k"]


def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    script = (
        "import resource; from apex._core import cache;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100));"
        "print(cache.store('k', bytes(10_000)), cache.load('k'))"
    )
    assert subprocess.check_output([sys.executable, "-B", "-c", script]).split() == [
        b"False",
        b"None",
    ]
    assert list(folder.iterdir()) == []


def test_a_read_only_home_moves_the_cache_to_the_temporary_folder(tmp_path, monkeypatch):
    for name in "APEX_CACHE_DIR", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    mkdir = os.mkdir

    def read_only(path, *args):  # Permissions would not stop root.
        if Path(path).relative_to(tmp_path).parts[0] == "home":
            raise OSError(errno.EROFS, "Read-only file system")
        mkdir(path, *args)

    monkeypatch.setattr(Path, "mkdir", lambda path, mode, **_: read_only(path, mode))
    assert cache.store("k", b"image") and cache.load("k") == b"image"
    assert (tmp_path / f"apex-kernels-{os.geteuid()}" / "k").exists()


def test_eight_processes_start_cold_at_once(folder, nvrtc):
    script = (
        "import hashlib; from apex._core.images import images;"
        "from tests.core.toys import scale_variant;"
        "print(hashlib.sha256(next(images(scale_variant(), 80)).data).hexdigest())"
    )
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) for _ in range(8)]
    outputs = {process.communicate(timeout=120)[0] for process in processes}
    assert [process.returncode for process in processes] == [0] * 8
    assert len(outputs) == 1
    (entry,) = folder.iterdir()
    assert cache.read_entry(entry).startswith(b"\x7fELF")
