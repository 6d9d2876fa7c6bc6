"""The few sizes at which packed passes are recorded. A batch takes the next one above its own."""

from __future__ import annotations

import math

from apex._models.tower.packing.batch import Size

_MOST_RUNGS = 28
_MISSES = 3  # So many batches must have missed the ladder before it is made anew.


def bucket(tokens: int) -> int:
    """`tokens`, rounded up by at most 63 or a sixteenth."""
    step = max(64, 2 ** (tokens.bit_length() - 1) // 16)
    return -(-tokens // step) * step


class Ladder:
    """All rungs are recorded at once, the largest first, so that the others fit into its memory."""

    def __init__(self) -> None:
        self.rungs: list[Size] = []  # In ascending order.
        self.ceiling = 2**62  # A count of tokens that has kept the GPU busy.
        self.usual = 0  # The rungs beyond this count of tokens are for batches yet to be seen.
        self._seen: list[Size] = []
        self._misses, self._patience = 0, _MISSES

    def note(self, size: Size) -> None:
        self._seen = [*self._seen[-63:], size]

    def fit(self, size: Size) -> Size | None:
        self.note(size)
        if size.tokens > self.ceiling:
            return None
        rung = next((rung for rung in self.rungs if rung.holds(size)), None)
        if rung is None or rung.tokens > 1.25 * bucket(size.tokens):
            self._misses += 1
            if not self.rungs or self._misses >= self._patience:
                self._misses, self._patience = 0, self._patience * (2 if self.rungs else 1)
                self._build()
                return next((rung for rung in self.rungs if rung.holds(size)), None)
        return rung

    def _build(self) -> None:
        seen = [size for size in self._seen if size.tokens <= self.ceiling]
        counts = [size.tokens for size in seen]
        least, most = min(counts), max(counts)
        self.usual = bucket(most)
        sequences, longest = (
            max(size.sequences for size in seen),
            max(size.longest for size in seen),
        )
        if least < most:  # Later batches will differ by more than these few do.
            least, most = least * 3 // 4, min(most * 5 // 4, self.ceiling)
            longest = 2 ** (longest * 5 // 4).bit_length()
            sequences += sequences // 4 * (len({size.sequences for size in seen}) > 1)
        tokens = [bucket(max(least, 1))]
        while tokens[-1] < most:
            tokens.append(bucket(tokens[-1] + 1))
        while len(tokens) > _MOST_RUNGS:  # The small ones waste the least time.
            del tokens[: _MOST_RUNGS // 2 : 2]
        longest, self.rungs = max(longest, 64), []
        ratios = [size.keys / size.tokens for size in seen]
        low, high = min(ratios), max(ratios) * (1.1 if min(ratios) < max(ratios) else 1)
        for below, count in zip([min(least, tokens[0]) * 3 // 4, *tokens], tokens):
            keys = math.ceil(count * high)
            spare = math.ceil(max(count - below, keys - below * low * 0.9) / longest)
            self.rungs.append(Size(count, sequences + spare, min(longest, max(count, keys)), keys))
