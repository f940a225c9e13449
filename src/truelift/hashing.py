"""Hashes that never change between releases or machines. Folds and tie-breaks depend on them."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]


def mix(keys: NDArray[Any], salt: int | NDArray[Any] = 0) -> Hashes:
    """SplitMix64's finaliser, of whole numbers under a salt."""
    salts = np.array([salt % 2**64], np.uint64) if isinstance(salt, int) else salt.astype(np.uint64)
    z = keys.astype(np.uint64) + (salts + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(keys: NDArray[Any], seed: int, purpose: str) -> NDArray[np.float64]:
    """A number in [0, 1) for each key, independent between seeds and between purposes."""
    salt = int.from_bytes(purpose.encode()[:8])
    return (mix(mix(mix(keys, salt), seed)) >> np.uint64(11)) * 2.0**-53


def hash_rows(matrix: NDArray[Any]) -> Hashes:
    """One hash for each row of a matrix of whole numbers."""
    raw = np.ascontiguousarray(matrix).view(np.uint8)
    padded = np.zeros((len(raw), -(-raw.shape[1] // 8) * 8), np.uint8)
    padded[:, : raw.shape[1]] = raw
    hashes = np.zeros(len(raw), np.uint64)
    for word in padded.view("<u8").T:
        hashes = mix(word, hashes)
    return hashes


def hash_word(text: str) -> int:
    """`hash_text` of one string, without the cost of a column."""
    raw, hashed = text.encode(), np.zeros(1, np.uint64)
    for word in np.frombuffer(raw + bytes(-len(raw) % 8), "<u8").reshape(-1, 1):
        hashed = mix(word, hashed)
    return int(hashed[0])


def hash_text(texts: pl.Series) -> Hashes:
    """One hash for each string, eight bytes at a time. A blank gives 0."""
    texts = texts.fill_null("")
    sizes = texts.str.len_bytes().to_numpy()
    hashes, left = np.zeros(len(texts), np.uint64), np.arange(len(texts))
    padded = (texts + "\0" * 7).cast(pl.Binary)
    for start in range(0, sizes.max(initial=0), 8):
        longer = sizes[left] > start
        if not longer.all():
            left, padded = left[longer], padded.filter(longer)
        word = padded.bin.slice(start, 8).bin.reinterpret(dtype=pl.UInt64)
        hashes[left] = mix(word.to_numpy(), hashes[left])
    return hashes
