"""The points in `model.fit` at which the ranks check that they are in step."""

from enum import Enum
from hashlib import blake2b

import numpy as np

from allreduce_bench.comm.communicator import Communicator
from allreduce_bench.comm.errors import format_ranks
from allreduce_bench.errors import BadInput


class Stage(Enum):
    STEP = "began another step"
    BATCH_END = "ended a batch"
    LAST_BATCH_END = "ran out of batches for the epoch"
    VALIDATION_END = "ended validation"
    EPOCH_END = "ended the epoch"
    TRAINING_END = "stopped training"


def all_at_stage(comm: Communicator, stage: Stage, subject: object = None) -> bool:
    """Return whether all ranks are at this stage with an equal subject.

    Every check is the same collective, so ranks at different stages still complete it, and then all
    raise. The exception is that some ranks may validate while others do not.
    """
    number = [*Stage].index(stage)
    digest = int.from_bytes(blake2b(repr(subject).encode(), digest_size=7).digest(), "little")
    # The largest of each over all ranks is this rank's own only if no rank differs.
    own = np.array([number, -number, digest, -digest], np.int64)
    agrees = comm.allreduce(own.copy(), "max") == own
    if not agrees[:2].all():
        stages = [[*Stage][number] for number in comm.allgather(own[:1])]
        if set(stages) != {Stage.VALIDATION_END, Stage.EPOCH_END}:
            raise BadInput(_describe_unequal_stages(stages))
    return bool(agrees.all())


def _describe_unequal_stages(stages: list[Stage]) -> str:
    states = ", while ".join(
        f"{format_ranks([rank for rank, at in enumerate(stages) if at is stage])} {stage.value}"
        for stage in dict.fromkeys(stages)
    )
    if Stage.TRAINING_END in stages:
        remedy = "Give every rank the same epochs, and the same callbacks that can stop training"
    else:
        remedy = (
            "Give every rank the same number of batches or the same steps_per_epoch, and let no "
            "callback stop only some ranks"
        )
    return f"the ranks take unequal numbers of steps: {states}. {remedy}"
