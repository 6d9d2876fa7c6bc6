"""Small kernels that exercise the runtime without any family."""

from pathlib import Path

from apex._core.variant import Variant

KERNELS = Path(__file__).with_name("kernels")


def scale_variant(source="f32", target="f32", vec=1, parameters="PP 2f q", folder=KERNELS):
    return Variant.of(folder / "scale.cu", parameters, threads=128, T=source, Y=target, VEC=vec)


def statistics_variant(threads, row_threads, cluster=1):
    return Variant.of(
        KERNELS / "row_statistics.cu",
        "PP",
        threads=threads,
        shared_bytes=100 * 1024 if cluster > 1 else 4 * threads,
        ROW_THREADS=row_threads,
        CLUSTER=cluster,
    )


def scale(x, y, factor=1.0, shift=-0.0):
    from apex._core.gpu import get_gpu
    from apex._core.tensors import ceil_div, type_name, widest_vector

    vec = widest_vector(8, x.numel(), x, y)
    kernel = get_gpu(x.get_device()).load(
        scale_variant(type_name(x.dtype), type_name(y.dtype), vec)
    )
    blocks = ceil_div(x.numel(), 128 * vec)
    kernel.launch(blocks, x.data_ptr(), y.data_ptr(), factor, shift, x.numel())
    return y
