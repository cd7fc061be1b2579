"""The library under real launchers, on one host and on several."""

import os
import re
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.programs.torch_forked import forked_ranks
from tests.support.running import (
    NO_EXTENSION,
    ON_MPICH,
    WITHOUT_MPI,
    finish,
    mpirun,
    run,
    seen_by_each,
    started,
    torchrun,
)

pytestmark = pytest.mark.slow

PROGRAM = "tests.programs.library"
# Each collective, in place and not, at a large size and a random one. Ranks as threads make more.
CALLS = 24


def hold_to_promises(seen, slots, over_gloo=False):
    ranks = sum(slots)
    places = [(local, count) for count in slots for local in range(count)]
    assert [own["place"] for own in seen] == [[r, ranks, *place] for r, place in enumerate(places)]
    # Gloo can only hang up, so a rank on another host is not told why.
    lost = "|lost its connection to rank" if over_gloo else ""
    for rank, own in enumerate(seen):
        assert own["wrong"] == own["half errors"] == own["unnoticed"] == []
        assert own["wrong means"] == own["long means"] == []
        assert (own["child"], own["unclosed"]) == (7, 0)
        assert own["two threads"] and own["busy"] < 0.15
        assert re.match(f"CommunicatorError: .*(timed out after 0.5 s{lost})", own["timeout"])
        interrupted = f"CommunicatorError: .*(rank 0 gave up its allreduce on Keyb{lost})"
        assert re.match(interrupted if rank else "KeyboardInterrupt", own["interrupted"])
        assert re.search(f"the disk is full{lost}", own["left"])
        assert "is closed" in own["closed"] and own["last call"] == 1


@pytest.mark.parametrize(
    ("launcher", "ranks", "env", "modules"),
    [
        (mpirun(3), 3, None, ["mpi4py.MPI"]),
        (mpirun(5), 5, NO_EXTENSION, ["mpi4py.MPI"]),
        ("mpiexec -n 2", 2, ON_MPICH, ["mpi4py.MPI"]),
        ("horovodrun --gloo -np 2", 2, None, []),
        (torchrun(2), 2, WITHOUT_MPI, ["torch"]),
    ],
    ids=["mpirun", "no extension", "MPICH", "horovodrun --gloo", "torchrun"],
)
def test_on_one_host(tmp_path, launcher, ranks, env, modules):
    seen = seen_by_each(tmp_path, [f"{launcher} python -m {PROGRAM} {tmp_path} {CALLS}"], env)
    hold_to_promises(seen, [ranks])
    assert seen[0]["modules"] == modules


@pytest.mark.parametrize("slots", [(1, 1, 1), (2, 1, 2), (2, 2, 2)])
def test_between_hosts_over_mpi(cluster, tmp_path, slots):
    command = f"{cluster.mpirun(*slots)} python -m {PROGRAM} {tmp_path} {CALLS}"
    hold_to_promises(seen_by_each(tmp_path, [command]), slots)


@pytest.mark.parametrize("slots", [(1,) * 6, (2, 1, 1, 1, 1, 1), (2,) * 5])
def test_over_many_hosts_small_half_terms_are_not_rounded_away(cluster, slots):
    out = run(f"{cluster.mpirun(*slots)} python -m tests.programs.many_hosts").ok().out
    assert out.split() == ["right"] * sum(slots)


def test_between_hosts_over_gloo(cluster, tmp_path):
    commands = forked_ranks(cluster, (2, 1), f"{PROGRAM} {tmp_path} {CALLS}")
    hold_to_promises(seen_by_each(tmp_path, commands, WITHOUT_MPI), (2, 1), over_gloo=True)


@pytest.mark.parametrize(("transport", "slots"), [("mpi", (3, 2)), ("gloo", (2, 2))])
def test_the_ranks_slices_use_both_rails(cluster, tmp_path, transport, slots):
    program = f"tests.programs.slices {tmp_path}"
    with cluster.second_rail():
        if transport == "mpi":
            seen = seen_by_each(tmp_path, [f"{cluster.mpirun(*slots)} python -m {program}"])
        else:
            both = WITHOUT_MPI | {"GLOO_SOCKET_IFNAME": "eth0,eth1"}
            seen = seen_by_each(tmp_path, forked_ranks(cluster, slots, program), both)
    assert [own["wrong"] for own in seen] == [[]] * sum(slots)
    # Between two hosts, an all-reduce sends the array once each way.
    assert all(0.45 < share < 0.55 for share in seen[0]["shares"]), seen[0]
    assert all("CommunicatorError" in own["left"] for own in seen[:-1])


def test_after_a_restart_that_only_one_agent_counts(cluster, tmp_path):
    meeting = "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:29400 --max-restarts 1"
    program = f"-m tests.programs.restarted {tmp_path}"
    commands = [f"{cluster.on(host)} torchrun {meeting} {program}" for host in cluster.hosts[:2]]
    seen = seen_by_each(tmp_path, commands, WITHOUT_MPI)
    assert sorted(own["restarts"] for own in seen) == [0, 1]
    assert [(own["communicator"], own["world"]) for own in seen] == [([0, 1], [0, 1])] * 2


@pytest.mark.parametrize(("ranks", "steps"), [(2, 4000), (3, 4000), (8, 2000), (33, 1000)])
@pytest.mark.alone
def test_a_short_soak(ranks, steps):
    assert run(f"{mpirun(ranks)} python -m tests.programs.soak {steps}").ok().out == f"{steps}\n"


ENDLESS = """
import os, time, numpy as np
from allreduce_bench.comm import Communicator
comm = Communicator()
if comm.rank == 2 and not os.fork():  # as a data loader's worker, which outlives its rank
    try:
        comm.barrier()
    except RuntimeError as error:
        print(os.getpid(), error, flush=True)
    time.sleep(30)
    os._exit(0)
while True:
    comm.allreduce(np.zeros(1 << 20))
"""


@pytest.mark.alone
def test_a_killed_rank_is_named_on_all_others_and_nothing_is_left():
    before = set(Path("/dev/shm").iterdir())
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = str(holder.getsockname()[1])
    job = WITHOUT_MPI | {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    with ExitStack() as stack:
        *others, victim = (
            stack.enter_context(started(["python", "-c", ENDLESS], job | {"RANK": str(rank)}))
            for rank in range(3)
        )
        child, refusal = victim.stdout.readline().split(maxsplit=1)
        stack.callback(os.kill, int(child), signal.SIGKILL)
        victim.kill()
        for process in others:
            assert "CommunicatorError: rank 2 ended" in finish(process, 20).err
    assert "forked child" in refusal
    assert set(Path("/dev/shm").iterdir()) <= before


OWN_MPI = """
import numpy as np
from mpi4py import MPI
from allreduce_bench.comm import Communicator
world = MPI.COMM_WORLD
with Communicator(world.Split(world.rank % 2)) as half, Communicator() as whole:
    sums = [int(comm.allreduce(np.array([world.rank]))[0]) for comm in (half, whole)]
found = world.gather(sums)
left_open = Communicator()
MPI.Finalize()
print(found or "", end="")
"""


def test_the_callers_mpi_is_the_callers_to_finalize():
    finished = run([*mpirun(3).split(), "python", "-c", OWN_MPI]).ok()
    assert (finished.out, finished.err) == ("[[2, 3], [1, 3], [2, 3]]", "")


def test_a_rank_that_never_makes_the_communicator():
    program = (
        "from mpi4py import MPI; from allreduce_bench.comm import Communicator\n"
        "if MPI.COMM_WORLD.rank == 0: Communicator(timeout=1)"
    )
    finished = run([*mpirun(2).split(), "python", "-c", program])
    assert finished.code and "timed out after 1 s of waiting for the others to make" in finished.err
