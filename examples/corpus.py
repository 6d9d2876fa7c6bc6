"""Text for the examples: reading it, turning it into tokens, and drawing batches."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Iterator

import torch
from torch import Tensor

BYTE_TOKENS = 256


class CorpusError(Exception):
    """The text cannot be trained on. The message is for the user."""


def read_text(path: Path | None, encoding: str = "utf-8-sig") -> str:
    """The text of a file, or else Python's own language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise CorpusError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, LookupError) as error:
        raise CorpusError(
            f"cannot read {path} as text ({error}); if it is whole, name its encoding in --encoding"
        ) from None
    if "\0" in text:  # UTF-16 and UTF-32 without a byte order mark can pass for UTF-8.
        raise CorpusError(
            f"{path} has NUL characters when read as {encoding}; if it is text, name its encoding "
            "in --encoding, such as utf-16-le"
        )
    if not text.strip():
        raise CorpusError(f"{path} is empty; name a file that holds text")
    return text


def tokenize(text: str, vocabulary: int) -> Tensor:
    """Give the commonest words a token each, and spell the others in UTF-8 bytes."""
    words = re.findall(r" ?\w+|\s+|.", text)
    common = Counter(words).most_common(vocabulary - BYTE_TOKENS)
    known = {word: [BYTE_TOKENS + i] for i, (word, count) in enumerate(common) if count > 1}
    return torch.tensor(
        [token for word in words for token in known.get(word) or word.encode(errors="replace")]
    )


def batches(tokens: Tensor, size: int, context: int, seed: int = 0) -> Iterator[Tensor]:
    """Random windows of `context + 1` tokens: the inputs, and one step later the targets."""
    windows = tokens.unfold(0, context + 1, 1)
    generator = torch.Generator(tokens.device).manual_seed(seed)
    while True:
        yield windows[
            torch.randint(len(windows), (size,), generator=generator, device=tokens.device)
        ]
