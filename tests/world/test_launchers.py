import os

import pytest

from allreduce_bench.world import detect_launcher


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ({"SLURM_PROCID": "0"}, None),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "8"}, (3, 8)),
        (
            {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "5", "PMI_SIZE": "6"},
            (5, 6),
        ),
    ],
)
def test_slurm(monkeypatch, variables, found):
    monkeypatch.setattr(os, "environ", variables)
    launcher = detect_launcher()
    assert (launcher and (launcher.rank, launcher.size)) == found
