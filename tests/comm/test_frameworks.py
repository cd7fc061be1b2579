"""Our torch.distributed backend gives the right results, and the weights of one process."""

import re

import pytest

from tests.support.running import WITHOUT_MPI, seen_by_each, torchrun

pytestmark = pytest.mark.slow

TORCH = "tests.programs.torch_backend"
# On one host, what each check must have used of ours.
TAKEN = {
    "reductions": ["allreduce"],
    "the_other_collectives": [
        *("allgather", "alltoallv", "barrier", "broadcast", "reduce", "reduce_scatter"),
    ],
    "strided_on_one_rank_and_empty": ["allreduce"],
    "left_to_gloo": [],
    "objects": ["allgather"],
    "subgroups": ["allreduce", "broadcast"],
    "async_calls_return_before_the_others_come": ["allreduce"],
    "ddp": ["allreduce", "broadcast"],
    "callbacks_that_wait": ["allreduce"],
    "compiled": ["allreduce"],
    "fsdp": ["allgather", "reduce_scatter"],
    "tensor_parallel": ["allreduce"],
    "split_groups": ["allreduce"],
    "barrier_waits_for_gloo": ["alltoallv", "barrier"],
    "callbacks_call_in_the_order_they_were_attached": ["allreduce"],
    "a_callback_with_no_known_place_raises": ["allreduce"],
    "a_wait_does_not_sit_out_later_calls": ["allreduce"],
    "power_sgd": ["allreduce"],
    "subclasses_on_one_rank": [
        "allgather",
        "allreduce",
        "alltoallv",
        "broadcast",
        "reduce_scatter",
    ],
    "short_forms_on_one_rank": ["allgather", "allreduce", "barrier", "broadcast", "reduce"],
    "split_sizes_on_some_ranks": ["alltoallv"],
    "fake_tensors_on_one_rank": ["allreduce"],
    "the_extension_on_some_ranks": [],
    "waiting_on_the_tensor": ["allreduce"],
}


def hold_torch_to_its_results(seen):
    for own in seen:
        assert {name: own[name][0] for name in TAKEN} == pytest.approx(
            dict.fromkeys(TAKEN, 0), abs=1e-6
        )
        assert own["independent"] > 0.01
        assert [("the ranks disagree on the size" in str(error)) for error in own["errors"]] == [
            True
        ] * 5
        assert [("cannot record this collective" in str(e)) for e in own["traces"]] == [True] * 2
    for error in seen[0]["timeouts"]:
        assert re.search("timed out after 0.25 s|Timed out waiting 250ms", error)


def test_torch_on_one_host(tmp_path):
    seen = seen_by_each(tmp_path, [f"{torchrun(3)} python -m {TORCH} {tmp_path}"], WITHOUT_MPI)
    assert len(seen) == 3
    hold_torch_to_its_results(seen)
    for name, collectives in TAKEN.items():
        assert set(collectives) <= set(seen[2][name][1]), name
    assert seen[2]["left_to_gloo"][1] == []
    assert seen[2]["never waited for"] == 1


def test_torch_between_hosts(cluster, tmp_path):
    commands = [f"{launcher} -m {TORCH} {tmp_path}" for launcher in cluster.torchruns(2, 1)]
    seen = seen_by_each(tmp_path, commands, WITHOUT_MPI)
    assert len(seen) == 3
    hold_torch_to_its_results(seen)
    assert seen[0]["the_other_collectives"][1] == []
