"""Plain C programs on each real MPI, across namespace hosts."""

import platform
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from allreduce_bench.tune import libraries
from allreduce_bench.tune.libraries import intel_mpi, open_mpi
from allreduce_bench.tune.libraries.base import Site
from tests.support.cluster import write_script
from tests.support.running import PROGRAMS, ROOT, finish, started

SLOTS = (3, 2, 1)


@dataclass
class RealMpi:
    version: str  # as much of it as tune goes by
    kind: type
    programs: Path
    env: dict = field(default_factory=dict)  # above all, ranks must yield their cores

    def library(self, monkeypatch, slots=SLOTS):
        for module in (open_mpi, intel_mpi):
            monkeypatch.setattr(module, "find_program", lambda name: str(self.programs / name))
        return self.kind(Site(self.version, sum(slots), len(slots)))

    def compile(self, name, folder, *flags):
        compiler, binary = [self.programs / "mpicc"], folder / name
        linking = []
        if self.kind is libraries.IntelMpi:  # its wheel has no header, but its ABI is MPICH's
            own = self.programs.parent / "lib"
            compiler = ["cc", f"-I{MPICH.programs.parent}/include"]
            linking = [own / "libmpi.so.12", f"-Wl,-rpath,{own}"]
        source = Path(__file__).with_name(f"{name}.c")
        subprocess.run([*compiler, "-O2", *flags, source, "-o", binary, *linking], check=True)
        return binary

    def mpirun(self, cluster, slots=SLOTS):
        """Like ssh, its agent passes no variables on to the other hosts."""
        agent = cluster.folder / "plain-agent"
        write_script(
            agent,
            'while [ "${1#-}" != "$1" ]; do shift; done\n'
            f'exec env -i PATH=/usr/sbin:/usr/bin HOME="$HOME" {cluster.folder}/agent "$@"',
        )
        start = f"{cluster.on()} {self.programs}/mpirun -np {sum(slots)}"
        if self.kind is libraries.OpenMpi:
            flags = cluster.mpi_args.replace(f"{cluster.folder}/agent", str(agent))
            return f"{start} --hostfile {cluster.hostfile(*slots)} {flags}"
        hosts = cluster.folder / f"machines-{'-'.join(map(str, slots))}"
        hosts.write_text("".join(f"node{n}:{count}\n" for n, count in enumerate(slots, 1)))
        flag = "-bootstrap-exec" if self.kind is libraries.IntelMpi else "-launcher-exec"
        return f"{start} -machinefile {hosts} {flag} {agent}"

    def run(self, command, settings=(), seconds=300):
        path = {"PATH": f"{self.programs}:/usr/sbin:/usr/bin:/sbin:/bin"}
        no_wait = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}  # before it kills an aborted job
        with started(command, self.env | path | no_wait | dict(settings)) as process:
            return finish(process, seconds)


OPEN_MPI = RealMpi("Open MPI 4.1", libraries.OpenMpi, PROGRAMS)
OPEN_MPI_5 = RealMpi(
    "Open MPI 5.0", libraries.OpenMpi, ROOT / ".venv-openmpi5/bin", {"OMPI_MCA_btl": "self,sm,tcp"}
)
MPICH = RealMpi(
    "MPICH",
    libraries.Mpich,
    ROOT / ".venv-peers/bin",
    {
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT": "8",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "UCX_TLS": "self,tcp",
    },
)
INTEL_MPI = RealMpi(
    "Intel MPI",
    libraries.IntelMpi,
    ROOT / ".venv-intel/bin",
    {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1", "I_MPI_PIN": "0", "FI_PROVIDER": "tcp"},
)
only_on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel MPI is for x86-64")
each_mpi = pytest.mark.parametrize(
    "mpi",
    [OPEN_MPI, OPEN_MPI_5, MPICH, pytest.param(INTEL_MPI, marks=only_on_x86)],
    ids=["open-mpi-4", "open-mpi-5", "mpich", "intel-mpi"],
)
