"""Reading an allocation from Slurm's variables."""

import os

import pytest

from allreduce_bench.job.allocation import read_allocation
from allreduce_bench.rendezvous.slurm import step_address

JOB = "JOB_ID=7 JOB_NODELIST=gpu[09-10],big1"


@pytest.fixture
def variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)

    def assign(words):
        for word in words.split():
            monkeypatch.setenv(*f"SLURM_{word}".split("="))

    return assign


@pytest.mark.parametrize(
    ("words", "slots"),
    [
        (f"{JOB} NTASKS=10 TASKS_PER_NODE=4(x2),2", [4, 4, 2]),
        (f"{JOB} TASKS_PER_NODE=224(x3)", [224] * 3),
        (f"{JOB} TASKS_PER_NODE=224(x3) GPUS_ON_NODE=8", [8] * 3),
        (f"{JOB} TASKS_PER_NODE=1(x3) GPUS_PER_NODE=h100:8", [8] * 3),
        (f"{JOB} TASKS_PER_NODE=4(x3) NTASKS_PER_NODE=4 GPUS_PER_NODE=8", [4] * 3),
        (f"{JOB} TASKS_PER_NODE=3 NTASKS=3 STEP_NODELIST=gpu09", [3]),  # in a step of one node
        (JOB, None),  # in a prolog
        (f"{JOB} TASKS_PER_NODE=1(x3) SCRIPT_CONTEXT=prolog_slurmd", None),
        ("", None),
    ],
)
def test_the_slots_of_each_node(variables, words, slots):
    variables(words)
    found = read_allocation()
    wanted = slots and list(zip(["gpu09", "gpu10", "big1"], slots, strict=False))
    assert (found and [(host.name, host.slots) for host in found.hosts]) == wanted


def test_minus_g_multiplies_one_slot_a_node_unless_tasks_were_asked_for(variables):
    variables(f"{JOB} TASKS_PER_NODE=224(x3) GPUS_ON_NODE=8")
    assert [host.slots for host in read_allocation(has_gpu_count=True).hosts] == [1] * 3


def test_each_step_meets_on_its_first_node_at_a_port_of_its_own(variables, monkeypatch):
    monkeypatch.setattr("allreduce_bench.rendezvous.slurm._address_of", str)
    places = set()
    for job, step in ((7, 0), (7, 1), (8, 0)):
        variables(f"JOB_ID={job} STEP_ID={step} STEP_NODELIST=r1n[009-012,015],r2n1")
        places.add(step_address.__wrapped__())
    assert {host for host, _ in places} == {"r1n009"} and len(places) == 3
