import pytest
from hypothesis import settings

from tests.support import running
from tests.support.cluster import Cluster, why_no_namespaces
from tests.support.running import ROOT, mpirun, run
from tests.support.slurm import UNPACKED, Slurm

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("model_bench", "tune"))


def pytest_runtest_setup(item):
    """Keeps `make quick` quick: a test that starts a command must say so."""
    running.may_start = any(map(item.get_closest_marker, ("slow", "quick_launch")))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Six hosts joined at 1 Gbit/s."""
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with Cluster(tmp_path_factory.mktemp("cluster"), 6) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def slurm(tmp_path_factory):
    """A real Slurm of four nodes, joined at 1 Gbit/s."""
    if reason := why_no_namespaces():
        pytest.skip(reason)
    if not UNPACKED.exists():
        pytest.skip("Slurm is not unpacked. `make test` does that on Debian and Ubuntu")
    with Slurm(tmp_path_factory.mktemp("slurm"), 4) as nodes:
        yield nodes


@pytest.fixture(scope="session")
def real_logs():
    """Other tools' real output, which is not ours to keep in the repository."""
    folder = ROOT.parent / "shared" / "logs"
    if not folder.is_dir():
        pytest.skip("there is no folder of real logs beside the checkout")
    return folder


@pytest.fixture(scope="session")
def two_gpu_ranks():
    """A launcher for two ranks on real GPUs. If there is only one, NCCL is told they are apart."""
    probe = run('python -c "import cupy; print(cupy.cuda.runtime.getDeviceCount())"')
    if probe.code:
        pytest.skip("there is no GPU, or no CuPy")
    if int(probe.out) > 1:
        return mpirun(2)
    apart = "NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo"
    return f"""{mpirun(2)} sh -c '{apart} exec "$@"' rank"""
