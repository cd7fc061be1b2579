"""A World whose ranks talk through the process that started them."""

from allreduce_bench.host import own_facts
from allreduce_bench.world import Launcher, World
from allreduce_bench.world.progress import Progress

_LAUNCHER = Launcher("gpu-check", transport="torch", own_backend="torch")


class PipeWorld(World):
    def __init__(self, pipe, own, members, parent=None):
        """`own` and `members` are ranks of the whole launch."""
        self._pipe, self._own, self._members = pipe, own, members
        facts = parent.facts[parent.rank] if parent else own_facts("pipes")
        progress = parent.progress if parent else Progress()
        super().__init__(members.index(own), len(members), _LAUNCHER, facts, progress, parent)

    def allgather(self, value):
        self._pipe.send(("allgather", self._members, value))
        return self._pipe.recv()

    def barrier(self):
        self.allgather(None)

    def broadcast_array(self, values):
        values[:] = self.broadcast(values)

    def split(self, color):
        colors = zip(self._members, self.allgather(color), strict=True)
        members = tuple(member for member, other in colors if other == color)
        return None if color is None else PipeWorld(self._pipe, self._own, members, self)

    def close(self):
        pass
