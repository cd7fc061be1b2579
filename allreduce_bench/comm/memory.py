"""Allocating, addressing and splitting flat arrays."""

import mmap

import numpy as np

from allreduce_bench.cases.dtypes import Array


def allocate(size_bytes: int) -> Array:
    """Return a byte array without huge pages, as a C program would get."""
    # numpy would ask for huge pages, and freeing its arrays changes glibc's mmap and trim
    # thresholds. Either changes how fast MPI is.
    pages = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, np.uint8)[:size_bytes]


def address(array: Array) -> int:
    """Return where an array starts, in the host's memory or in a GPU's."""
    on_host = getattr(array, "__array_interface__", None)
    pointer: int = (on_host or array.__cuda_array_interface__)["data"][0]  # type: ignore[attr-defined]
    return pointer


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def split(array: Array, parts: int) -> list[Array]:
    """Return nearly equal views, some of them empty if there are fewer elements than parts."""
    return [array[array.size * i // parts : array.size * (i + 1) // parts] for i in range(parts)]
