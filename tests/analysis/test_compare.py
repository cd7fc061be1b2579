import json
import re
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from allreduce_bench.analysis.compare import compare
from allreduce_bench.analysis.series import estimate
from allreduce_bench.results.metadata import append_metadata
from allreduce_bench.results.reading import Results
from tests.support.results import collective_row, noisy_launches, save, sweep, training_row
from tests.support.running import in_process, run


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def command(tmp_path):
    def compare_files(old, new, *flags):
        for name in ("old.csv", "new.csv"):
            (tmp_path / name).unlink(missing_ok=True)
        paths = save(tmp_path / "old.csv", old), save(tmp_path / "new.csv", new)
        return in_process("compare", *paths, *flags)

    return compare_files


def fails(old, new):
    return any(found.status == "fail" for found in compare(Results(old), Results(new)).findings)


@pytest.mark.parametrize(
    ("launches", "slowdown", "least", "most"),
    [
        *(
            (launches, 1.0, 0, 0.05)
            for launches in [(7, 7), (7, 1), (2, 7), (3, 1), (3, 3), (1, 1)]
        ),
        ((7, 7), 1.3, 0.95, 1),
        ((7, 1), 2.0, 0.95, 1),
    ],
)
@pytest.mark.slow
def test_false_alarms_are_rare_and_a_slowdown_is_caught(random, launches, slowdown, least, most):
    alarms = [
        fails(noisy_launches(random, launches[0]), noisy_launches(random, launches[1], slowdown))
        for _ in range(400)
    ]
    assert least <= np.mean(alarms) <= most


@pytest.mark.parametrize("launches", [(7, 1), (7, 2), (1, 7), (2, 2), (1, 1), (3, 3)])
def test_a_tenfold_slowdown_fails_however_few_the_launches(command, random, launches):
    finished = command(noisy_launches(random, launches[0]), noisy_launches(random, launches[1], 10))
    assert (finished.code, finished.out.count("slower: REGRESSION")) == (1, 26)


def test_with_few_on_both_sides_less_than_three_times_is_not_judged(command):
    assert command(sweep(), sweep(factor=3, run_id="r2")).code == 1
    unjudged = command(sweep(), sweep(factor=1.09, run_id="r2"), "--json", "-").ok()
    assert "nothing was judged" in unjudged.err
    assert json.loads(unjudged.out)["verdict"] == "unknown"
    strict = command(sweep(), sweep(factor=1.09, run_id="r2"), "--strict")
    assert strict.code == 1
    assert strict.out.splitlines()[-1] == "FAILED: 26 results could not be judged"


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        (sweep(), sweep(factor=2.5), 1),
        (sweep(), sweep(factor=1.2), 1),
        (sweep(), [*sweep()[:-1], *sweep(factor=2.5)[-1:]], 1),
        (sweep(), [*sweep()[:-1], *sweep(factor=1.5)[-1:]], 0),  # one size is that noisy
        (sweep(), sweep(factor=0.4), 0),
        ([training_row(2, 90)], [training_row(2, 60)], 1),
    ],
)
def test_what_looks_slower_and_cannot_be_judged_is_no_pass(command, old, new, code):
    finished = command(old, [replace(row, run_id="r2") for row in new], "--json", "-")
    assert (finished.code, json.loads(finished.out)["verdict"]) == (code, "unknown")
    assert ("seemed over 10% slower" in finished.err) == bool(code)


def test_the_conclusion_counts_each_kind_of_failure(command):
    def conclusion(old, new, *flags):
        return command(old, new, *flags).out.splitlines()[-1].split(". Measure more")[0]

    old, slower = training_row(2, 90), training_row(2, 60, run_id="r2")
    assert conclusion([old], [slower]) == (
        "FAILED: 1 result could not be judged, and seemed over 10% slower"
    )
    old, new = [old, training_row(1), training_row(4)], [slower, training_row(1, run_id="r2")]
    assert conclusion(old, new, "--strict") == (
        "FAILED: 1 result went missing; "
        "2 results could not be judged, and 1 of them seemed over 10% slower"
    )


def test_a_case_that_was_judged_does_not_cover_for_one_that_was_not(command, random):
    old, new = (
        [*noisy_launches(random), *sweep(factor=factor, backend="cpu", run_id=f"r{factor}")]
        for factor in (1, 2.5)
    )
    assert command(old, new).code == 1


def test_strict_passes_what_was_judged(command, random):
    assert (
        "No regression"
        in command(noisy_launches(random), noisy_launches(random), "--strict").ok().out
    )


def test_launches_too_noisy_to_rule_out_a_large_slowdown_are_no_pass(command):
    def launches(prefix, *times):
        return [collective_row(time_us=t, run_id=f"{prefix}{n}") for n, t in enumerate(times)]

    old, new = launches("a", 10, 11, 10), launches("b", 9, 12, 90)
    assert command(old, new).code == 1
    new = launches("b", 2, 10, 50)
    assert "too noisy to say" in command(old, new).ok().out
    assert command(old, new, "--strict").code == 1


def test_todays_launches_are_not_drowned_by_older_ones_in_the_same_file(command, random):
    old = noisy_launches(random)
    history = [
        *noisy_launches(random, 30, label="last week"),
        *noisy_launches(random, 3, 2, label="today"),
    ]
    finished = command(old, history)
    regressions = [line for line in finished.out.splitlines() if "REGRESSION" in line]
    assert finished.code == 1 and all("[today]" in line for line in regressions)
    command(old, history, "--new-label", "last week").ok()
    assert "Choose from: 'last week', 'today'" in command(old, history, "--new-label", "x").error()


def test_nor_by_a_copy_of_the_old_launches(command, random):
    old = noisy_launches(random, 30)
    assert command(old, [*old, *noisy_launches(random, 3, 2)]).code == 1
    assert "Missing" in command(old, [*old, *noisy_launches(random, 3)[:24]]).out


def test_a_night_that_added_no_launch_fails(command, random):
    old = noisy_launches(random, 7)
    finished = command(old, old)
    assert finished.code == 1 and "No launch is new" in finished.out
    assert finished.out.endswith("FAILED: there are no new launches to compare\n")
    command(old, [*old, *noisy_launches(random, 7)]).ok()


def test_nor_by_one_that_went_through_a_spreadsheet(command, random):
    old = noisy_launches(random, 30)
    retouched = [replace(row, timestamp="1/2/25", time_us=round(row.time_us, 2)) for row in old]
    assert command(retouched, [*old, *noisy_launches(random, 3, 2)]).out.count("30 v 3 ") == 26


def test_what_one_label_lacks_is_not_made_up_for_by_another(command, random):
    def launches(label, **changes):
        return noisy_launches(random, label=label, **changes)

    def without_4_bytes(rows):
        return [row for row in rows if row.size_bytes > 4]

    old = [*launches("tcp"), *launches("ib")]
    lost = command(old, [*launches("tcp"), *without_4_bytes(launches("ib"))])
    assert lost.code == 1 and "  [ib] mpi at 4 B" in lost.out
    old = [*launches(None), *launches(None, backend="cpu")]
    history = [*launches("monday"), *launches("monday", backend="cpu")]
    lost = command(old, [*history, *without_4_bytes(launches("today"))], "--strict")
    assert lost.code == 1 and "mpi, under [today], at 4 B" in lost.out
    assert "cpu has no launch under the latest label, [today]" in lost.out


def test_after_an_upgrade_each_setting_meets_its_own_baseline(command, random):
    def launches(mpi, default, tcp):
        return [
            *noisy_launches(random, slowdown=default, parameters=f"mpi={mpi}"),
            *noisy_launches(random, slowdown=tcp, parameters=f"btl=tcp;mpi={mpi}"),
        ]

    finished = command(launches(4, 1, 3), launches(5, 2, 3))
    regressions = [line for line in finished.out.splitlines() if "REGRESSION" in line]
    assert len(regressions) == 26
    assert all(line.startswith("mpi btl=unset -> mpi btl=unset") for line in regressions)


def test_a_new_backend_that_was_only_skipped_is_not_passed_over(command, random):
    skipped = collective_row(time_us=None, backend="nccl", status="skipped", note="no room")
    finished = command(noisy_launches(random), [*noisy_launches(random), skipped], "--strict")
    assert finished.code == 1 and "nccl allreduce float32 sum was not measured" in finished.out


def test_settings_are_compared_across_but_never_pooled(command, random):
    def launches(algorithm, slowdown):
        return noisy_launches(random, 3, slowdown, parameters=f"ALGORITHM={algorithm};mpi=4")

    assert command(noisy_launches(random), launches(1, 1)).ok().out.count("7 v 3") == 26
    assert command(launches(1, 1), launches(2, 4)).code == 1
    both = command([*launches(1, 1), *launches(2, 4)], [*launches(2, 4), *launches(1, 1)]).ok().out
    assert both.count("ALGORITHM=1") == both.count("ALGORITHM=2") == both.count("3 v 3") / 2 == 26
    assert command([*launches(1, 1), *launches(2, 4)], launches(1, 1), "--strict").code == 1


def test_a_launch_that_crashed_part_way_is_named(command, random, tmp_path):
    old, new = noisy_launches(random), noisy_launches(random)[:-10]
    crashed = new[-1].run_id
    hinted = command(old, new).ok().out
    assert f"launch {crashed} ends at mpi allreduce 64 KiB" in hinted
    assert "1 result could not be judged" in hinted
    append_metadata(tmp_path / "new.csv", crashed, {"planned_rows": 25})
    known = command(old, new)
    assert (known.code, known.out.splitlines()[-1]) == (1, "FAILED: 1 run ended early")
    append_metadata(tmp_path / "new.csv", new[0].run_id, {"replaces": crashed})
    assert crashed not in command(old, new).ok().out


@pytest.mark.parametrize(("typed", "read"), [("0.5", "50%"), ("1", "1%")])
def test_a_threshold_with_no_percent_sign_says_how_it_was_read(command, typed, read):
    assert (
        f"{typed} was read as {read}" in command(sweep(), sweep(factor=9), "--threshold", typed).out
    )


def test_a_line_break_in_a_setting_stays_in_its_line(command, tmp_path):
    for name, value in (("old.csv", "a"), ("new.csv", "b\n\n# All is well\u2028x")):
        append_metadata(tmp_path / name, "r1", {"settings": {"NCCL_ALGO": value}})
    for flags in ([], ["--markdown"]):
        lines = command(sweep(), sweep(factor=2), *flags).out.splitlines()
        assert ["NCCL" in line for line in lines if "All is well" in line] == [True]


@pytest.mark.parametrize("error", [MemoryError, KeyError])
def test_an_unexpected_error_is_not_the_exit_code_of_a_regression(command, monkeypatch, error):
    monkeypatch.setattr("allreduce_bench.commands.compare.compare", Mock(side_effect=error))
    assert command(sweep(), sweep()).error(3)


def with_every_figure(rows, random):
    names = ("time_min_us", "time_p99_us", "equivalent_mean_gib_s", "equivalent_1p96sd_gib_s")
    text = {"timestamp": "2025-01-01T00:00:00+00:00", "loop": "native", "statistic": "median"}
    return [replace(row, **text, **{name: random.random() for name in names}) for row in rows]


@pytest.mark.slow
def test_memory_grows_so_that_a_million_rows_fit_in_one_and_a_half_gigabytes(tmp_path, random):
    header, *lines = (
        save(tmp_path / "r.csv", with_every_figure(noisy_launches(random, 400), random))
        .read_text()
        .split("\n")
    )

    def peak_memory(copies):
        renamed = ("\n".join(lines).replace(",r", f",r{copy}x") for copy in range(copies))
        (tmp_path / "big.csv").write_text(header + "\n" + "".join(renamed))
        # Not ru_maxrss, which starts from the memory of the process that forks.
        program = "main(['compare', 'r.csv', 'big.csv']); print(open('/proc/self/status').read())"
        program = f"from allreduce_bench.cli.main import main; {program}"
        out = run(["python", "-c", program], cwd=tmp_path).ok().out
        assert out.count(f"400 v {400 * copies} ") == 26
        return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", out)[1])

    few, many = peak_memory(1), peak_memory(6)  # of 10,000 rows each
    assert few < many and few + (many - few) * 99 / 5 < 1.5e9


def test_verdicts_and_exit_codes(command, random):
    old = noisy_launches(random)
    slower = command(old, noisy_launches(random, slowdown=2))
    assert (slower.code, slower.out.count("slower: REGRESSION")) == (1, 26)
    assert command(old, noisy_launches(random, slowdown=0.5)).ok().out.count("faster") == 26
    assert (
        "REGRESSION"
        not in command(old, noisy_launches(random, slowdown=2), "--threshold", "150%").ok().out
    )


def test_one_size_that_regresses_is_found(command, random):
    new = [
        replace(row, time_us=row.time_us * (3 if row.size_bytes == 4096 else 1))
        for row in noisy_launches(random)
    ]
    (line,) = [x for x in command(noisy_launches(random), new).out.splitlines() if "REGR" in x]
    assert "4 KiB" in line


def test_a_repeated_row_is_not_another_launch(command):
    assert "Too few launches" in command(sweep() * 7, sweep(factor=0.5) * 7).ok().out


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        (sweep()[:-1], "at 64 MiB"),
        (sweep(np=4), "the nearest new case has np=4"),
        ([*sweep(), collective_row(status="wrong", note="element 3")], "element 3"),
        ([*sweep()[1:], replace(sweep()[0], status="skipped")], "at 4 B"),
    ],
)
def test_a_missing_case_or_a_wrong_result_fails(command, new, complaint):
    finished = command(sweep(), new)
    assert finished.code == 1
    assert complaint in finished.out


def test_labels_and_what_auto_chose_do_not_part_cases(command):
    old = sweep(label="before", algorithm="shm")
    out = command(old, sweep(label="after", algorithm="ring", run_id="r2")).ok().out
    assert "Missing" not in out and out.count("1 v 1 ") == 26


def test_an_import_is_compared_by_the_mean():
    theirs = collective_row(time_us=10.0, source="osu", hosts=None, in_place=None)
    (change,) = compare(
        Results([theirs]), Results([collective_row(time_us=5.0, time_mean_us=20.0)])
    ).changes
    assert change.ratio == pytest.approx(2)


def test_fewer_images_a_second_is_slower(command):
    old, new = ([training_row(2, rate + n, run_id=f"r{n}") for n in range(4)] for rate in (90, 45))
    assert "slower: REGRESSION" in command(old, new).out


def test_markdown_lists_what_differs_between_the_environments(command, tmp_path):
    for name, version in (("old.csv", "4.1"), ("new.csv", "5.0|x")):
        append_metadata(tmp_path / name, "r1", {"versions": {"mpi": version, "numpy": "2"}})
    out = command(sweep(), sweep(factor=0.5), "--markdown").ok().out
    assert "| case | at |" in out
    assert out.endswith("Environment:\n- versions.mpi: 4.1 -\\> 5.0\\|x\n")


@pytest.mark.parametrize(
    ("launches", "interval"), [(5, (None, None)), (6, (1, 6)), (9, (2, 8)), (21, (6, 16))]
)
def test_the_interval_of_a_median(launches, interval):
    rows = [collective_row(time_us=n + 1, run_id=f"r{n}") for n in range(launches)]
    assert estimate(rows, "time_us") == ((launches + 1) / 2, *interval, launches)
