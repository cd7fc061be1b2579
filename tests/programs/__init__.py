"""Programs that the tests start under a launcher."""

from contextlib import contextmanager


@contextmanager
def joined():
    from allreduce_bench.world import detect_launcher, join  # gpu_check starts without psutil

    world = join(detect_launcher(), thread_level="multiple")
    yield world
    world.leave()
