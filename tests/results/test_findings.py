"""Findings in each format, read back by that format's own parser."""

import json

import pytest
from junitparser import JUnitXml
from prometheus_client.parser import text_string_to_metric_families

from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.results.exporters import json as json_exporter
from allreduce_bench.results.exporters import junit, prometheus
from allreduce_bench.results.findings import Finding, exit_code_of, verdict_of
from tests.support.cluster import why_no_namespaces
from tests.support.results import link_rows, save, sweep
from tests.support.running import bench, in_process, mpirun, run
from tests.support.threads import job_on_threads

HOSTILE = 'a"b\\<c>&\n\x1b]]>é'
FINDINGS = [
    Finding(
        "links",
        "fail",
        "slow",
        remedy="Drain it",
        hosts=("node4",),
        value=0.06,
        limit=0.083,
        unit="GB/s",
        drains=True,
    ),
    Finding("links", "pass", "quick in a later launch", hosts=("node4",), value=0.1, unit="GB/s"),
    Finding("setup", "warn", HOSTILE, subject=HOSTILE),
    Finding("busbw", "unknown", "no figure"),
    Finding("speed", "unknown", "few launches", tolerated=True),
]


def metrics(text):
    families = text_string_to_metric_families(text)
    return [
        (s.name.removeprefix("allreduce_bench_"), s.labels, s.value)
        for f in families
        for s in f.samples
    ]


@pytest.mark.parametrize(
    ("statuses", "verdict", "code"),
    [("pass warn", "warn", 0), ("warn unknown", "unknown", 1), ("unknown fail pass", "fail", 1)],
)
def test_the_verdict_is_the_worst_status(statuses, verdict, code):
    findings = [Finding("check", status, "") for status in statuses.split()]
    assert (verdict_of(findings), exit_code_of(findings)) == (verdict, code)
    assert verdict_of([]) == "unknown"


def test_json():
    report = json.loads(json_exporter.render("links", FINDINGS))
    assert (report["schema"], report["verdict"], report["drain"]) == (
        "findings/1",
        "fail",
        ["node4"],
    )
    assert report["findings"][0] == {
        **{"check": "links", "status": "fail", "subject": None, "hosts": ["node4"], "value": 0.06},
        **{"limit": 0.083, "unit": "GB/s", "message": "slow", "remedy": "Drain it"},
    }


def test_junit():
    (suite,) = JUnitXml.fromstring(junit.render("links", FINDINGS).encode())
    assert (suite.tests, suite.failures, suite.errors, suite.skipped) == (5, 1, 1, 1)
    assert [case.name for case in suite][2] == 'a"b\\<c>&  ]]>é'


def test_prometheus_keeps_the_worst_of_a_repeated_check():
    found = metrics(prometheus.render("links", FINDINGS))
    assert ("verdict", {"command": "links"}, 3) in found
    assert ("drain", {"command": "links", "host": "node4"}, 1) in found
    node4 = {name: value for name, labels, value in found if labels.get("hosts") == "node4"}
    assert node4 == {"status": 3, "value": 0.06, "limit": 0.083}


def test_a_run_writes_every_format(tmp_path):
    files = " ".join(f"--{name} {tmp_path}/{name}" for name in ("json", "junit", "prometheus"))
    for _ in range(2):  # the second time over its own files
        assert job_on_threads(Measure, f"--sizes 4K --steps 2 --min-busbw 1e6 {files}").code == 1
    report = json.loads((tmp_path / "json").read_text())
    assert [(f["check"], f["status"]) for f in report["findings"]] == [
        ("result", "pass"),
        ("busbw", "fail"),
    ]
    assert JUnitXml.fromfile(str(tmp_path / "junit")).failures == 1
    assert metrics((tmp_path / "prometheus").read_text())[0][2] == 3


def test_links_names_what_to_drain(tmp_path):
    path = save(tmp_path / "l.csv", link_rows("abcd", lambda a, b: 6.0 if "c" in (a, b) else 10.0))
    finished = in_process("links", "--from", path, "--json", "-")
    assert (finished.code, json.loads(finished.out)["drain"]) == (1, ["c"])
    assert "SLOW NODE: c" in finished.err


def test_links_that_carry_nothing_are_no_pass(tmp_path):
    path = save(tmp_path / "l.csv", link_rows("abcd", lambda a, b: 0.0))
    assert in_process("links", "--from", path).code == 1


def test_a_file_of_another_kind_is_not_overwritten(tmp_path):
    path = save(tmp_path / "r.csv", sweep())
    before = path.read_bytes()
    assert "left as it is" in in_process("compare", path, path, "--json", path).error()
    assert path.read_bytes() == before
    assert "same file" in in_process("--csv", "-", "--junit", "-").error()


@pytest.mark.parametrize(
    "command",
    [
        *("compare no.csv no.csv", "links --from no.csv", "--sizes 4Q", "acept"),
        *("compare a b --threshold 5,5%", "--csv /no/such/folder/r.csv", "--csv - --junit -"),
        *("--junit /no/such/folder/f.xml", "tune --out /dev/null/t", "accept --out /dev/null/a"),
        "compare -- a b",
    ],
)
def test_a_refusal_does_not_leave_the_last_pass_standing(tmp_path, command):
    path = tmp_path / "f.json"
    path.write_text(json_exporter.render("compare", FINDINGS[1:2]))
    in_process(*command.split(), "--json", path).error()
    assert json.loads(path.read_text())["verdict"] == "unknown"


def test_nor_does_a_repeated_flag_with_no_value(tmp_path):
    path = tmp_path / "f.json"
    path.write_text(json_exporter.render("compare", FINDINGS[1:2]))
    in_process("compare", "a", "b", "--json", path, "--json").error()
    assert json.loads(path.read_text())["verdict"] == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["", mpirun(2)])
def test_nor_does_a_full_disk(tmp_path, launcher):
    if reason := why_no_namespaces():
        pytest.skip(reason)
    (tmp_path / "disk").mkdir()
    (tmp_path / "f.json").write_text(json_exporter.render("allreduce_bench", FINDINGS[1:2]))
    (tmp_path / "f.prom").write_text(prometheus.render("allreduce_bench", FINDINGS[1:2]))
    gate = "--backend mpi --sizes 4K --min-busbw 1e6 --json disk/f.json --prometheus disk/f.prom"
    script = (
        "mount -t tmpfs -o size=16k none disk || exit; cp f.* disk; "
        "head -c 1M /dev/zero >disk/full 2>&-; "
        f"{launcher} python -m allreduce_bench {gate}; status=$?; cp disk/f.* .; exit $status"
    )
    finished = run(["unshare", "--mount", "sh", "-c", script], cwd=tmp_path)
    assert "No space left" in finished.error()
    assert json.loads((tmp_path / "f.json").read_text())["verdict"] == "unknown"
    assert metrics((tmp_path / "f.prom").read_text())[0][2] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "verdict"), [("", "fail"), (mpirun(2), "unknown")])
def test_nor_does_a_rank_that_fails(tmp_path, launcher, verdict):
    path = tmp_path / "f.json"
    clean = run(
        f"{launcher} python -m allreduce_bench --backend mpi --sizes 4 --steps 2 --json -"
    ).ok()
    assert json.loads(clean.out)["verdict"] == "pass" and "time(us)" in clean.err
    path.write_text(clean.out)
    bench(
        f"--backend tests.support.backends:RaisesOnRank1 --sizes 4 --json {path}", launcher
    ).error(3)
    assert json.loads(path.read_text())["verdict"] == verdict


@pytest.mark.parametrize(
    ("flags", "ranks", "why"),
    [
        ("--sizes 4K", 1, "one rank communicates nothing"),
        (
            "--sizes 4K --backend tests.support.backends:Honest,tests.support.backends:Lacking",
            2,
            "lacks it",
        ),
    ],
)
def test_a_gate_with_nothing_measured_is_not_passed(flags, ranks, why):
    finished = job_on_threads(Measure, f"{flags} --steps 2 --min-busbw 1e-9", ranks)
    assert finished.code == 1
    assert finished.out.splitlines()[-1].startswith("UNKNOWN: ") and why in finished.out


def test_a_case_that_did_not_fit_is_no_pass_but_fails_no_plain_run():
    finished = job_on_threads(Measure, "--sizes 4K,64T --steps 2").ok()
    assert [found["status"] for found in finished.findings] == ["pass", "unknown"]
