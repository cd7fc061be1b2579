"""Programs that the tests start under a launcher."""

from contextlib import contextmanager

from allreduce_bench.world import joining
from allreduce_bench.world.launchers import detect_launcher
from allreduce_bench.world.progress import Progress


@contextmanager
def joined():
    world = joining.join_mpi(detect_launcher(), "multiple", Progress())
    yield world
    joining.leave(world)
