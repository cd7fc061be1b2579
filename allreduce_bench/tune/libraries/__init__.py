"""What each library can be told, and how."""

from allreduce_bench.errors import BadInput
from allreduce_bench.results.parameters import parse_parameters
from allreduce_bench.results.rows import BenchmarkRow
from allreduce_bench.tune.libraries.base import Library, Mpi, Site
from allreduce_bench.tune.libraries.horovod import Horovod
from allreduce_bench.tune.libraries.intel_mpi import IntelMpi
from allreduce_bench.tune.libraries.mpich import Mpich
from allreduce_bench.tune.libraries.nccl import Nccl
from allreduce_bench.tune.libraries.open_mpi import OpenMpi

__all__ = ["BACKENDS", "LIBRARIES", "Library", "Mpi", "library_of"]

BACKENDS = ("mpi", "nccl", "torch-nccl", "horovod")
LIBRARIES = (OpenMpi, IntelMpi, Mpich, Nccl, Horovod)


def library_of(row: BenchmarkRow, parameters: str | None) -> Library:
    """Return the library that a row was measured on."""
    versions = parse_parameters(parameters)
    kind: type[Library] | None
    if row.backend == "mpi":
        version = versions.get("mpi", "this MPI")
        kinds = (OpenMpi, IntelMpi, Mpich)
        kind = next((kind for kind in kinds if version.startswith(kind.name)), None)
        if not kind:
            raise BadInput(
                f"we do not know the settings of {version}. Try those in its manual with --vary"
            )
    else:
        kind = Horovod if row.backend == "horovod" else Nccl
        version = f"{kind.name} {versions.get(kind.name.lower(), '')}".strip()
    return kind(Site(version, row.np, row.hosts or 1))
