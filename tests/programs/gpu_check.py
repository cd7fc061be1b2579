"""`make gpu-check`: on two ranks, each way to NCCL is held to the contract, and a model trains.

It needs only numpy, and torch or CuPy. With one GPU the ranks share it, and NCCL is told that they
are on two hosts: that shows whether results are right, and nothing of the GPU's speed.
"""

import multiprocessing
import os
import subprocess
import sys
from importlib.util import find_spec

from allreduce_bench.backends.nccl.gpu import count_gpus
from allreduce_bench.backends.registry import backend_record, why_unavailable
from allreduce_bench.cases.case import Case
from allreduce_bench.cases.dtypes import DTYPES, FP8
from allreduce_bench.frameworks.loading import count_torch_gpus
from allreduce_bench.host import limits, network, own_facts
from allreduce_bench.measure.runner import Runner, started_backend
from allreduce_bench.world import Launcher, World, detect_launcher, join
from allreduce_bench.world.progress import Progress
from tests.programs.contract import outcomes_of

RANKS = 2
TIMEOUT_SECONDS = 540
TIMED = {
    "1 KiB": Case((1 << 8,)),
    "1 MiB": Case((1 << 18,)),
    "1 MiB pipelined": Case((1 << 18,), timing="pipelined"),
    "16 MiB rotating": Case((1 << 22,), rotates=True),
}
TRAINED = ("--strategy allreduce", "--fp16-allreduce", "--strategy fsdp --precision bf16")


class PipeWorld(World):
    """Two ranks, for a machine with no torch."""

    def __init__(self, rank, pipe):
        self._pipe = pipe
        super().__init__(rank, RANKS, Launcher("gpu-check"), own_facts(), Progress())

    def allgather(self, value):
        self._pipe.send(value)
        other = self._pipe.recv()
        return [other, value] if self.rank else [value, other]

    def barrier(self):
        self.allgather(None)

    def broadcast_array(self, values):
        values[:] = self.broadcast(values)

    def close(self):
        self.barrier()


def check(name, world, say):
    """Whether the backend is right; None if it is not installed."""
    if problem := why_unavailable(name, world):
        say(f"{name:12}not run: {problem}")
        return None if backend_record(name).why_not_installed() else False
    narrow = () if find_spec("ml_dtypes") else ("bfloat16", *FP8)
    with started_backend(name, world) as backend:
        found = outcomes_of(backend, world, [dtype for dtype in DTYPES if dtype not in narrow])
        runner = Runner(name, backend, world, "gpu-check")
        rows = {title: runner.measure(case).row for title, case in TIMED.items()}
    kinds = [outcome.partition(":")[0] for outcome in found.values()]
    counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in ("ok", "wrong", "unsupported"))
    say(f"{name:12}{', '.join(f'{key} {value}' for key, value in world.libraries[name].items())}")
    say(f"{'':12}{'contract':17}{counts}")
    for case in [case for case, outcome in found.items() if outcome == "wrong"][:10]:
        say(f"{'':12}WRONG: {case}")
    if narrow:
        say(f"{'':12}{'not run':17}{', '.join(narrow)}, which need ml_dtypes")
    for title, row in rows.items():
        say(
            f"{'':12}{title:17}{row.status}: {f'{row.time_us:.1f} us' if row.time_us else row.note}"
        )
    return "wrong" not in kinds and all(row.status == "ok" for row in rows.values())


def check_training(world, say):
    """Whether DDP and FSDP pass their own checks on the GPU; None if they cannot be tried."""
    if not count_torch_gpus():
        say(f"{'training':12}not run: it needs a torch that sees a GPU")
        return None
    try:
        from model_bench.command import Train
        from tests.support.threads import run_in

        ends = {
            flags: run_in(world, Train, f"--model TinyGPT --explain --num-iters 2 {flags}")
            for flags in TRAINED
        }
    except ModuleNotFoundError as error:
        say(f"{'training':12}not run: it needs {error.name}")
        return None
    is_right = True
    for flags, end in world.broadcast(ends).items():
        found = [(row["status"], row["device"], row["backend"]) for row in end.rows]
        is_right &= found == [("ok", "gpu", "torch-nccl")]
        say(f"{'training':12}{flags}: {', '.join(*found) if found else end.err.strip()}")
    return is_right


def be_a_rank(rank, make_world):
    if "ONE_GPU" in os.environ:
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    if not find_spec("psutil"):
        network.interfaces = dict
        limits.available_memory = lambda: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    world = make_world()
    say = (lambda line: None) if rank else (lambda line: print(line, flush=True))
    verdicts = [check(name, world, say) for name in ("nccl", "torch-nccl")]
    verdicts.append(check_training(world, say))
    passed = True in verdicts and False not in verdicts
    say("PASS" if passed else "FAIL")
    world.leave()
    sys.exit(not passed)


def over_a_pipe(rank, pipe):
    be_a_rank(rank, lambda: PipeWorld(rank, pipe))


def launch():
    gpus = count_gpus() or count_torch_gpus()
    if not gpus:
        sys.exit("FAIL: neither torch nor CuPy sees a GPU. Check nvidia-smi, or pass PYTHON=")
    if gpus == 1:
        os.environ["ONE_GPU"] = "1"
        print("Two ranks share one GPU, over sockets: the times say nothing of it", flush=True)
    if find_spec("torch"):
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        program = [f"--nproc-per-node={RANKS}", "-m", __spec__.name]
        command = ["timeout", str(TIMEOUT_SECONDS), sys.executable, "-m", *torchrun, *program]
        return subprocess.run(command, env={"OMP_NUM_THREADS": "1", **os.environ}).returncode
    spawn = multiprocessing.get_context("spawn")
    ranks = [
        spawn.Process(target=over_a_pipe, args=own, daemon=True) for own in enumerate(spawn.Pipe())
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(TIMEOUT_SECONDS / RANKS)
    return any(rank.exitcode != 0 for rank in ranks)


if __name__ == "__main__":
    if launcher := detect_launcher():
        be_a_rank(launcher.rank, lambda: join(launcher))
    sys.exit(launch())
