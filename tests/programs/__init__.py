"""Programs that the tests start under a launcher."""

from contextlib import contextmanager

from allreduce_bench.world import detect_launcher, join


@contextmanager
def joined():
    world = join(detect_launcher(), thread_level="multiple")
    yield world
    world.leave()
