"""A folder that is used night after night, and whose earlier runs are large or damaged."""

import os
import random
from dataclasses import replace

import pytest

from allreduce_bench.accept.folder import AcceptanceFolder
from allreduce_bench.errors import BadInput
from allreduce_bench.results.findings import Finding
from allreduce_bench.results.reading import read_results
from allreduce_bench.results.recording import Outputs
from tests.support.results import dated, links_night, sweep

SLOW_NODE = Finding("links", "fail", "SLOW NODE: c", hosts=("c",), drains=True)
FILES = ["links.csv", "sweep.csv", "links.csv.meta.jsonl", "sweep.csv.meta.jsonl"]


@pytest.fixture
def axis(monkeypatch):
    """The days of each line on the last time axis. No picture is drawn, which saves time."""
    days = {}

    def keep(panel):
        if panel.title == "Day by day":
            days.clear()
            days.update({trend.name.split()[0]: len(trend.days) for trend in panel.draw.args[0]})
        return ""

    monkeypatch.setattr("allreduce_bench.analysis.report.page._as_svg", keep)
    return days


@pytest.fixture
def night(tmp_path, axis):
    """Saves and judges a made-up night as `accept` does, and returns the lines that it prints."""

    def accept(day, slow=None, factor=1, baseline=tmp_path, lines=None):
        folder, lines = AcceptanceFolder(tmp_path, day and baseline, Outputs(), print), lines or []
        folder.read_baseline()
        folder.add_environment(f"r{day}", {})
        folder.add_rows(links_night(day, slow=slow))
        folder.add_rows(dated(sweep(run_id=f"r{day}", factor=factor, hosts=2)[-2:], day))
        passed = [Finding(check, "pass", "fine") for check in ("hardware", "hosts", "sweep")]
        folder.add_findings([*passed, SLOW_NODE if slow else replace(passed[0], check="links")])
        folder.add_findings(folder.final_findings(False, 4))
        folder.write_report(lines.append)
        return lines

    return accept


@pytest.fixture
def small_parts(monkeypatch):
    """Makes each part of the archive hold two nights."""
    monkeypatch.setattr("allreduce_bench.accept.archive._MAX_FILE_BYTES", 1200)


def test_a_file_past_the_most_that_we_read(night, tmp_path, axis, monkeypatch):
    night(0)
    path = tmp_path / "links.csv"
    with path.open("a") as file:  # A lower limit stands for 1 GiB, which is slow to write.
        file.write((" " * 65_535 + "\n") * 1025)
    monkeypatch.setattr("allreduce_bench.text.read_lines.__defaults__", (1 << 26,))
    size = path.stat().st_size
    lines = night(1, slow="c")
    assert lines[-2:] == ["DRAIN: c", "FAIL"] and "Against the baseline, SLOW" in "".join(lines)
    assert axis == {"the": 2, "allreduce": 2} and (tmp_path / "report.html").exists()
    assert [file.stat().st_size for file in tmp_path.glob("archive/*/links.csv")] == [size]


def test_the_baseline_and_the_time_axis_reach_into_the_archive(night, tmp_path, axis, small_parts):
    assert [night(day)[-1] for day in range(2)] == ["PASS"] * 2
    assert [night(day, factor=5)[-1] for day in range(2, 7)] == ["FAIL"] * 5
    assert night(7)[-1] == "PASS" and axis == {"the": 8, "allreduce": 8}
    files = sorted(tmp_path.rglob("links.csv"))
    assert len(files) == 4 and len(read_results(files).rows) == 8 * 12


def test_archived_links_are_read_only_until_they_have_a_summary(night, tmp_path, axis, small_parts):
    for day in range(5):
        night(day)
    first, second = sorted(tmp_path.glob("archive/*"))
    (first / "links.csv").unlink()
    (second / "slowest-links.csv").write_text("damaged")
    (second / "finished-runs.json").write_text("[")
    assert night(5)[0] == "" and axis == {"the": 6, "allreduce": 6}


def test_a_move_that_was_interrupted_is_finished(night, tmp_path, axis):
    night(0)
    (tmp_path / "archive" / ".moving").mkdir(parents=True)
    (tmp_path / "links.csv").rename(tmp_path / "archive" / ".moving" / "links.csv")
    assert any("Against the baseline, SLOW NODE: c" in line for line in night(1, slow="c"))
    assert axis == {"the": 2, "allreduce": 2}


def overwrite(start, content):
    def damage(path):
        with path.open("r+b") as file:
            file.seek(int(start * path.stat().st_size))
            file.write(content)

    return damage


DAMAGE = {
    "header": overwrite(0, b"x" * 20),
    "noise": overwrite(0.5, random.Random(0).randbytes(200)),
    "zeros": overwrite(0.5, bytes(200)),
    "quote": overwrite(0.5, b',"'),
    "compressed": overwrite(0, b"\x1f\x8b\x08"),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_damage_does_not_cost_the_verdict(night, tmp_path, axis, name, damage):
    for day in range(3):
        night(day)
    DAMAGE[damage](tmp_path / name)
    # Without its metadata, the folder has no run that is known to have finished.
    is_no_baseline = name == "sweep.csv.meta.jsonl" and damage in ("empty", "folder")
    lines = night(3, slow="c", baseline=None if is_no_baseline else tmp_path)
    assert lines[-2:] == ["DRAIN: c", "FAIL"] and "Drain" in (tmp_path / "report.html").read_text()
    night(4, baseline=None)
    assert night(5)[-1] == "PASS" and min(axis.values()) >= 3


def test_a_damaged_baseline_gives_way_to_an_earlier_one_or_is_no_pass(night, tmp_path):
    def spoil(run_id):
        path = tmp_path / "links.csv"
        path.write_text(path.read_text().replace(f"{run_id},a,b,8388608", f"{run_id},a,b,x"))

    night(0), night(1), spoil("r1")
    lines = night(2, factor=5)
    assert lines[-1] == "FAIL" and "run r1 in" in lines[0] and "went from" in "".join(lines)
    spoil("r0")
    lines = night(3)
    assert lines[-1] == "UNKNOWN" and any(
        line.startswith("UNKNOWN: the baseline") for line in lines
    )


def test_a_report_that_cannot_be_written_does_not_cost_the_hosts_to_drain(night, monkeypatch):
    def refuse(*_):
        raise BadInput("no room")

    monkeypatch.setattr("allreduce_bench.accept.folder.replace_file", refuse)
    lines = ["started"]
    with pytest.raises(BadInput):
        night(0, slow="c", lines=lines)
    assert lines[-2:] == ["DRAIN: c", "FAIL"]


def test_someone_elses_file_is_not_archived(night, tmp_path):
    (tmp_path / "hosts.csv").write_text("host,slots\na,8\n")
    with pytest.raises(BadInput, match="left as it is"):
        night(0)
    assert [path.name for path in tmp_path.iterdir()] == ["hosts.csv"]
