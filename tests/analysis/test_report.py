import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from datetime import datetime
from html import unescape

import numpy as np
import pytest
from matplotlib.figure import Figure

from allreduce_bench.analysis.history import Trend, slow_day_findings
from allreduce_bench.analysis.report.findings import report_findings
from allreduce_bench.analysis.report.plots import PlotOptions, result_panels
from allreduce_bench.results.findings import verdict_of
from allreduce_bench.results.metadata import append_metadata
from allreduce_bench.results.reading import Results
from tests.support.results import (
    collective_row,
    link_rows,
    noisy_launches,
    save,
    sweep,
    training_row,
)
from tests.support.running import in_process

MARKUP = "<script>alert(1)</script> $x_{ & y"
PROBE = """<iframe src="report.html" width="WIDTH" height="800" onload="
    const page = this.contentDocument, all = [...page.querySelectorAll('*')];
    this.nextSibling.textContent = JSON.stringify({
        headings: [...page.querySelectorAll('h2')].map(h => h.textContent),
        widths: [...page.images].map(image => image.naturalWidth),
        sources: [...page.querySelectorAll('[src],[href]')].map(e => (e.src || e.href).slice(0, 5)),
        scripts: page.scripts.length,
        first: page.querySelector('header').textContent,
        firstEndsAt: page.querySelector('header').getBoundingClientRect().bottom,
        headlines: page.querySelectorAll('header li').length,
        widest: Math.max(...all.map(e => e.getBoundingClientRect().right)),
    })"></iframe><output></output>"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("report"), np.random.default_rng(0)
    collectives = [
        *noisy_launches(random, label=MARKUP),
        *noisy_launches(random, slowdown=0.5, backend="cpu"),
        collective_row(1 << 27, 9e4, workload="VGG16"),
        collective_row(status="wrong", time_us=None, note="element 7"),
    ]
    training = [training_row(n, rate) for n, rate in ((1, 100), (2, 90), (4, 75))]
    links = link_rows(["a", "b", MARKUP, "d"], lambda *ends: 3.0 if MARKUP in ends else 10.0)
    return [
        save(folder / f"{n}.csv", rows) for n, rows in enumerate((collectives, training, links))
    ]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is missing")
@pytest.mark.slow
def test_the_report_in_a_browser(files, tmp_path):
    widths = (1200, 400)
    in_process("report", *files, "-o", tmp_path / "report.html").ok()
    (tmp_path / "probe.html").write_text("".join(PROBE.replace("WIDTH", str(w)) for w in widths))
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom "
        f"--user-data-dir={tmp_path}/profile" + " --no-sandbox" * (os.geteuid() == 0)
    )
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = ["chromium", *flags.split(), offline, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    for width, seen in zip(widths, re.findall(r"<output>(.*?)</output>", dom, re.S), strict=True):
        check_page(json.loads(unescape(seen)), width)


def check_page(page, width):
    assert page["headings"] == [
        "Plots",
        "All findings",
        "Measurements",
        "Cost model",
        "How it was run",
    ]
    assert len(page["widths"]) == 6 and min(page["widths"]) > 500
    assert (set(page["sources"]), page["scripts"]) == ({"data:"}, 0)
    assert page["headlines"] <= 5 and page["firstEndsAt"] <= 800 and page["widest"] <= width
    for text in ("FAIL", "Date", "4 hosts", "Wrong result", f"{MARKUP} is slow", "at least 7.000"):
        assert text in page["first"]


@pytest.mark.parametrize(("kind", "start"), [("png", b"\x89PNG"), ("SVG", b"<?xml")])
def test_plot_draws_every_kind_of_result(files, tmp_path, kind, start):
    finished = in_process("plot", *files, "-o", tmp_path / f"p.{kind}").ok()
    assert (tmp_path / f"p.{kind}").read_bytes().startswith(start)
    assert "leaves out 1 row with a wrong result" in finished.err


@pytest.mark.parametrize("workload", ["sweep", "VGG16"])
def test_the_rates_of_one_rank_are_refused_and_its_times_are_drawn(tmp_path, workload):
    rows, image = save(tmp_path / "one.csv", sweep(np=1, workload=workload)), tmp_path / "p.png"
    refused = in_process("plot", rows, "-o", image, "--metric", "busbw")
    assert "one rank has no rates" in refused.error() and not image.exists()
    in_process("plot", rows, "-o", image, "--metric", "time,busbw").ok()


def drawn(rows, **view):
    place = Figure().subfigures()
    next(result_panels(rows, PlotOptions(**view))).draw(place)
    return place.axes


def test_a_sweep_has_a_line_per_case_on_log_axes():
    rows = sweep() + sweep(factor=2, backend="cpu") + sweep(factor=3, dtype="int8")
    latency, bus, rate = drawn(rows)
    assert list(bus.lines[0].get_ydata()) == [row.busbw_gb_s for row in rows[:25]]
    assert {axes.get_xscale() for axes in (latency, rate)} == {latency.get_yscale()} == {"log"}
    assert [line.get_ydata()[0] for line in latency.lines] == pytest.approx([2.001, 4.002, 6.003])
    assert list(rate.lines[0].get_ydata()) == [row.equivalent_gib_s for row in rows[:25]]


def test_a_heat_map_of_more_hosts_than_pixels_shows_its_one_slow_link():
    rows = [row for pair in range(300) for row in link_rows([f"a{pair}", f"b{pair}"])]
    rows[101].gb_s = 1.0
    cells = drawn(rows)[0].images[0].get_array()
    assert (cells.shape, cells.min(), cells.max()) == ((200, 200), 1, 10)


def test_one_metric_against_ranks_with_the_links_rate():
    rows = [row for ranks in (2, 4, 8) for row in sweep(np=ranks, hosts=ranks)]
    (axes,) = drawn(rows, metrics=["busbw"], x="ranks", link_gb_s=12.5)
    line, link = axes.lines
    assert line.get_xydata().tolist() == [[row.np, row.busbw_gb_s] for row in rows[24::25]]
    assert list(link.get_ydata()) == [12.5, 12.5]


@pytest.mark.slow
def test_a_filter_a_title_a_size_and_a_pdf_with_no_type_3_font(files, tmp_path):
    def plot(name, *flags):
        return in_process("plot", files[0], "-o", tmp_path / name, *flags)

    plot("p.svg", "--where", "backend=CPU", "--title", "Mine", "--size", "6x3").ok()
    picture = (tmp_path / "p.svg").read_text()
    assert 'width="432pt" height="216pt"' in picture and "Mine" in picture and "mpi" not in picture
    assert "Choose from: mpi, cpu" in plot("p.svg", "--where", "backend=nccl").error()
    plot("p.pdf", "--metric", "algbw").ok()
    assert b"/Type3" not in (tmp_path / "p.pdf").read_bytes()


def report_of(tmp_path, rows, *flags):
    in_process("report", save(tmp_path / "r.csv", rows), "-o", tmp_path / "r.html", *flags).ok()
    return (tmp_path / "r.html").read_text().split("</header>")


@pytest.mark.slow
@pytest.mark.parametrize(("bad_day", "verdict"), [(3, "warn"), (5, "fail")])
def test_a_bad_night_is_drawn_and_named(tmp_path, bad_day, verdict):
    rows = [
        row
        for day in range(1, 6)
        for row in sweep(
            factor=2.5 if day == bad_day else 1,
            run_id=f"r{day}",
            timestamp=f"2026-03-0{day}T02:00:00Z",
            label=str(day),
            hosts=2,
        )
    ]
    first, rest = report_of(tmp_path, rows, "--link-rate", "1gbit")
    assert f"On 2026-03-0{bad_day}, allreduce of 64 MiB on 2 ranks over mpi ran at 40%" in first
    assert f'"verdict {verdict}"' in first and "2026-03-01 to 2026-03-05" in first
    assert 'alt="Day by day"' in rest


def test_training_is_told_in_plain_words_and_is_no_pass(tmp_path):
    explained = replace(training_row(2, 40), step_ms=50.0, compute_ms=20.0, efficiency=0.4)
    first, rest = report_of(tmp_path, [training_row(1, 100), explained])
    assert "NOT JUDGED" in first and "2 workers are slower than 1" in first
    assert "trains at 80.00 img/sec on 2 workers over cpu, 40% of ideal" in first
    assert "waiting cost 60% of it" in first and "step&#39;s time goes" in rest


def test_scaling_has_error_bars_and_the_ideal_line():
    (axes,) = drawn([training_row(1, 100), training_row(4, 75)])
    assert list(axes.lines[0].get_ydata()) == [100, 300]
    assert list(axes.lines[-1].get_ydata()) == [100, 400]
    assert axes.collections[0].get_segments()[1].tolist() == [[4, 292], [4, 308]]


def test_a_report_says_that_a_launch_ended_early(tmp_path):
    path = save(tmp_path / "r.csv", sweep()[:10])
    append_metadata(path, "r1", {"planned_rows": 25})
    in_process("report", path, "-o", tmp_path / "r.html").ok()
    assert "with 10 of its 25 rows" in (tmp_path / "r.html").read_text()


def test_a_report_does_not_overwrite_results(files):
    assert "End the name in .html" in in_process("report", files[0], "-o", files[1]).error()


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([(20, "abcd", 3), (1, "abcd", 10)], "fail"),  # the last by its date, not by its place
        ([(1, "abcd", 3), (2, "abcd", 10)], "pass"),
        ([(1, "abcd", 3), (2, "abc", 10)], "unknown"),
    ],
)
def test_the_verdict_is_of_the_last_links_run(runs, verdict):
    rows = [
        replace(
            row,
            run_id=f"r{day}",
            timestamp=f"2026-03-{day:02}T02:00:00+00:00",
            gb_s=rate if row.src == "d" else 10,
        )
        for day, hosts, rate in runs
        for row in link_rows(hosts)
    ]
    assert verdict_of(report_findings(Results(rows), None)) == verdict


def test_a_fault_that_lasts_does_not_become_the_usual():
    days = [(datetime(2026, 3, day), 12.0 if day < 4 else 3.0) for day in range(1, 9)]
    assert [found.status for found in slow_day_findings([Trend("it", "GB/s", days)])] == [
        "fail"
    ] + ["warn"] * 4


@pytest.mark.parametrize(
    ("speeds", "fails"),
    [
        ("..F...F...", False),
        ("F........F.", False),
        ("FF........", True),
        ("F.F.F.F.F.", True),
    ],
)
def test_a_few_lucky_days_do_not_become_the_usual(speeds, fails):
    rates = [10.0 if speed == "F" else 6.0 for speed in speeds]
    days = [(datetime(2026, 3, day), rate) for day, rate in enumerate(rates, 1)]
    assert (
        "fail" in {found.status for found in slow_day_findings([Trend("it", "GB/s", days)])}
    ) == fails
