"""Apex's halo exchange for a tensor that already has room for the halos."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from apex._vision.halos import edges, split_dimension
from apex.contrib.bottleneck.halo_exchangers import HaloExchangerSendRecv

__all__ = ["PeerHaloExchanger1d"]


class PeerHaloExchanger1d:
    """Its call overwrites the outer `half_halo` rows, or columns, of y at both ends.

    They get the neighbours' nearest inner ones, or zeros at the ends of the group. The halos travel
    as messages, so it takes nothing from `peer_pool`. `numSM` and `diagnostics` have no effect.
    """

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: Any, half_halo: int
    ) -> None:
        self._exchanger = HaloExchangerSendRecv(ranks, rank_in_group)
        self.peer_pool, self.half_halo = peer_pool, half_halo

    def __call__(
        self,
        y: Tensor,
        H_split: bool = True,
        explicit_nhwc: bool = False,
        numSM: int = 0,
        diagnostics: bool = False,
    ) -> None:
        dim, width = split_dimension(explicit_nhwc, H_split), self.half_halo
        inner, outer = edges(y.detach(), dim, width, width), edges(y.detach(), dim, width)
        self._exchanger.left_right_halo_exchange(*inner, *outer)
