"""Reorders a model's channels so that pruning keeps more, without changing what it computes."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from torch import Tensor, nn

from apex._sparsity import permuting


class Permutation:
    """Has only class methods, and one state for the process."""

    _seed = 1
    _verbosity = 0
    _pruned: Sequence[Sequence[Any]] = ()
    _named: Sequence[Sequence[Any]] = ()
    _stats: tuple[list[str], list[str], list[str]] = ([], [], [])

    @classmethod
    def set_identical_seed(cls, identical_seed: int = 1) -> None:
        """Seed the search's own generator."""
        cls._seed = identical_seed

    @classmethod
    def set_tcpstore_port(cls, tcpstore_port: int) -> None:
        """Has no effect, since ranks agree through the default process group."""

    @classmethod
    def set_permutation_params_from_asp(
        cls,
        model: nn.Module | None,
        sparse_parameters: Sequence[Sequence[Any]],
        all_parameters: Sequence[Sequence[Any]],
        verbosity: int,
    ) -> None:
        """Rows are (module name, module, name, tensor). Sparse ones add the mask and the store."""
        cls._pruned, cls._named, cls._verbosity = sparse_parameters, all_parameters, verbosity

    @classmethod
    def permute_model(
        cls,
        model: nn.Module,
        dump_fx_graph: bool = False,
        save_dumped_fx_graph: str = "./model_permutation_graph.json",
        optimizer: Any = None,
    ) -> bool:
        """Permute in place, the state of `optimizer` included. Returns whether tracing worked."""
        pruned: dict[Tensor, list[Tensor]] = {}
        for row in cls._pruned:
            pruned.setdefault(row[3], []).extend(row[4:])
        graph_file = save_dumped_fx_graph if dump_fx_graph else None
        moved = permuting.permute(model, pruned, optimizer, cls._seed, graph_file)
        slots = {(id(tensor), dim) for tensor, dim in moved or ()}
        cls._stats = (
            _names(row for row in cls._named if (id(row[3]), 1) in slots),
            _names(row for row in cls._named if (id(row[3]), 0) in slots),
            _names(row for row in cls._pruned if (id(row[3]), 1) not in slots),
        )
        if cls._verbosity >= 2:
            count = len(_names(cls._pruned))
            print(f"[ASP] Permuted {count - len(cls._stats[2])} of {count} weights before pruning.")
        return moved is not None

    @classmethod
    def get_permutation_stats(cls) -> tuple[list[str], list[str], list[str]]:
        """The tensors permuted by column, those permuted by row, and the sparse ones left alone."""
        return cls._stats


def _names(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Each once, though a caller may list a tensor under every module that contains it."""
    return list(dict.fromkeys(f"{row[0]}.{row[2]}".lstrip(".") for row in rows))
