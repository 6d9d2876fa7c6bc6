"""Apex's ways to swap halos with the previous (left) and the next (right) rank of a group."""

from __future__ import annotations

from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex._vision.halos import attach_halos, split_dimension

__all__ = [
    "HaloExchanger",
    "HaloExchangerAllGather",
    "HaloExchangerNoComm",
    "HaloExchangerPeer",
    "HaloExchangerSendRecv",
    "HaloPadder",
]


class HaloExchanger:
    """The base class. `ranks` lists the group's global ranks, in the order of their bands."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        if not 0 <= rank_in_group < len(ranks):
            raise ValueError(f"rank_in_group must index ranks {list(ranks)}, got {rank_in_group}")
        self.ranks, self.rank_in_group, self.group_size = ranks, rank_in_group, len(ranks)
        self.left_zero, self.right_zero = rank_in_group == 0, rank_in_group == len(ranks) - 1
        self.left_rank = -1 if self.left_zero else ranks[rank_in_group - 1]
        self.right_rank = -1 if self.right_zero else ranks[rank_in_group + 1]

    @torch.no_grad()
    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> tuple[Tensor, Tensor] | None:
        """The previous rank's right halo and the next one's left halo, or zeros at an end.

        Given the last two arguments, it fills them and returns None.
        """
        halos = (left_output_halo, right_output_halo, left_input_halo, right_input_halo)
        shapes = [tuple(halo.shape) for halo in halos if halo is not None]
        if len(shapes) == 3 or len(set(shapes)) > 1:
            raise ValueError(f"pass two or four halos of one shape, got the shapes {shapes}")
        left, right = self._exchange(left_output_halo, right_output_halo)
        if left_input_halo is None or right_input_halo is None:
            return left, right
        left_input_halo.copy_(left)
        right_input_halo.copy_(right)
        return None

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("use a subclass, such as HaloExchangerSendRecv")


class HaloExchangerNoComm(HaloExchanger):
    """Hands back the rank's own halos, swapped. The result is wrong, and serves only for timing."""

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return right, left


class HaloExchangerAllGather(HaloExchanger):
    """Gathers all halos of the process group `comm`, which has the ranks in their order."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: Any) -> None:
        super().__init__(ranks, rank_in_group)
        self.comm = comm

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        own = torch.stack((left, right)).contiguous()
        # The pairs at both ends stay zero.
        pairs = own.new_zeros(self.group_size + 2, *own.shape)
        dist.all_gather(list(pairs[1:-1]), own, group=self.comm)
        return pairs[self.rank_in_group, 1], pairs[self.rank_in_group + 2, 0]


class HaloExchangerSendRecv(HaloExchanger):
    """Sends each halo to its neighbour, as a message in the default process group."""

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        # Gloo sends only from host memory.
        staged = self.group_size > 1 and dist.get_backend() == "gloo"
        device = torch.device("cpu") if staged else left.device
        received, messages = left.new_zeros(2, *left.shape, device=device), []
        for peer, halo, room in zip((self.left_rank, self.right_rank), (left, right), received):
            if peer >= 0:
                messages.append(dist.P2POp(dist.isend, halo.to(device).contiguous(), peer))
                messages.append(dist.P2POp(dist.irecv, room, peer))
        for request in dist.batch_isend_irecv(messages) if messages else ():
            request.wait()
        received = received.to(left.device)
        return received[0], received[1]


class HaloExchangerPeer(HaloExchangerSendRecv):
    """Sends messages too, so it takes nothing from `peer_pool`."""

    def __init__(
        self,
        ranks: Sequence[int],
        rank_in_group: int,
        peer_pool: Any,
        explicit_nhwc: bool,
        numSM: int = 0,
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool, self.explicit_nhwc, self.numSM = peer_pool, explicit_nhwc, numSM


class HaloPadder:
    """Its call returns y with `half_halo` rows, or columns, of each neighbour attached."""

    def __init__(self, halo_ex: HaloExchanger) -> None:
        self.halo_ex = halo_ex

    def __call__(self, y: Tensor, half_halo: int, explicit_nhwc: bool, H_split: bool) -> Tensor:
        dim = split_dimension(explicit_nhwc, H_split)
        return attach_halos(y, self.halo_ex, dim, half_halo)

    def wait(self) -> None:
        """There is nothing to wait for, since the call has queued all on the current stream."""
