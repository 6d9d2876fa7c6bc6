import sys

import pytest

from apex._core import cache, images, libraries
from apex._core.errors import CompileError, KernelUnavailable
from apex._core.nvrtc import Nvrtc, Target
from apex._core.variant import Variant
from tests.core.toys import scale_variant


def origins(variant, arch):
    return [image.origin for image in images.images(variant, arch)]


@pytest.mark.parametrize("parameters", ["PP2fi", "PPffq", "PP2f", "PP2fqq", "Pq2fq", "PP3fq"])
def test_a_wrong_argument_layout_does_not_compile(nvrtc, parameters):
    with pytest.raises(CompileError, match=f"Python passes {parameters}"):
        nvrtc.compile(scale_variant(parameters=parameters), Target(80))


def test_errors_name_the_line_and_spills_are_seen(nvrtc, tmp_path):
    (tmp_path / "broken.cu").write_text('#include "row_reduce.cuh"\n\nKERNEL broken() { oops; }')
    with pytest.raises(CompileError, match=r"broken\.cu\(3\)"):
        nvrtc.compile(Variant.of(tmp_path / "broken.cu", "", threads=32), Target(80))

    (tmp_path / "spill.cu").write_text(
        "KERNEL spill(int* p) { int a[99]; for (int i = 0; i < *p; ++i) a[p[i]] = i; *p = a[*p]; }"
    )
    if nvrtc.version >= (11, 8):
        spill = Variant.of(tmp_path / "spill.cu", "P", threads=32)
        assert nvrtc.compile(spill, Target(80)).local_bytes >= 4 * 99
        assert nvrtc.compile(scale_variant(), Target(80)).local_bytes == 0


@pytest.mark.parametrize(
    "known, arch, expected",
    [
        ((70, 75, 80, 86), 86, "sm_86"),
        ((70, 75, 80, 86, 87), 89, "sm_86"),
        ((70, 75, 80, 86, 87), 87, "sm_87"),
        ((70, 75, 80, 86), 90, "compute_86"),
        ((75, 80, 90, 100), 103, "sm_100"),
        ((75, 80, 90, 100), 120, "compute_100"),
        ((75, 80), 70, None),
    ],
)
def test_target_for_a_card_that_the_compiler_may_not_know(known, arch, expected):
    compiler = Nvrtc.__new__(Nvrtc)
    compiler.version, compiler.archs = (11, 3), known
    if expected is None:
        with pytest.raises(KernelUnavailable, match=r"compute capability 7\.0"):
            compiler.target_for(arch)
    else:
        assert str(compiler.target_for(arch)) == expected


def test_lookup_order(nvrtc, variant):
    assert origins(variant, 86) == ["compiled"]
    assert origins(variant, 86) == ["cache", "compiled"]
    for target in Target(75), Target(80), Target(89):
        cache.write_entry(images.prebuilt_path(variant, target), str(target).encode())
    assert origins(variant, 86) == ["prebuilt", "cache", "compiled"]
    assert next(images.images(variant, 86)).data == b"sm_80"


def test_no_jit_forbids_compiling_but_takes_prebuilt_ptx(nvrtc, variant, monkeypatch):
    monkeypatch.setenv("APEX_NO_JIT", "1")
    with pytest.raises(KernelUnavailable, match="APEX_NO_JIT"):
        next(images.images(variant, 90))
    cache.write_entry(images.prebuilt_path(variant, Target(86, ptx=True)), b"ptx")
    assert next(images.images(variant, 90)) == (b"ptx", "prebuilt")


def test_the_key_follows_code_and_constants_but_not_location(variant, tmp_path):
    assert variant.key() == scale_variant().key() != scale_variant(vec=2).key()
    edited = tmp_path / "edited"
    edited.mkdir()
    (edited / "scale.cu").write_text(variant.source.read_text().replace("+ factors", "- factors"))
    assert scale_variant(folder=edited).key() != variant.key()


@pytest.mark.parametrize(
    "cuda, library",
    [
        ("11.3", "site/torch/lib/libnvrtc-1ea278b5.so.11.2"),
        ("12.1", "site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("13.0", "site/nvidia/cu13/lib/libnvrtc.so.13"),
        ("11.8", "conda/lib/libnvrtc.so.11.8.89"),
        ("12.4", "site/torch/lib/nvrtc64_120_0.dll"),
        ("11.8", "conda/Library/bin/nvrtc64_112_0.dll"),
    ],
)
def test_pytorchs_own_nvrtc_comes_first(tmp_path, monkeypatch, cuda, library):
    stray = "site/nvidia/cu10/lib/libnvrtc.so.10"
    for name in library, stray, "site/torch/version.py", "site/torch/lib/libnvrtc-builtins.so.12":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"cuda: Optional[str] = '{cuda}'")
    monkeypatch.delenv("APEX_NVRTC", raising=False)
    monkeypatch.setattr(libraries, "torch_folder", lambda: tmp_path / "site/torch")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
    found = list(libraries.nvrtc_candidates())
    assert found[0] == str(tmp_path / library) and str(tmp_path / stray) in found
    assert any("/" not in name for name in found), "the system's loader is never asked"


def test_a_named_nvrtc_must_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("APEX_NVRTC", str(tmp_path))
    with pytest.raises(ValueError, match="APEX_NVRTC"):
        list(libraries.nvrtc_candidates())
