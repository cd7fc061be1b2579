"""Lets the product be imported without the packages that it needs only for other work."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

# These are imported along with the code that runs here, which needs next to nothing of them.
_UNUSED = ("psutil", "ClusterShell", "ClusterShell.NodeSet", "ClusterShell.RangeSet")


class _Absent(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*arguments, **options):
            raise ModuleNotFoundError(f"{self.__name__} is not installed", name=self.__name__)

        return type(name, (Exception,), {"__init__": refuse})


def tolerate_absent_packages():
    """Import the product's launching code with a placeholder for each absent package."""
    absent = [name for name in _UNUSED if not find_spec(name.partition(".")[0])]
    sys.modules.update({name: _Absent(name) for name in absent})
    for module in (
        "allreduce_bench.accept.command",
        "model_bench.resources",
        "tests.support.threads",
    ):
        import_module(module)
    from allreduce_bench.host import limits

    for name in absent:  # PyTorch would take a placeholder for the real package.
        del sys.modules[name]
    if "psutil" in absent:
        for name in ("net_if_addrs", "net_if_stats", "net_io_counters", "cpu_times"):
            setattr(limits.psutil, name, lambda **options: {})
        limits.available_memory = lambda: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not find_spec("scipy"):  # Training then gives no confidence intervals.
        for module in ("model_bench.explain", "model_bench.metrics"):
            import_module(module).mean_interval = lambda rates: None
