"""Checked benchmarks of all-reduce and the other collectives.

The names in `__all__` are the whole public interface. They load on first use, so that commands
which do not need them start quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from allreduce_bench.version import VERSION as __version__

if TYPE_CHECKING:
    from allreduce_bench.api import all_reduce_benchmark
    from allreduce_bench.backends.base import Backend, Operation

__all__ = ["Backend", "Operation", "__version__", "all_reduce_benchmark"]

_MODULES = {"all_reduce_benchmark": "api", "Backend": "backends.base", "Operation": "backends.base"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
