"""Hashes that never change between releases or machines. Folds and tie-breaks depend on them."""

from __future__ import annotations

import numpy as np
import polars as pl

from truelift.arrays import Array, compiled

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([256**count - 1 for count in range(9)], np.uint64)


@compiled
def _finalise(states: Array) -> None:
    for i, z in enumerate(states):
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        states[i] = z ^ (z >> np.uint64(31))


def mix(keys: Array, salt: int | Array = 0) -> Array:
    """SplitMix64: the output that comes `salt + 1` steps after each whole-number key."""
    salts = (
        np.array([salt % 2**64], np.uint64) if isinstance(salt, int) else salt.astype(np.uint64, copy=False)
    )
    states = np.add(keys, (salts + 1) * _GOLDEN_GAMMA, dtype=np.uint64, casting="unsafe", order="C")
    _finalise(states.ravel())
    return states


def uniform(keys: Array, seed: int, purpose: str) -> Array:
    """A number in [0, 1) for each key, independent between seeds and between purposes."""
    salt = int.from_bytes(purpose.encode()[:8])
    return (mix(mix(mix(keys, salt), seed)) >> 11).view(np.int64) * 2.0**-53


def hash_rows(matrix: Array) -> Array:
    """One hash for each row of a matrix of whole numbers, eight bytes at a time."""
    per_word, hashes = 8 // matrix.itemsize, np.zeros(len(matrix), np.uint64)
    for start in range(0, matrix.shape[1], per_word):
        word = np.zeros((len(matrix), per_word), matrix.dtype)
        for place, column in enumerate(matrix.T[start : start + per_word]):
            word[:, place] = column
        hashes = mix(word.view("<u8").ravel(), hashes)
    return hashes


def hash_text(texts: pl.Series | list[str] | str) -> Array:
    """One hash for each of some strings, or for a lone one, eight bytes at a time. A blank gives 0."""
    if not isinstance(texts, pl.Series):
        encoded = [text.encode() for text in ([texts] if isinstance(texts, str) else texts)]
        content, sizes = b"".join(encoded), np.array([*map(len, encoded)])
    else:
        content = texts.str.join("").item().encode()
        sizes = texts.str.len_bytes().fill_null(0).to_numpy().astype(np.intp)
    word_at = np.ndarray(len(content) + 1, "<u8", content + bytes(8), strides=1)
    starts, hashes, rows = sizes.cumsum() - sizes, np.zeros(len(sizes), np.uint64), np.arange(len(sizes))
    for done in range(0, sizes.max(initial=0), 8):
        rows = rows[sizes[rows] > done]
        word = word_at[starts[rows] + done] & _LOW_BYTES[np.minimum(sizes[rows] - done, 8)]
        hashes[rows] = mix(word, hashes[rows])
    return hashes
