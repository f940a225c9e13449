"""The array type, and the compiler for loops that NumPy cannot make fast."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
P = ParamSpec("P")
T = TypeVar("T")


def by_column(matrix: Array) -> Array:
    """Transposed, with each column contiguous: the one layout that loops are compiled for."""
    columns = matrix.T
    return columns if columns.flags.carray else columns.copy()


def compiled(loop: Callable[P, T]) -> Callable[P, T]:
    """A loop compiled by Numba on its first call, and cached on disk. Other threads run while it does.

    It may call NumPy and the functions defined inside it, but no other compiled loop.
    """

    @cache
    def machine_code() -> Callable[P, T]:
        import numba

        try:
            return numba.njit(nogil=True, cache=True, error_model="numpy")(loop)
        except RuntimeError:  # No folder can be written to, so each process compiles for itself.
            return numba.njit(nogil=True, error_model="numpy")(loop)

    @wraps(loop)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return machine_code()(*args, **kwargs)

    return call
