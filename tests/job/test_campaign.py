"""When a journal is believed."""

import os
import subprocess

import pytest

from allreduce_bench.job.hostfile import Host
from allreduce_bench.job.journal import Journal, PlannedLaunch
from allreduce_bench.results.files import replace_file
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.recording import Outputs, ResultFiles
from allreduce_bench.results.rows import CollectiveRow
from tests.support.results import collective_row, save
from tests.support.threads import KeptConsole

FAILED_GATE = Finding("busbw", "fail", "too slow")


def resumed(path, hosts=()):
    campaign, console = Journal(["command"], [PlannedLaunch(2, {})], 3, hosts), KeptConsole()
    files = ResultFiles("test", Outputs(csv=path), CollectiveRow, print)
    campaign.resume(files, console)
    return campaign, files, console.err + console.out


@pytest.fixture
def path(tmp_path):
    """The CSV of a campaign that was interrupted in its second launch."""
    campaign, files, _ = resumed(tmp_path / "r.csv")
    files.add_rows([collective_row(run_id=campaign.start_launch())])
    campaign.finish_launch(1, [FAILED_GATE])
    files.add_rows([collective_row(run_id=campaign.start_launch())])
    campaign.unlock()
    return tmp_path / "r.csv"


def test_a_resume_keeps_the_rows_the_findings_and_the_exit_code(path):
    campaign, files, said = resumed(path)
    assert said == "Resuming: 1 of 3 launches done\nFAIL: in an earlier launch, too slow\n"
    assert (len(files.rows), files.verdicts.findings, campaign.exit_codes) == (
        1,
        [FAILED_GATE],
        [1],
    )
    assert files.replaces in path.read_text().splitlines()[-1]


@pytest.mark.parametrize("reason", ["are not in", "hours old", "settings", "hosts", "be read"])
def test_a_stale_journal_is_not_believed(path, monkeypatch, reason):
    (journal,) = path.parent.glob("*.resume")
    if reason == "are not in":
        path.unlink()
        save(path, [collective_row(run_id="another")])
    elif reason == "hours old":
        os.utime(journal, (0, journal.stat().st_mtime - 23 * 3600))
    elif reason == "settings":
        monkeypatch.setenv("NCCL_ALGO", "Tree")
    elif reason == "be read":
        journal.write_text('{"order": [0, 0, 0], "finished": 1}')
    campaign, files, said = resumed(path, [Host("other")] if reason == "hosts" else ())
    assert "starting afresh" in said and reason in said
    assert (len(campaign.remaining_launches()), files.rows) == (3, [])


def test_equal_commands_that_run_at_once_have_a_journal_each(path):
    first, first_files, said = resumed(path)
    second, second_files, second_said = resumed(path)
    assert "Resuming: 1 of 3" in said and (second_said, len(second.remaining_launches())) == ("", 3)
    assert first_files.campaign != second_files.campaign
    for _ in range(2):
        second_files.add_rows([collective_row(run_id=second.start_launch())])
        second.finish_launch(0, [])
    first.delete()
    for campaign in (first, second):
        campaign.unlock()
    _, files, said = resumed(path)
    assert "Resuming: 2 of 3" in said and files.campaign == second_files.campaign


def test_what_a_killed_writer_left_is_removed_but_not_a_live_ones(tmp_path):
    with subprocess.Popen(["true"]) as gone:
        gone.wait()
    names = [f".f[1].{gone.pid}", f".f[1].{os.getppid()}", ".f[1].mine"]
    for name in names:
        (tmp_path / name).touch()
    replace_file(tmp_path / "f[1]", b"new")
    assert {path.name for path in tmp_path.iterdir()} == {"f[1]", *names[1:]}
