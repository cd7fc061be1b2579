import json
import os
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest
from matplotlib.figure import Figure

from allreduce_bench.analysis.plots import panels
from allreduce_bench.results.metadata import append_metadata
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
PROBE = """<iframe src="report.html" width="1200" onload="
    const page = this.contentDocument;
    document.body.textContent = JSON.stringify({
        headings: [...page.querySelectorAll('h2')].map(h => h.textContent),
        widths: [...page.images].map(image => image.naturalWidth),
        sources: [...page.querySelectorAll('[src],[href]')].map(e => (e.src || e.href).slice(0, 5)),
        scripts: page.scripts.length,
        findings: page.querySelector('ul').textContent,
    })"></iframe>"""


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
    in_process("report", *files, "-o", tmp_path / "report.html").ok()
    (tmp_path / "probe.html").write_text(PROBE)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom "
        f"--user-data-dir={tmp_path}/profile" + " --no-sandbox" * (os.geteuid() == 0)
    )
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = ["chromium", *flags.split(), offline, (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    page = json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert page["headings"] == ["Findings", "Plots", "Tables", "Cost model", "Environment"]
    assert len(page["widths"]) == 4 and min(page["widths"]) > 500
    assert (set(page["sources"]), page["scripts"]) == ({"data:"}, 0)
    for finding in ("Wrong result", f"SLOW NODE: {MARKUP}", "75% of ideal scaling"):
        assert finding in page["findings"]


@pytest.mark.parametrize(("kind", "start"), [("png", b"\x89PNG"), ("SVG", b"<?xml")])
def test_plot_draws_every_kind_of_result(files, tmp_path, kind, start):
    finished = in_process("plot", *files, "-o", tmp_path / f"p.{kind}").ok()
    assert (tmp_path / f"p.{kind}").read_bytes().startswith(start)
    assert "1 rows with a wrong result are not drawn" in finished.err


def drawn(rows):
    place = Figure().subfigures()
    next(panels(rows)).draw(place)
    return place.axes


def test_a_sweep_has_a_line_per_case_on_log_axes():
    rows = sweep() + sweep(factor=2, backend="cpu") + sweep(factor=3, dtype="int8")
    latency, rate = drawn(rows)
    assert {axes.get_xscale() for axes in (latency, rate)} == {latency.get_yscale()} == {"log"}
    assert [line.get_ydata()[0] for line in latency.lines] == pytest.approx([2.001, 4.002, 6.003])
    assert list(rate.lines[0].get_ydata()) == [row.equivalent_gib_s for row in rows[:25]]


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
