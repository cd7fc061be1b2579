"""The libraries that `tune` knows: their candidate settings, and the variables that set them."""

from allreduce_bench.errors import BadInput
from allreduce_bench.results.rows import CollectiveRow, parse_parameters
from allreduce_bench.tune.libraries.base import Library, Site
from allreduce_bench.tune.libraries.horovod import Horovod
from allreduce_bench.tune.libraries.intel_mpi import IntelMpi
from allreduce_bench.tune.libraries.mpich import Mpich
from allreduce_bench.tune.libraries.nccl import Nccl
from allreduce_bench.tune.libraries.open_mpi import OpenMpi

BACKENDS = ("mpi", "nccl", "torch-nccl", "horovod")
LIBRARIES = (OpenMpi, IntelMpi, Mpich, Nccl, Horovod)


def library_of(row: CollectiveRow) -> Library:
    """Return the library that a row was measured on."""
    versions = parse_parameters(row.parameters)
    version = versions.get("mpi", "this MPI")
    if row.backend != "mpi":
        name = "Horovod" if row.backend == "horovod" else "NCCL"
        version = f"{name} {versions.get(name.lower(), '')}".strip()
    for library in LIBRARIES:
        if version.startswith(library.name):
            return library(Site(version, row.np, row.hosts or 1))
    raise BadInput(f"tune does not know the settings of {version}. Try them yourself with --vary")
