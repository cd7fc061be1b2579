"""Whether the workers' weights are equal, and if not how far apart."""

import math
from hashlib import sha256

import numpy as np

from model_bench.trainer import Trainer


def disagreement(trainer: Trainer) -> str | None:
    """Which worker's trainable weights differ from the first's, in any bit."""
    own = []
    for copy in trainer.weights():
        digest = sha256()
        for values in copy:
            digest.update(values.tobytes())
        own.append(digest.digest())
    world = trainer.world
    digests = world.allgather(own)
    for rank, copies in enumerate(digests):
        if any(digest != digests[0][0] for digest in copies):
            host = world.hosts[rank]
            return f"the weights of rank {rank} on {host} differ from the first worker's"
    return None


def replica_distance(trainer: Trainer) -> float | None:
    """The farthest worker's distance from the mean model, as a fraction of that model's length."""
    copies, world = trainer.weights(), trainer.world
    apart = length = 0.0
    for index, count in enumerate(trainer.configuration.parameter_counts):
        own = copies[0][index].astype(np.float64).reshape(-1) if copies else np.zeros(count)
        mean = world.reduce(own, "sum") / trainer.assignment.workers
        apart += float(np.square(own - mean).sum()) if copies else 0
        length += float(np.square(mean).sum())
    distance = math.sqrt(max(world.allgather(apart)) / (length or 1))
    return distance if math.isfinite(distance) else None
