"""Each check's verdict, on made-up hosts."""

import time
from dataclasses import replace

import numpy as np
import pytest

from allreduce_bench.accept import hosts
from allreduce_bench.accept.baseline import compare_with_baseline
from allreduce_bench.accept.burn_in import Round, burn_in, judge_rounds
from allreduce_bench.accept.folder import AcceptanceFolder
from allreduce_bench.accept.hardware import hardware_differences
from allreduce_bench.analysis.links.share import link_share_finding
from allreduce_bench.backends.registry import make_backend
from allreduce_bench.cases.case import Case
from allreduce_bench.host.network import Interface
from allreduce_bench.job import Run
from allreduce_bench.measure.runner import Runner
from allreduce_bench.measure.stepping import StepTimes
from allreduce_bench.results.finding_files import unfinished_finding
from allreduce_bench.results.findings import Finding, verdict_of
from allreduce_bench.results.reading import Results
from allreduce_bench.results.recording import Outputs
from allreduce_bench.units import parse_duration
from tests.support.results import collective_row, sweep
from tests.support.running import in_process
from tests.support.threads import KeptConsole, facts_on, on_threads

ETHERNET = {"lo": Interface(None, 65536), "eth0": Interface(100_000, 9000)}
ALIKE = [replace(facts_on(f"n{n}"), gpus=["H100"] * 8, interfaces=ETHERNET) for n in range(3)]


@pytest.mark.parametrize(
    ("changes", "status", "text"),
    [
        ({"processor": "older"}, "warn", "older on n2"),
        ({"memory": ALIKE[0].memory // 2}, "warn", "the memory differs"),
        (
            {"interfaces": {"eth0": Interface(25_000, 9000)}},
            "warn",
            "100 Gbit/s on n[0-1]; 25 Gbit/s on n2",
        ),
        (
            {"interfaces": {"eth0": Interface(100_000, 1500)}},
            "warn",
            "MTU differs: 9000 on n[0-1]; 1500 on n2",
        ),
        ({"gpus": ["H100"] * 7}, "fail", "fewer GPUs on n2"),
    ],
)
def test_what_differs(changes, status, text):
    assert not list(hardware_differences(ALIKE))
    (found,) = hardware_differences([*ALIKE[:2], replace(ALIKE[2], **changes)])
    assert (found.status, found.hosts, found.drains) == (status, ("n2",), status == "fail")
    assert text in found.message


def test_only_a_physical_interface_gives_the_rate():
    assert ALIKE[0].port_gb_s() == ALIKE[0].port_gb_s("eth0") == 12.5
    assert not replace(ALIKE[0], interfaces={"eth0": Interface(10_000, 1500, False)}).port_gb_s()


def surveyed(monkeypatch, places, rate=lambda host: 10.0, backend="Honest"):
    monkeypatch.setattr(hosts, "_copy_gb_s", lambda host, size: rate(host.hosts[0]))
    monkeypatch.setattr(hosts, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(hosts, "_MIN_ALLREDUCE_BYTES", {"cpu": 1024})
    name = f"tests.support.backends:{backend}"
    findings = on_threads(places, lambda world: hosts.HostSurvey(world, name, "r1").findings())[0]
    return [
        (found.status, found.hosts, found.drains) for found in findings if found.status != "pass"
    ]


def test_a_host_with_slow_memory_is_drained_but_not_for_one_bad_moment(monkeypatch):
    lone = ("warn", (), False)
    assert surveyed(monkeypatch, "abc", lambda host: 5.0 if host == "b" else 10.0) == [
        ("fail", ("b",), True),
        lone,
    ]
    rates = iter([2.0, 10.0])
    assert surveyed(monkeypatch, "abc", lambda host: next(rates) if host == "b" else 10.0) == [lone]


def test_a_host_that_is_wrong_inside_is_drained(monkeypatch):
    found = surveyed(monkeypatch, "abbc", backend="OneWrongElement")
    assert found[:2] == [("fail", ("b",), True), ("unknown", ("b",), False)]


@pytest.mark.parametrize(
    ("ranks", "busbw", "status"),
    [(2, 6.0, "pass"), (2, 4.0, "fail"), (16, 9.0, "fail"), (16, 10.0, "pass")],
)
def test_the_share_of_the_links(ranks, busbw, status):
    row = replace(collective_row(1 << 26), np=ranks, hosts=2, busbw_gb_s=busbw)
    assert link_share_finding([row], 10.0, "given").status == status
    assert link_share_finding([replace(row, size_bytes=1024)], 10.0, "given").status == "unknown"


@pytest.mark.parametrize(
    ("seconds", "rate", "said"),
    [
        (lambda at: 1, lambda at: 3 if at == 20 else 10, "A burn-in"),
        (lambda at: 6 if at == 20 else 1, lambda at: 10, "STALL"),
        (lambda at: 1, lambda at: 10 - at / 12, "SINKING"),
        (lambda at: 1, lambda at: 5 if 20 <= at < 30 else 10, "SINKING"),
    ],
)
def test_the_burn_in(seconds, rate, said):
    (found,) = judge_rounds([Round(at, seconds(at), rate(at)) for at in range(60)])
    assert found.message.startswith(said) and found.fails == said.isupper()


def test_a_burn_in_too_short_to_show_a_fall_is_no_pass():
    (found,) = judge_rounds([Round(at, 1, 10) for at in range(3)])
    assert found.status == "unknown" and found.fails


def burn_in_on_threads(backend, seconds):
    def work(world):
        run = Run("r1", world, KeptConsole(), None)
        name = f"tests.support.backends:{backend}"
        runner = Runner(name, make_backend(name), world, "r1", steps=2, warmup_steps=0)
        isolated = StepTimes(np.array([1e-3]), np.array([1e-3]), wall_seconds=2e-3)
        began = time.monotonic()
        findings = burn_in(run, runner, Case((256,)), isolated, seconds)
        return findings, time.monotonic() - began

    return on_threads(2, work)[0]


def test_a_burn_in_lasts_as_long_as_it_was_asked_to_or_until_a_result_is_wrong():
    findings, seconds = burn_in_on_threads("Honest", 1.0)
    assert 0.9 < seconds < 3 and all(found.kind != "WRONG" for found in findings)
    (found,), seconds = burn_in_on_threads("OneWrongElement", 60.0)
    assert found.kind == "WRONG" and seconds < 30


def test_durations():
    assert [*map(parse_duration, ["90s", "10m", "1h30m", "1.5 H"])] == [90, 600, 5400, 5400]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--duration 10", "with a unit"),
        ("--link-rate 100", "bits from bytes"),
        ("--baseline .", "holds no run that finished"),
    ],
)
def test_bad_input_leaves_no_pass_standing(tmp_path, flags, message):
    (tmp_path / "findings.json").write_text('{"schema": "findings/1", "verdict": "pass"}')
    assert message in in_process("accept", "--out", tmp_path, *flags.split()).error()
    assert '"verdict": "unknown"' in (tmp_path / "findings.json").read_text()


def test_a_failed_or_unfinished_run_does_not_become_the_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr(AcceptanceFolder, "_report_html", lambda _: "allreduce-bench")

    def accept(run_id, factor, baseline=tmp_path, findings=()):
        folder = AcceptanceFolder(tmp_path, baseline, Outputs(), print)
        folder.read_baseline()
        folder.add_environment(run_id, {})
        folder.add_rows(sweep(run_id=run_id, factor=factor, np=1 if run_id == "lone" else 2)[-4:])
        folder.add_findings([Finding("hardware", "pass", "alike"), *findings])
        folder.add_findings(folder.final_findings(False, 1))
        lines = []
        folder.write_report(lines.append)
        return lines[-1]

    assert accept("lone", 1, None) == accept("good", 1, None) == "UNKNOWN"  # with nothing to go by
    accept("cut", 5, None, [unfinished_finding("it was interrupted")])
    assert [accept("slow", 5), accept("again", 5), accept("fixed", 1)] == ["FAIL", "FAIL", "PASS"]


@pytest.mark.parametrize(
    ("hosts", "changed", "status"),
    [
        (1, {}, "pass"),
        (1, {"backend": "cpu"}, "unknown"),
        (1, {"np": 7}, "unknown"),
        (2, {"backend": "cpu"}, "unknown"),
        (2, {"np": 7}, "warn"),
    ],
)
def test_a_sweep_that_the_baseline_cannot_judge_is_no_pass(hosts, changed, status):
    facts = {"r1": {"hosts": [{"name": "a", "ranks": 8}], "memory_gb_s": {"a": 10.0}}}
    old = replace(collective_row(1 << 26), backend="nccl", np=8, hosts=hosts)
    found = compare_with_baseline(Results([old], facts), Results([replace(old, **changed)], facts))
    assert verdict_of(found) == status


@pytest.mark.parametrize("name", ["report.html", "drain.txt"])
def test_someone_elses_file_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert "left as it is" in in_process("accept", "--out", tmp_path).error()
    assert (tmp_path / name).read_text() == "mine"
