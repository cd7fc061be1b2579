"""A file that has grown for many nights is judged by its latest launches."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from allreduce_bench.analysis.compare import compare
from allreduce_bench.analysis.report.findings import report_findings
from allreduce_bench.results.findings import verdict_of
from allreduce_bench.results.metadata import metadata_path
from allreduce_bench.results.reading import Results
from tests.support.results import collective_row, dated, noisy_launches, save, sweep, training_row
from tests.support.running import in_process


@pytest.fixture
def random():
    return np.random.default_rng(0)


def campaign(rows, name):
    return {row.run_id: {"campaign": name} for row in rows}


def judged(old, new, environments=None, strict=True):
    """Return the numbers of new launches that were compared, and whether the comparison fails."""
    found = compare(Results(old), Results(new, environments or {}), strict=strict)
    counts = {len(change.new) for change in found.changes}
    return counts, any(finding.fails for finding in found.findings)


@pytest.mark.parametrize("told_by", ["id", "night", "hour", "speed"])
@pytest.mark.parametrize(("before", "tonight"), [(1, 5), (1, 1.4), (5, 1)])
def test_tonights_7_launches_after_210_others(random, told_by, before, tonight):
    nights = [noisy_launches(random, 7, slowdown) for slowdown in [before] * 30 + [tonight]]
    environments = {}
    for day, rows in enumerate(nights):
        if told_by == "id":
            environments |= campaign(rows, f"c{day}")
        elif told_by != "speed":
            nights[day] = dated(rows, day if told_by == "night" else day / 24)
    new = [row for rows in nights for row in rows]
    assert judged(noisy_launches(random, 30), new, environments) == ({7}, tonight > 1)


@pytest.mark.parametrize("told_by", ["id", "time"])
def test_a_slowdown_too_small_to_stand_out_is_still_told_apart(random, told_by):
    earlier, tonight = noisy_launches(random, 14), noisy_launches(random, 7, 1.05)
    if told_by == "id":
        found = judged(noisy_launches(random), earlier + tonight, campaign(tonight, "c"))
    else:  # The file's order does not count where there are times.
        found = judged(noisy_launches(random), dated(tonight, 1) + dated(earlier, 0))
    assert found[0] == {7}


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize("minutes_apart", [0, 1, 120])
def test_a_shell_loop_of_single_launches_is_one_campaign(random, has_ids, minutes_apart):
    new = dated(noisy_launches(random), 0) + dated(noisy_launches(random), 2, minutes_apart)
    environments = {row.run_id: {"campaign": row.run_id} for row in new if has_ids}
    assert judged(noisy_launches(random), new, environments) == ({7}, False)


def test_a_resumed_campaign_is_whole_and_a_launch_after_it_is_not_part_of_it(random):
    rows = dated(noisy_launches(random, 3), 0) + dated(noisy_launches(random, 4), 0.4)
    assert judged(noisy_launches(random), rows, campaign(rows, "c"))[0] == {7}
    single = dated(noisy_launches(random, 1), 0.403)
    assert judged(noisy_launches(random), rows + single, campaign(rows, "c"))[0] == {1}


@pytest.mark.parametrize(("earlier", "slowdown"), [(6, 5), (30, 2)])
def test_one_imported_log_a_night(random, earlier, slowdown):
    new = noisy_launches(random, earlier) + noisy_launches(random, 1, slowdown)
    assert judged(noisy_launches(random, 30), new) == ({1}, True)


def test_one_size_that_slows_down_in_undated_launches(random):
    tonight = [
        replace(row, time_us=row.time_us * (2 if row.size_bytes == 4096 else 1))
        for row in noisy_launches(random)
    ]
    assert judged(noisy_launches(random), noisy_launches(random, 210) + tonight) == ({7}, True)


def test_one_odd_launch_does_not_make_a_comparison_easier(random):
    lucky = noisy_launches(random, 6, 5) + noisy_launches(random, 1)
    assert judged(noisy_launches(random), lucky) == ({7}, True)
    baseline = noisy_launches(random, 30) + noisy_launches(random, 1, 5)
    assert judged(baseline, noisy_launches(random, 7, 3))[1]


@pytest.mark.parametrize("launches", [7, 40])
def test_noisy_repeats_are_rarely_divided(random, launches):
    def repeats():
        """One launch in five is up to twice as slow as the others."""
        factors = np.where(random.random(launches) < 0.2, random.uniform(1, 2, launches), 1)
        return [row for factor in factors for row in noisy_launches(random, 1, factor)[::8]]

    old = repeats()
    assert sum(judged(old, repeats())[0] != {launches} for _ in range(100)) <= 2


def test_the_baseline_is_its_latest_campaign_unless_that_shows_no_noise(random):
    old = dated(noisy_launches(random, 30, 2), 0) + dated(noisy_launches(random), 1)
    assert judged(old, noisy_launches(random, 7, 1.6))[1]
    nightly = Results(dated(noisy_launches(random, 30), 0, 24 * 60))
    changes = compare(nightly, Results(noisy_launches(random))).changes
    assert {len(change.old) for change in changes} == {30}


def test_training_is_judged_by_its_latest_launches_at_each_number_of_ranks():
    def night(name, rate):
        return [
            training_row(np, rate + n, run_id=f"{name}{np}{n}") for np in (1, 2) for n in range(4)
        ]

    history = [row for day in range(30) for row in dated(night(f"d{day}-", 90), day)]
    assert judged(night("old", 90), history) == ({4}, False)
    assert judged(night("old", 90), history + dated(night("new", 45), 30)) == ({4}, True)


def test_earlier_nights_do_not_make_up_for_what_tonight_lacks(random):
    def both():
        return noisy_launches(random) + noisy_launches(random, backend="nccl")

    old, yesterday = both(), dated(both(), 0)
    assert judged(old, yesterday + dated(both(), 1)) == ({7}, False)
    short = [row for row in both() if row.size_bytes < 1 << 26]
    assert judged(old, yesterday + dated(short, 1), strict=False)[1]
    assert judged(old, yesterday + dated(noisy_launches(random), 1))[1]
    # Two commands of one night, of which the first was run twice.
    assert not judged(old, yesterday + dated(noisy_launches(random), 0.1))[1]


def test_results_from_before_an_upgrade_are_not_judged_for_ever(random):
    nights = [(4, 2), (5, 1), (5, 1)]
    new = [
        row
        for day, (version, slowdown) in enumerate(nights)
        for row in dated(noisy_launches(random, 7, slowdown, parameters=f"mpi={version}"), day)
    ]
    assert judged(noisy_launches(random), new) == ({7}, False)


def test_a_wrong_result_or_a_crash_fails_only_in_the_latest_campaign(random):
    wrong = collective_row(time_us=None, status="wrong", run_id="wrong")
    bad, planned = [*sweep(run_id="cut")[:3], wrong], {"cut": {"planned_rows": 25}}
    old, new = noisy_launches(random), dated(bad, 0) + dated(noisy_launches(random), 1)
    found = compare(Results(old), Results(new, planned), strict=True).findings
    assert [(f.check, f.status) for f in found if f.status != "pass"] == [("result", "warn")]
    assert "fail" not in {found.status for found in report_findings(Results(new, planned), None)}
    # A change of speed is no reason to forget a wrong result.
    assert judged(old, [wrong, *noisy_launches(random, 7, 5), *noisy_launches(random)])[1]


def verdicts(old, new, environments=None):
    """Return whether `compare --strict` fails, and whether a report has a failure."""
    found = report_findings(Results(new, environments or {}), None)
    return judged(old, new, environments)[1], verdict_of(found) == "fail"


def failed_launch(day, **facts):
    time = dated([collective_row()], day)[0].timestamp
    return {"failed": {"no_rows_of": "collective/1", "timestamp": time, "command": "x"} | facts}


@pytest.mark.parametrize(
    ("day", "facts", "fails"),
    [
        (2, {}, True),
        (0.99, {}, False),
        (0.99, {"campaign": "tonight"}, True),
        (0.99, {"label": "A"}, True),
        (0.5, {"label": "yesterday"}, False),
        (0.5, {"no_rows_of": "training/1"}, True),
    ],
)
def test_a_launch_with_no_row(random, day, facts, fails):
    old, tonight = noisy_launches(random), dated(noisy_launches(random), 1)
    environments = campaign(tonight, "tonight") | failed_launch(day, **facts)
    assert verdicts(old, tonight, environments) == (fails, fails)
    environments[tonight[-1].run_id]["replaces"] = "failed"
    assert verdicts(old, tonight, environments) == (False, False)


@pytest.mark.parametrize("extra", ["", " --repeats 4"])
def test_another_command_does_not_make_up_for_a_launch_with_no_row(random, extra):
    nccl = dated(noisy_launches(random, backend="nccl"), 0)
    rows = nccl + dated(noisy_launches(random), 1)
    environments = {row.run_id: {"command": "x --label 'day 0' --backend nccl"} for row in nccl}
    environments |= {row.run_id: {"command": "x --backend mpi"} for row in rows[len(nccl) :]}
    environments |= failed_launch(0.99, command=f"x --label 'day 1' --backend nccl{extra}")
    assert verdict_of(report_findings(Results(rows, environments), None)) == "fail"


def test_a_launch_with_no_row_counts_under_its_own_label(random, tmp_path):
    rows = [row for label in "ABC" for row in dated(noisy_launches(random, label=label), 0)]
    path = save(tmp_path / "r.csv", rows)
    record = {"run_id": "failed"} | failed_launch(1, label="C")["failed"]
    metadata_path(path).write_text(json.dumps(record))
    command = ("compare", path, path, "--strict", "--old-label", "A", "--new-label")
    assert [in_process(*command, label).code for label in "BC"] == [0, 1]


@pytest.mark.parametrize(("day", "fails"), [(0, False), (0.9, True), (2, True)])
def test_a_label_of_an_earlier_session_is_history(random, day, fails):
    wrong = collective_row(time_us=None, status="wrong", run_id="wrong", label="bad")
    slow, good = noisy_launches(random, 7, 5, label="bad"), noisy_launches(random, label="good")
    old, good = noisy_launches(random), dated(good, 1)
    assert judged(old, dated(slow, day) + good)[1] == fails
    assert verdicts(old, dated([wrong], day) + good) == (fails, fails)


def test_an_earlier_label_neither_hides_a_case_nor_stands_in_for_it(random):
    def night(day, *backends):
        launches = (noisy_launches(random, backend=b, label=f"day {day}") for b in backends)
        return dated([row for rows in launches for row in rows], day)

    old, first = night(0, "mpi", "nccl"), night(1, "mpi", "nccl")
    assert judged(old, first + night(2, "mpi", "nccl")) == ({7}, False)
    assert judged(old, first + night(2, "mpi"))[1]
    short = [row for row in night(2, "mpi", "nccl") if row.size_bytes > 4]
    assert judged(old, first + short, strict=False)[1]


@pytest.fixture
def slow_tonight(tmp_path):
    """A file of 4 good campaigns, and then one 5 times slower, which only their ids tell apart."""
    rows, lines = [], []
    for name, factor in enumerate([1, 1, 1, 1, 5]):
        for launch in range(2):
            rows += sweep(factor=factor, run_id=f"r{name}{launch}")
            lines.append(json.dumps({"run_id": rows[-1].run_id, "campaign": f"c{name}"}) + "\n")
    metadata_path(tmp_path / "r.csv").write_text("".join(lines))
    return save(tmp_path / "r.csv", rows)


def test_compare_says_what_it_left_out_and_shows_no_campaign_id(slow_tonight, tmp_path):
    old = save(tmp_path / "old.csv", sweep(run_id="old"))
    metadata_path(old).write_text('{"run_id": "old", "campaign": "c"}\n')
    finished = in_process("compare", old, slow_tonight, "--strict")
    assert (finished.code, finished.out.count("REGRESSION")) == (1, 26)
    assert "200 rows from 8 of the launches" in finished.out
    assert "no differences recorded" in finished.out


def test_fit_report_and_plot_show_the_latest_campaign(slow_tonight, tmp_path, monkeypatch):
    assert re.search(r"mpi +10.00 +0.8000", in_process("fit", slow_tonight).ok().out)
    drawn = []
    monkeypatch.setattr(
        "allreduce_bench.analysis.report.drawing.draw_lines",
        lambda series, *_, **__: drawn.extend(series),
    )
    in_process("plot", slow_tonight, "-o", tmp_path / "p.svg").ok()
    in_process("report", slow_tonight, "-o", tmp_path / "r.html").ok()
    assert {row.run_id for series in drawn for row in series.points[4]} == {"r40", "r41"}
    assert "takes 10.0" in (tmp_path / "r.html").read_text()


def test_the_last_day_of_a_report_is_its_latest_campaign(random):
    rows = [row for day in range(4) for row in dated(noisy_launches(random), day)]
    rows += dated(noisy_launches(random, 3, 5), 3.5)
    assert verdict_of(report_findings(Results(rows), None)) == "fail"


def test_a_wrong_result_under_a_setting_that_was_given_up_is_still_told():
    wrong = [collective_row(run_id="ring", status="wrong", parameters="NCCL_ALGO=Ring")]
    nights = [wrong, *([collective_row(run_id=f"r{n}{k}") for k in range(3)] for n in range(2))]
    new = [row for day, rows in enumerate(nights) for row in dated(rows, day)]
    found = compare(Results([collective_row(run_id=f"old{n}") for n in range(3)]), Results(new))
    assert [one.status for one in found.findings if one.check == "result"] == ["warn"]
    assert any("no longer have" in note for note in found.notes)


@pytest.mark.parametrize(("good", "slow", "slowdown"), [(9, 1, 2), (7, 2, 2.5), (9, 1, 1.03)])
def test_the_last_of_a_few_steady_launches_is_not_averaged_away(random, good, slow, slowdown):
    def launches(name, factors):
        times = [10 * factor * random.lognormal(0, 0.02) for factor in factors]
        return [collective_row(time_us=us, run_id=f"{name}{n}") for n, us in enumerate(times)]

    new = launches("new", [1] * good + [slowdown] * slow)
    assert judged(launches("old", [1] * 7), new, strict=False)[1] == (slowdown >= 2)
