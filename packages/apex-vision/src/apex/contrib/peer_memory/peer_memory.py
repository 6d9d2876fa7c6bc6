"""A pool of memory on each rank, which the other ranks of its machine can address."""

from __future__ import annotations

import math
import socket
import tempfile
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from apex._core.tensors import ceil_div

__all__ = ["PeerMemoryPool"]

_ALIGNMENT = 256


class PeerMemoryPool:
    """`static_size` plus `dynamic_size` bytes on each rank. All ranks must construct it.

    `peer_ranks` are by default all ranks of this machine. The memory is on `device`, by default the
    current GPU, or the CPU if there is none. Peers must allocate the same tensors in one order.
    """

    def __init__(
        self,
        static_size: int,
        dynamic_size: int,
        peer_ranks: Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "PeerMemoryPool must come after torch.distributed.init_process_group"
            )
        hosts = _from_all_ranks(socket.gethostname())
        local = [rank for rank, host in enumerate(hosts) if host == hosts[dist.get_rank()]]
        self.peer_ranks = local if peer_ranks is None else list(peer_ranks)
        if not set(self.peer_ranks) <= set(local):
            raise AssertionError(
                f"peer_ranks must be among {local}, this machine's, got {peer_ranks}"
            )
        self.alignment = _ALIGNMENT
        self.static_size, self.dynamic_size = _aligned(static_size), _aligned(dynamic_size)
        self.static_offset = self.dynamic_offset = 0
        size = max(self.static_size + self.dynamic_size, _ALIGNMENT)
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cpu":
            self._memories = _map_files(size, self.peer_ranks)
        else:
            self._own = torch.zeros(size, dtype=torch.uint8, device=device)
            self._memories = _open_handles(self._own, self.peer_ranks)

    def reset(self) -> None:
        """Free the dynamic part."""
        self.dynamic_offset = 0

    def allocate_peer_tensors(
        self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool, dynamic: bool
    ) -> list[Tensor]:
        """One tensor for each of `peer_ranks`, in that peer's memory."""
        layout = torch.channels_last if channels_last else torch.contiguous_format
        like = torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=layout)
        size, part = math.prod(shape) * like.element_size(), "dynamic" if dynamic else "static"
        start, room = _aligned(getattr(self, f"{part}_offset")), getattr(self, f"{part}_size")
        if start + size > room:
            raise AssertionError(
                f"{size} bytes do not fit: {start} of {part}_size={room} are in use"
            )
        setattr(self, f"{part}_offset", start + size)
        start += self.static_size if dynamic else 0
        pieces = [memory[start : start + size].view(dtype) for memory in self._memories]
        return [piece.as_strided(like.shape, like.stride()) for piece in pieces]


def _aligned(size: int) -> int:
    return ceil_div(int(size), _ALIGNMENT) * _ALIGNMENT


def _from_all_ranks(own: Any) -> list[Any]:
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def _map_files(size: int, peers: Sequence[int]) -> list[Tensor]:
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(size)
        paths = _from_all_ranks(file.name)
        memories = [torch.from_file(paths[peer], True, size, dtype=torch.uint8) for peer in peers]
        dist.barrier()  # A mapping outlives its file.
    return memories


def _open_handles(own: Tensor, peers: Sequence[int]) -> list[Tensor]:
    """PyTorch counts the users of shared GPU memory by its handles, so each user gets its own."""
    rank = dist.get_rank()
    users = [user for user, wanted in enumerate(_from_all_ranks(peers)) if rank in wanted]
    handles = _from_all_ranks({user: reduce_tensor(own) for user in users if user != rank})
    return [
        own if peer == rank else handles[peer][rank][0](*handles[peer][rank][1]) for peer in peers
    ]
