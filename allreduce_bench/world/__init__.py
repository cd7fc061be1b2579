"""The ranks of a running job, and the launchers that start them."""

from allreduce_bench.rendezvous.launchers import NO_LAUNCHER, Launcher, detect_launcher
from allreduce_bench.world.base import SharedRefusal, World
from allreduce_bench.world.joining import join

__all__ = ["NO_LAUNCHER", "Launcher", "SharedRefusal", "World", "detect_launcher", "join"]
