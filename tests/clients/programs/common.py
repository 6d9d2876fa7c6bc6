import torch


def class_of(value):
    return f"{type(value).__module__}.{type(value).__name__}"


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def one_rank(backend, folder):
    torch.distributed.init_process_group(
        backend, init_method=(folder / "store").as_uri(), rank=0, world_size=1
    )
