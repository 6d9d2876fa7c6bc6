"""The search for a good order of one matrix's columns."""

from __future__ import annotations

from typing import Any, Mapping

import torch

from apex._sparsity import search


def accelerated_search_for_good_permutation(
    matrix_group: Any, options: Mapping[str, Any] | None = None, verbosity: int = 0
) -> list[int]:
    """An order, for `matrix_group[:, order]`, under which 2:4 pruning keeps no less than before.

    The search runs on the matrix's device. Of Apex's `options`, only "escape_attempts" matters.
    """
    matrix = torch.as_tensor(matrix_group).detach()
    order = search.best_order(matrix, 1, (options or {}).get("escape_attempts"))
    if verbosity:
        print(f"[ASP] Kept magnitude: {search.kept(matrix):g} -> {search.kept(matrix[:, order]):g}")
    return list(order.tolist())


def sum_after_2_to_4(matrix: Any) -> float:
    """The sum of the magnitudes that 2:4 pruning keeps of an array or a tensor."""
    return search.kept(torch.as_tensor(matrix).detach())
