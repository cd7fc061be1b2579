"""Under torchrun, the last rank fails once all have met. After the restart the ranks meet again,
and write what they saw as JSON to FOLDER/RANK."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from allreduce_bench.comm import Communicator
from allreduce_bench.rendezvous.launchers import detect_launcher
from allreduce_bench.world.joining import join

folder = Path(sys.argv[1])
failed = folder.with_name(f"{folder.name}-failed")
is_restarted = failed.exists()
with Communicator(timeout=60) as comm:
    world = join(detect_launcher())
    seen = {
        "restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
        "communicator": comm.allgather(np.array([comm.rank])).tolist(),
        "world": world.allgather(world.rank),
    }
    world.close()
if is_restarted:
    (folder / str(comm.rank)).write_text(json.dumps(seen))
elif comm.rank == comm.size - 1:
    failed.touch()
    sys.exit(1)
else:
    time.sleep(300)  # this rank's agent restarts it without counting, as it has not failed
