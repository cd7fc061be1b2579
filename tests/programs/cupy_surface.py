"""Prints the parameter names and constants of whichever CuPy is on the path, as JSON."""

import inspect
import json
import re

import cupy

from allreduce_bench.backends.nccl.backend import DATATYPES, OPS
from allreduce_bench.backends.nccl.gpu import load_cupy
from allreduce_bench.cases.dtypes import FP8


def parameters(function):
    if inspect.isfunction(function):
        return [name for name in inspect.signature(function).parameters if name != "self"]
    # Cython puts the signature, with C types, on the first line of the docstring.
    listed = re.match(r"[\w.]+\((.*?)\)", function.__doc__ or "")
    names = (
        [part.split("=")[0].split()[-1] for part in listed[1].split(",") if part] if listed else []
    )
    return [name for name in names if name != "self"]


runtime, nccl = load_cupy()
surface = {"version": getattr(cupy, "__version__", None)}
for prefix, owner in (("runtime", runtime), ("nccl", nccl), ("comm", nccl.NcclCommunicator)):
    for name in dir(owner):
        found = getattr(owner, name)
        is_imported = not (getattr(found, "__module__", None) or "cupy").startswith("cupy")
        if isinstance(found, int) and not name.startswith("_"):
            surface[f"{prefix}.{name}"] = found
        elif inspect.isroutine(found) and not name.startswith("_") and not is_imported:
            surface[f"{prefix}.{name}"] = parameters(found)
communicator = nccl.NcclCommunicator
surface["comm"] = parameters(communicator if surface["version"] else communicator.__init__)
codes = {name: code for name, code in (DATATYPES | OPS).items() if name not in ("avg", *FP8)}
surface["codes.ours"] = codes
surface["codes.real"] = {name: getattr(nccl, f"NCCL_{name.upper()}", None) for name in codes}
print(json.dumps(surface))
