"""Logs of a test that ran on each host or each pair, and prefixes of any kind."""

from itertools import chain, combinations

import pytest

from tests.support.running import in_process

HOSTS = ("wren01", "wren02", "wren03", "login-b")
OSU = """\
# OSU MPI Allreduce Latency Test v7.4
# Size       Avg Latency(us)
4                       {0}.50
8                       {0}.75
"""
IMB = """\
# Benchmarking Allreduce
# #processes = 4
       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
         1024         1000        9.00        99.00        {0}.00
         2048         1000        9.00        99.00        {0}.50
"""


def nccl_run(hosts, us, wrong=0):
    """Two ranks, on one host or on two."""
    lines = ["# Collective test starting: all_reduce_perf"]
    lines += ["# nThread 1 nGpus 1 warmup iters: 5 iters: 20 validation: 1", "# Using devices"]
    lines += [f"#  Rank {r} Group 0 Pid 7{r} on {hosts[r % len(hosts)]} device 0" for r in (0, 1)]
    lines += ["#  size  count  type  redop  root" + "  time  algbw  busbw #wrong" * 2, "# (B) (us)"]
    for size, time in ((4_000_000, us), (8_000_000, 2 * us)):
        figures = f"  {time:.1f}  {size / time / 1e3:.2f}  {size / time / 1e3:.2f}  {wrong}"
        lines.append(f"  {size}  {size // 4}  float  sum  -1{figures * 2}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", ""])


def at_once(logs, prefix):
    """Returns the logs' lines in turn, each after its prefix."""
    turns = zip(
        *([(host, line) for line in log.splitlines()] for host, log in logs.items()), strict=True
    )
    lines = enumerate(chain(*turns), 8)
    return "".join(
        prefix.format(host=host, task=HOSTS.index(host) * 5, n=n) + f"{line}\n"
        for n, (host, line) in lines
    )


PREFIXES = [
    "{host}: ",
    "{task:2}: ",
    "[pod/{host}/main] 2026-03-04T10:11:{n:02}.12{n}Z ",
    "{n:6}\t{host} | ",
    "1772619060.{n} <{host}> ",
    "Mar  4 10:11:{n:02} {host} job[41{task}]: ",
]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_hosts_that_print_at_once_are_untangled(imported, prefix):
    logs = {host: nccl_run([host], 100 * n) for n, host in enumerate(HOSTS, 1)}
    finished = imported("$ pdsh -a all_reduce_perf -g 2\n" + at_once(logs, prefix)).ok()
    found = [(row["host_names"], row["time_us"]) for row in finished.rows[::4]]
    assert found == [(host, str(100 * n)) for n, host in enumerate(HOSTS, 1)]
    assert (len(finished.rows), len(set(finished.column("run_id"))), finished.err) == (16, 4, "")


@pytest.mark.parametrize("log", [OSU, IMB], ids=["OSU", "IMB"])
@pytest.mark.parametrize("prefix", PREFIXES[::2])
def test_so_are_other_tools_tables(imported, log, prefix):
    logs = {host: log.format(10 * n) for n, host in enumerate(HOSTS[:2], 1)}
    rows = imported(at_once(logs, prefix), "-np", 4).ok().rows
    assert [row["time_us"][:2] for row in rows] == ["10", "10", "20", "20"]
    assert rows[0]["run_id"] == rows[1]["run_id"] != rows[2]["run_id"]


@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        (PREFIXES[0], HOSTS[:2]),
        (PREFIXES[1], ("task0", "task5")),
        (PREFIXES[2], ("pod/wren01/main", "pod/wren02/main")),
        *((prefix, HOSTS[:2]) for prefix in PREFIXES[3:]),
        ("10.0.0.1{task}: ", ("10.0.0.10", "10.0.0.15")),
        ("2026-03-1{task} ", ("", "")),
        ("Mar 1{task} 10:11:12 wren01 job[41{task}]: ", ("", "")),
    ],
)
def test_a_run_that_lists_no_hosts_is_named_by_its_prefix(imported, prefix, names):
    logs = (at_once({host: OSU.format(10 * n)}, prefix) for n, host in enumerate(HOSTS[:2], 1))
    rows = imported("$ pdsh -a mpirun -np 4 osu_allreduce\n" + "".join(logs)).ok().rows
    assert tuple(row["host_names"] for row in rows[::2]) == names


@pytest.mark.parametrize(
    "prefix", ["{n:6}\t", "{n}: ", "L{n} ", "[{n:5}.25] ", "#{n} 0.{n} ", *PREFIXES]
)
def test_any_prefix_of_one_run_is_removed(imported, prefix):
    finished = imported(at_once({"wren01": nccl_run(HOSTS[:2], 100)}, prefix)).ok()
    assert (finished.column("time_us"), finished.err) == (["100", "100", "200", "200"], "")


def test_a_host_that_failed_does_not_spoil_the_others(imported):
    failed = nccl_run(["wren02"], 100).splitlines()[:5] + ["wren02: Test NCCL failure a.cu:9"] * 5
    finished = imported(
        at_once({"wren01": nccl_run(["wren01"], 100), "wren02": "\n".join(failed)}, "{host}: ")
    )
    assert (finished.code, finished.column("host_names")) == (1, ["wren01"] * 4)


def test_a_repeated_imb_table_is_another_run(imported):
    rows = (
        imported(IMB.format(40) + IMB.format(41).replace("Allreduce", "Bcast") + IMB.format(10))
        .ok()
        .rows
    )
    assert [row["run_id"] == rows[0]["run_id"] for row in rows] == [True] * 4 + [False] * 2


@pytest.fixture
def saved(tmp_path):
    def saved(name, runs):
        (tmp_path / "log").write_text("".join(runs))
        in_process("import", tmp_path / "log", "--csv", tmp_path / name).ok()
        return tmp_path / name

    return saved


@pytest.mark.parametrize(
    ("times", "code", "told"),
    [
        ({"wren01": 100, "wren02": 99, "wren03": 102, "login-b": 104}, 0, "No regression"),
        ({"wren01": 101, "wren02": 99, "wren03": 130, "login-b": 104}, 1, "on wren03"),
        ({"wren01": 101, "wren02": 99, "login-b": 104}, 1, "on wren03"),
        ({"wren01": 101, "wren02": 99, "wren09": 102, "login-b": 104}, 0, "No regression"),
        ({"wren01": 101, "wren02": 99, "wren09": 400, "login-b": 104}, 1, "on wren09"),
        ({"wren01": 101}, 1, "wren03"),
        ({"wren01": 101, "wren02": 99, "login-b": 104, "wren03": 400}, 1, "4 v 4"),
    ],
    ids=["healthy", "slow", "missing", "replaced", "new and slow", "most missing", "slow and last"],
)
def test_compare_names_a_host(saved, times, code, told):
    old = saved("old.csv", [nccl_run([host], 100 + n / 2) for n, host in enumerate(HOSTS)])
    new = saved("new.csv", [nccl_run([host], us) for host, us in times.items()])
    finished = in_process("compare", old, new)
    assert (finished.code, told in finished.out, "on wren01" in finished.out) == (code, True, False)


@pytest.mark.parametrize("log", [OSU, IMB], ids=["OSU", "IMB"])
@pytest.mark.parametrize("us", [20, 80])
def test_compare_names_a_host_in_other_tools_logs(saved, log, us):
    def survey(times):
        logs = {host: log.format(times.get(host, 20)) for host in HOSTS}
        return ["$ pdsh -a mpirun -np 4 osu_allreduce\n" * (log is OSU), at_once(logs, "{host}: ")]

    old, new = saved("old.csv", survey({"wren01": 21})), saved("new.csv", survey({"wren03": us}))
    finished = in_process("compare", old, new)
    assert (finished.code, "on wren03" in finished.out) == (us == 80, us == 80)


@pytest.mark.parametrize(
    ("us", "wrong", "told"),
    [(101, 0, None), (300, 0, "SLOW NODE: wren02"), (101, 5, "NOT MEASURED: wren02")],
)
def test_links_judges_imported_pairs(saved, us, wrong, told):
    runs = [
        nccl_run(pair, us, wrong) if "wren02" in pair else nccl_run(pair, 100)
        for pair in combinations(HOSTS, 2)
    ]
    finished = in_process("links", "--from", saved("pairs.csv", runs))
    assert finished.code == bool(told) and (told or "wren03") in finished.out


SIX = [f"wren0{n}" for n in range(1, 7)]
DISJOINT = [*zip(SIX[::2], SIX[1::2], strict=True)]
RING = [*zip(SIX, SIX[1:] + SIX[:1], strict=True)]
STAR = [*combinations(SIX, 2)][:5]


@pytest.mark.parametrize(
    ("pairs", "slow", "code", "told"),
    [
        (DISJOINT, None, 0, "3 of the 15 pairs were sampled"),
        (DISJOINT, "wren03", 1, "SLOW LINK: wren03 wren04"),
        (RING, None, 0, "6 of the 15 pairs were sampled"),
        (RING, "wren03", 1, "SLOW NODE: wren03"),
        ([*combinations(SIX, 2)][1:], None, 1, "NOT MEASURED: wren01 wren02"),
        (STAR, "wren03", 1, "SLOW LINK: wren01 wren03"),
    ],
    ids=["disjoint", "disjoint and slow", "ring", "ring and slow", "all but one", "star and slow"],
)
def test_a_survey_need_not_have_every_pair(saved, pairs, slow, code, told):
    runs = [nccl_run(pair, 300 if slow in pair else 100 + n) for n, pair in enumerate(pairs)]
    finished = in_process("links", "--from", saved("pairs.csv", runs))
    assert finished.code == code and told in finished.out
    assert finished.out.count("SLOW") + finished.out.count("NOT MEASURED") == code


def test_a_host_that_is_in_every_pair_needs_a_link_rate(saved):
    path = saved("pairs.csv", [nccl_run(pair, 300 + n) for n, pair in enumerate(STAR)])
    out = in_process("links", "--from", path).out
    assert "wren01 is in every pair" in out and "No slow" not in out
    assert "No slow" in in_process("links", "--from", path, "--link-rate", "100gbit").ok().out
    assert in_process("links", "--from", path, "--link-rate", "320gbit").code == 1


@pytest.mark.parametrize("ran", range(6, 15))
def test_a_loop_over_all_pairs_that_stopped_early_is_no_pass(saved, ran):
    runs = [nccl_run(pair, 100 + n) for n, pair in enumerate(combinations(SIX, 2))]
    finished = in_process("links", "--from", saved("pairs.csv", runs[:ran]))
    assert finished.code == 1 and "NOT MEASURED" in finished.out


@pytest.mark.parametrize("us", [101, 400])
def test_hosts_that_differ_only_in_their_domain_are_told_apart(saved, us):
    def survey(times):
        hosts = {f"n1.rack{rack}": us for rack, us in enumerate(times)}
        return [night(hosts, lambda _, us: nccl_run(["n1"], us))]

    old, new = saved("old.csv", survey([100, 99, 98])), saved("new.csv", survey([100, us, 99]))
    finished = in_process("compare", old, new)
    assert (finished.code, "on n1.rack1" in finished.out) == (us == 400, us == 400)


@pytest.mark.parametrize("domain", [".east", ""])
def test_a_whole_domain_that_is_missing_is_no_pass(saved, domain):
    def survey(hosts):
        times = {host: 100 + n + len(hosts) for n, host in enumerate(hosts)}
        return [night(times, lambda names, us: nccl_run([names[0].partition(".")[0]], us))]

    old = saved("old.csv", survey(["n1.east", "n2.east", "n1.west", "n2.west"]))
    finished = in_process("compare", old, saved("new.csv", survey([f"n1{domain}", f"n2{domain}"])))
    assert finished.code == 1 and "west" in finished.out


@pytest.mark.parametrize(("pairs", "code"), [(RING[1::2], 0), (RING[1:4:2], 1)])
def test_hosts_that_are_paired_anew_must_all_be_there(saved, pairs, code):
    old = saved("old.csv", [nccl_run(pair, 100 + n) for n, pair in enumerate(DISJOINT)])
    new = saved("new.csv", [nccl_run(pair, 99.5 + n) for n, pair in enumerate(pairs)])
    finished = in_process("compare", old, new)
    assert (finished.code, "wren[01,06]" in finished.out) == (code, bool(code))


def test_pairs_of_hosts_that_differ_only_in_their_domain_are_refused(imported):
    log = night({"n1.east": 100, "n1.west": 400}, lambda _, us: nccl_run(["n1", "n2"], us))
    assert "n1.east and n1.west differ only in their domain" in imported(log).error()


def test_a_host_that_a_survey_of_some_pairs_could_not_reach_is_named(imported, tmp_path):
    lost = "ssh: connect to host wren09 port 22: No route to host\n"
    assert imported("".join(nccl_run(pair, 100) for pair in DISJOINT) + lost).code == 1
    judged = in_process("links", "--from", tmp_path / "r.csv")
    assert judged.code == 1 and "NOT MEASURED: wren09 (" in judged.out


def test_a_host_that_hangs_in_its_table_is_named(saved):
    runs = [nccl_run([host], 100 + n) for n, host in enumerate(HOSTS)]
    old = saved("old.csv", runs)
    new = saved("new.csv", [*runs[:2], runs[2].partition("  8000000")[0], runs[3]])
    finished = in_process("compare", old, new)
    assert finished.code == 1 and "on wren03 at 7.629 MiB" in finished.out


@pytest.mark.parametrize(
    "failed",
    [
        lambda pair: "ssh: connect to host wren02 port 22: No route to host\n",
        lambda pair: (
            nccl_run(pair, 1).partition("#  size")[0] + "wren02: Test NCCL failure a.cu:9\n"
        ),
    ],
    ids=["unreachable", "failed"],
)
def test_a_host_that_fails_every_pair_cannot_pass(imported, tmp_path, failed):
    runs = (
        failed(pair) if "wren02" in pair else nccl_run(pair, 100) for pair in combinations(HOSTS, 2)
    )
    finished = imported("".join(runs))
    assert finished.code == 1 and "wren02" in finished.err
    judged = in_process("links", "--from", tmp_path / "r.csv")
    assert judged.code == 1 and "NOT MEASURED: wren02" in judged.out


def test_a_table_under_only_its_command(imported):
    table = nccl_run(HOSTS, 100).split("device 0\n")[-1]
    for command in (
        "mpirun -n 2 all_reduce_perf -g 1",
        "mpirun -n 1 ./all_reduce_perf -g 2",
        "all_reduce_perf -g 2",
    ):
        assert set(imported(f"$ {command}\n{table}").ok().column("np")) == {"2"}


def test_an_alltoall_in_place_is_never_checked(imported):
    log = """\
$ alltoall_perf -g 2
#  size  count  type  redop  time  algbw  busbw  error  time  algbw  busbw  error
 8000000  1000000  float  100.0  80.00  40.00  0e+00  100.0  80.00  40.00  1e+00
# Out of bounds values : 0 OK
"""
    assert imported(log).ok().column("status") == ["ok", "unchecked"]


def night(times, log=nccl_run):
    logs = {host: log([host], us).splitlines() for host, us in times.items()}
    return "".join(f"{host}: {line}\n" for host, lines in logs.items() for line in lines)


HEALTHY = dict.fromkeys(HOSTS, 100)
OTHERS = {host: 101 for host in HOSTS if host != "wren03"}


@pytest.mark.parametrize(
    ("last_night", "code"),
    [
        (night(OTHERS | {"wren03": 102}), 0),
        (night({"wren09": 101} | OTHERS | {"wren03": 102}), 0),
        (night(OTHERS), 1),
        (night(OTHERS | {"wren03": 160}), 1),
        (night(OTHERS) + "wren03: ssh: connect to host wren03 port 22: No route to host\n", 1),
        (night(OTHERS) + night({"wren03": 99}).partition("wren03:   8000000")[0], 1),
    ],
    ids=["healthy", "a new host", "absent", "slow", "unreachable", "hung"],
)
def test_earlier_nights_do_not_hide_the_last(saved, imported, tmp_path, last_night, code):
    old = saved("old.csv", [night(HEALTHY)])
    imported("".join(night(dict.fromkeys(HOSTS, 97 + n)) for n in range(6)) + last_night)
    finished = in_process("compare", old, tmp_path / "r.csv")
    assert (finished.code, "wren03" in finished.out) == (code, bool(code))


@pytest.mark.parametrize(
    ("ending", "told"),
    [
        ("wren09: Test CUDA failure common.cu:941\n", "wren09"),
        (nccl_run(SIX, 1).partition("# Using")[0] + "wren09: Test NCCL failure a.cu:9\n", "wren09"),
        (nccl_run(SIX, 1).partition("# Using")[0], "unnamed-host"),
        (nccl_run(DISJOINT[0], 100).partition("  8000000")[0], "wren01 wren02"),
    ],
    ids=["before its banner", "before its ranks", "hung before its ranks", "hung the second time"],
)
def test_a_pair_that_did_not_finish_is_no_pass(imported, tmp_path, ending, told):
    imported("".join(nccl_run(pair, 101 + n) for n, pair in enumerate(DISJOINT)) + ending)
    judged = in_process("links", "--from", tmp_path / "r.csv")
    assert judged.code == 1 and judged.out.count("NOT MEASURED") == 1
    assert f"NOT MEASURED: {told} (" in judged.out


def test_a_host_whose_header_was_cut_off_is_named(imported):
    log = night(dict.fromkeys(HOSTS[:3], 10), lambda _, us: OSU.format(us)).split("\n", 2)[2]
    finished = imported(log, "-np", 4)
    assert finished.code == 1 and "on wren01:" in finished.err
    assert finished.column("host_names") == [*["wren02"] * 2, *["wren03"] * 2, "wren01"]


def test_a_slow_run_without_a_name_is_not_pooled_away(saved):
    command = "$ mpirun -np 4 osu_allreduce\n"
    old = saved("old.csv", [command, night(HEALTHY, lambda _, us: OSU.format(us))])
    new = saved("new.csv", [command + OSU.format(us) for us in (99, 100, 400, 101)])
    finished = in_process("compare", old, new)
    assert finished.code == 1 and " in run r" in finished.out


def test_a_report_names_the_slow_host_of_imported_pairs(saved, tmp_path):
    runs = [nccl_run(pair, 300 if "wren02" in pair else 100) for pair in combinations(HOSTS, 2)]
    page = tmp_path / "r.html"
    in_process("report", saved("pairs.csv", runs), "--link-rate", "100gbit", "-o", page).ok()
    assert "wren02 is slow with most other hosts" in page.read_text()
