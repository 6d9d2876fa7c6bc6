"""Text for the examples: reading it, turning it into tokens, and drawing batches."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from pathlib import Path
from typing import Iterator

import torch
from charset_normalizer import from_bytes
from torch import Tensor

BYTE_TOKENS = 256


class CorpusError(Exception):
    """The text cannot be trained on. The message is for the user."""


def read_text(path: Path | None) -> str:
    """The text of a file in any encoding, or else Python's own language reference."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CorpusError(f"cannot read {path}: {error.strerror}") from None
    text = decode(data)
    if text is None:
        raise CorpusError(f"{path} is not text in any known encoding")
    if not text.strip():
        raise CorpusError(f"{path} is empty; name a file that holds text")
    return text


def decode(data: bytes) -> str | None:
    """Valid UTF-8 needs no guess, unless it could be UTF-16 or a 7-bit encoding."""
    if not data.isascii() and b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    match = from_bytes(data).best()
    return None if match is None else str(match)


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
