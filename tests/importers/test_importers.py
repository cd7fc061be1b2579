import re

import pytest

from allreduce_bench.results.reading import read_results
from tests.support.running import in_process

DEVICES = "".join(f"#  Rank  {n} Group  0 Pid 1{n} on gpu{n // 2} device  0\n" for n in range(4))
NCCL = f"""\
# nThread 1 nGpus 1 minBytes 8 maxBytes 8 step: 2(factor) warmup iters: 5 iters: 20 validation: 1
# Using devices
{DEVICES}#                                        out-of-place                       in-place
#     size   count   type  redop  root    time  algbw  busbw #wrong    time  algbw  busbw #wrong
#      (B)   (elements)                   (us) (GB/s) (GB/s)           (us) (GB/s) (GB/s)
   1000000  250000  float    sum    -1   100.0  10.00  15.00      0   125.0   8.00  12.00      0
   2000000  500000  float    sum    -1   160.0  12.50  18.75      0   200.0  10.00  15.00      0
# Out of bounds values : 0 OK
"""
NCCL_2017 = """\
# Using devices
#   Rank  0 on        box device  0 [0x04] P100
#   Rank  1 on        box device  1 [0x05] P100
#   Rank  2 on        box device  2 [0x06] P100
#                                  out-of-place               in-place
#    bytes        N   type   op    time  algbw  busbw    res    time  algbw  busbw    res
  10000000  2500000  float  sum   2.000   5.00   6.67  0e+00   2.500   4.00   5.33  0e+00
"""
OSU = "# OSU MPI Allgather Latency Test v7.4\n# Size  Avg Latency(us)\n8  2.00\n1024  4.00\n"
HOROVOD = """\
Model: VGG16
Batch size: 8
Number of GPUs: 4
Iter #0: 90.0 img/sec per GPU
Iter #1: 110.0 img/sec per GPU
Img/sec per GPU: 100.0 +-19.6
Total img/sec on 4 GPU(s): 400.0 +-78.4
"""
KUNGFU = 'RESULT: 2.000000 +-0.1 (GiB/s) {"method":"CPU","np":4,"model":"ResNet50","fuse":true}\n'


def each_line(prefix):
    return "".join(prefix + line for line in NCCL.splitlines(keepends=True))


@pytest.mark.parametrize(
    "log",
    [
        NCCL,
        NCCL.replace("#", ""),
        NCCL.replace("\n", "\r\n"),
        each_line("[1,0]<stdout>:"),
        each_line(" 0: "),
        each_line("2025-01-02T03:04:05.678Z "),
        NCCL.replace("sum    -1   160.0", "sum    -1gpu1:7:8 [0] NCCL INFO Launch mode\n   160.0"),
    ],
)
def test_nccl_tests_however_it_was_pasted(imported, log):
    finished = imported(log).ok()
    assert finished.column("busbw_gb_s") == ["15", "12", "18.75", "15"]
    assert finished.column("in_place") == ["false", "true"] * 2
    facts = ("collective", "np", "hosts", "status", "statistic")
    assert [finished.rows[0][name] for name in facts] == ["allreduce", "4", "2", "ok", "mean"]


def test_times_were_once_milliseconds(imported):
    assert imported(NCCL_2017).ok().column("time_us") == ["2000", "2500"]


def test_a_collective_is_inferred_only_if_certain(imported):
    log = (
        NCCL.partition("   1000000")[0]
        + "1000000 62500 float none -1 100.0 10.00 7.50 0 100.0 10.00 7.50 0\n"
    )
    assert "allgather or alltoall" in imported(log).error()
    assert "does not follow" in imported(log, "--collective", "allreduce").error()
    assert imported(log, "--collective", "alltoall").ok().column("collective") == ["alltoall"] * 2


def test_wrong_elements_make_a_wrong_row(imported):
    rows = imported(NCCL.replace("12.00      0", "12.00      9")).ok().rows
    assert (rows[1]["status"], rows[1]["time_us"]) == ("wrong", "")


def test_runs_in_one_file_are_launches_and_a_second_import_adds_none(imported):
    for _ in range(2):
        finished = imported(NCCL * 3).ok()
        assert (len(finished.rows), len(set(finished.column("run_id")))) == (12, 3)


def test_a_failed_run_imports_nothing_and_says_why(imported):
    failed = NCCL.replace("# Out of", "gpu1: Test NCCL failure common.cu:9 'system error'\n#")
    assert "system error" in imported(failed).error()
    finished = imported(failed + NCCL)
    assert (finished.code, len(finished.rows)) == (1, 4)


def test_osu_needs_its_rank_count_and_counts_a_share(imported):
    assert "-np" in imported(OSU).error()
    finished = imported(f"$ mpirun -np 4 ./osu_allgather\n{OSU}").ok()
    assert finished.column("size_bytes") == ["32", "4096"]
    assert finished.rows[1]["busbw_gb_s"] == "0.768"


def test_horovod(imported):
    (row,) = imported(HOROVOD).ok().rows
    columns = ("model", "device", "np", "batch_size", "img_sec", "total_img_sec", "step_ms")
    assert [row[name] for name in columns] == ["VGG16", "gpu", "4", "8", "100", "400", "80"]
    assert "says 2" in imported(HOROVOD, "-np", 2).error()


def test_kungfu(imported):
    (row,) = imported(KUNGFU).ok().rows
    assert (row["size_bytes"], row["fusion"], row["equivalent_gib_s"]) == ("102334368", "all", "2")
    assert float(row["time_us"]) == pytest.approx(12 * 102334368 / 2**31 * 1e6, rel=1e-5)
    assert "size of BERT is unknown" in imported(KUNGFU.replace("ResNet50", "BERT")).error()


def test_other_text_is_refused(imported):
    assert "holds no output" in imported("dear diary\n").error()


@pytest.mark.parametrize(
    ("name", "ranks", "size", "time_us", "status"),
    [
        ("2021_unchecked", "8", "8589934592", "63896", "unchecked"),
        ("2021_tagged", "16", "4294967296", "183834", "ok"),
        ("2026_five_collectives", "10", "17179869184", "632480", "ok"),
    ],
)
def test_real_nccl_logs(imported, real_logs, name, ranks, size, time_us, status):
    path = real_logs / f"nccl_tests_{name}.log"
    rows = imported(path).ok().rows
    last = [row for row in rows if row["collective"] == "allreduce"][-2]
    assert [last[c] for c in ("np", "size_bytes", "time_us", "status")] == [
        ranks,
        size,
        time_us,
        status,
    ]
    table = re.findall(r"(?:^|:) *[1-9]\d* +\d+ +(?:float|double) .*", path.read_text(), re.M)
    printed = [float(line.split()[column]) for line in table for column in (-6, -2)]
    assert [float(row["busbw_gb_s"]) for row in rows] == pytest.approx(printed, abs=0.006, rel=1e-3)
    assert len({row["collective"] for row in rows}) == (5 if "five" in name else 1)


def test_a_real_failed_run(imported, real_logs):
    finished = imported(real_logs / "nccl_tests_2025_failed.log")
    assert "cnode2-016" in finished.error()
    assert finished.rows == []


@pytest.mark.parametrize(("name", "rows", "last"), [("plain", 19, "246.94"), ("full", 21, "155.8")])
def test_real_osu_logs(imported, real_logs, name, rows, last):
    assert "-np" in imported(real_logs / f"osu_7.4_{name}.log").error()
    times = imported(real_logs / f"osu_7.4_{name}.log", "-np", 2).ok().column("time_us")
    assert (len(times), times[-1]) == (rows, last)


def test_a_real_horovod_log(imported, real_logs):
    (row,) = imported(real_logs / "horovod_synthetic.log").ok().rows
    assert (row["img_sec"], row["img_sec_1p96sd"], row["total_img_sec"]) == ("15.8", "3.2", "31.6")


def test_a_table_of_pairs_from_a_spreadsheet(imported):
    table = 'Rack 1\n"Test"; G;NODES;avg_bus_bw_GBs\nsendrecv_perf;4;"gpu[1,3]";13,468\n'
    links = [(row["src"], row["dst"], row["gb_s"]) for row in imported(table).ok().rows]
    assert links == [("gpu1", "gpu3", "13.468"), ("gpu3", "gpu1", "13.468")]
    assert "no row of allreduce" in imported(table, "--collective", "allreduce").error()
    assert "has no row" in imported(table.partition("sendrecv")[0]).error()
    assert "line 3 needs" in imported(table.replace("13,468", "NaN")).error()


def test_a_split_nccl_tests_run_is_of_its_groups(tmp_path):
    ranks = (
        f"#  Rank  {n} Group  {n % 2} Pid 7 on node{n // 2} device {n % 2}\n" for n in range(4)
    )
    figures = "104.9   10.00   10.00      0"
    (tmp_path / "log").write_text(
        f"# nThread 1 nGpus 1\n# Using devices\n{''.join(ranks)}# time (us)\n"
        f"1048576  262144  float  sum  -1  {figures}  {figures}\n"
    )
    flags = ("--collective", "allreduce", "--csv", tmp_path / "r.csv")
    in_process("import", tmp_path / "log", *flags).ok()
    row = read_results([tmp_path / "r.csv"]).rows[0]
    assert (row.np, row.hosts, row.groups, row.group) == (2, 2, 2, None)
