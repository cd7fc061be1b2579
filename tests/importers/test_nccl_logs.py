import json

import pytest

from tests.support.logs import facts, launches, log, without

FIGURES = "collective np hosts dtype size_bytes time_us busbw_gb_s status"
USUAL = "allreduce 4 2 float32 8388608 900 13.981 ok"
SUITE = log("nccl_suite_with_gather")
PLAIN = SUITE.partition("\n\n")[0] + "\n"
(ROW,) = (line for line in PLAIN.splitlines(keepends=True) if "float" in line)
ALONE = without(PLAIN, "Rank  1", "Rank  2", "Rank  3", "Collective").replace("13.98", " 0.00")


@pytest.mark.parametrize(
    ("name", "column", "cell"),
    [
        ("nccl_blocking", "timing", "isolated"),
        ("nccl_per_iteration", "time_min_us", "880"),
        ("nccl_per_iteration", "time_p99_us", "990"),
        ("nccl_prepend_tuning", "timing", "pipelined"),
        ("nccl_json", "steps", "20"),
        ("rccl_algo_columns", "algorithm", "TREE"),
        ("rccl_algo_columns", "backend", "rccl"),
    ],
)
def test_one_result_in_many_forms(imported, name, column, cell):
    finished = imported(log(name)).ok()
    assert facts(finished, f"{FIGURES} in_place") == [f"{USUAL} false", f"{USUAL} true"]
    assert (finished.column(column), finished.err) == ([cell] * 2, "")


@pytest.mark.parametrize(
    "changes",
    [
        [
            ("busbw #wrong", "busbw sidebw #wrong"),
            ("13.98 ", "13.98 55.5 "),
            ("15.73 ", "15.73 5 "),
        ],
        [("#wrong\n", "#wrong timestamp\n"), ("0\n# Out", "0  2026-01-02 03:04:05\n# Out")],
        [("#       size", "# timestamp size"), ("\n     8388", "\n2026-01-02 03:04:05   8388")],
        [("\n", "\npod-0 | ")],
        [("13.98      0    900", "13.98      0\nwren02:7:7 [1] net.cc:9 NCCL WARN slow\n  900")],
        [("0    900", "0other-host:7:7 [1] NCCL INFO Channel 00\n    900")],
        [("-1    900", "-1[0]     900")],
        [("\n#", "\n[03:04:05] #"), ("\n     8388", "\n[03:04:06]  8388")],
        [("\n#", "\nJan  2 03:04:05 #"), ("\n     8388", "\nJan  2 03:04:06  8388")],
        [(ROW, f"| {' | '.join(ROW.split())} |\n")],
    ],
)
def test_columns_and_noise_that_no_pattern_foresaw(imported, changes):
    finished = imported(log("nccl_suite_with_gather", *changes), "-np", 4).ok()
    assert facts(finished, FIGURES)[:2] == [USUAL] * 2


def test_a_count_of_wrong_elements_may_have_an_exponent(imported):
    finished = imported(log("nccl_wrong_exponent")).ok()
    assert facts(finished, "np status time_us") == ["4 wrong -"] * 4
    assert "cut short" in finished.err


def test_a_failed_footer_refuses_the_run(imported):
    failed = log("nccl_wrong_exponent") + "# Out of bounds values : 4 FAILED\n"
    assert "4 FAILED" in imported(failed).error()


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ("3e+00", "wrong"),
        ("4e-05", "wrong"),
        ("3e-05", "ok"),
        ("nan", "wrong"),
        ("1e-07*", "wrong"),
    ],
)
def test_an_old_error_is_held_to_the_tools_limit(imported, error, status):
    finished = imported(log("nccl_old_error_large", ("3e+00", error))).ok()
    assert facts(finished, "np hosts time_us busbw_gb_s status")[0] == "4 1 500 12.5829 ok"
    assert finished.column("status")[2:] == [status] * 2


def test_an_integer_may_have_no_error(imported):
    finished = imported(log("nccl_old_error_large", ("float", "int32"), ("3e+00", "0e+00"))).ok()
    assert finished.column("status") == ["wrong", "wrong", "ok", "ok"]


@pytest.mark.parametrize(
    "text",
    [
        log("nccl_cputime"),
        log("nccl_json", ('"time"', '"cpu_time"')),
        "$ all_reduce_perf -C 1\n" + without(log("nccl_cputime"), "cputime"),
    ],
)
def test_cpu_time_is_no_latency(imported, text):
    finished = imported(text)
    assert "cputime (-C 1)" in finished.error()
    assert finished.rows == []


def test_settings_that_change_the_time_part_the_runs(imported):
    texts = [log("nccl_blocking"), PLAIN, PLAIN.replace("graph: 0", "graph: 5")]
    finished = imported("".join([*texts, "$ all_reduce_perf -a 3\n", PLAIN])).ok()
    assert facts(finished, "parameters time_mean_us")[::2] == [
        "blocking=1 900",
        "- 900",
        "graph=5 900",
        "average=3 -",
    ]
    assert "barrier" in finished.rows[0]["note"]


@pytest.mark.parametrize(
    ("flags", "parameters"),
    [
        ("-R 0 -V 16", ""),
        ("--local_register=2 -D1 -x 0", "cta_policy=0;device_implementation=1;local_register=2"),
    ],
)
def test_flags_that_only_the_command_line_shows(imported, flags, parameters):
    finished = imported(f"$ all_reduce_perf {flags}\n{PLAIN}").ok()
    assert finished.column("parameters") == [parameters] * 2


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("nccl_rank_list_cut", "allreduce 4 - float32 8388608 900 13.981 ok"),
        ("nccl_rank_list_cut_broadcast", "broadcast 4 - float32 8388608 900 9.32068 ok"),
    ],
)
def test_a_cut_list_of_ranks(imported, name, row):
    assert "with -np" in imported(log(name)).error()
    assert "with -np" in imported(without(log(name), "...")).error()
    assert "with -np" in imported(log(name, ("nGpus 4", "nGpus 1"))).error()
    assert "each process had 4 GPUs" in imported(log(name), "-np", 2).error()
    assert facts(imported(log(name), "-np", 4).ok(), FIGURES) == [row] * 2


def test_the_rates_show_that_a_list_lost_its_end(imported):
    text = without(PLAIN, "Rank  2", "Rank  3")
    assert "on 2 ranks. Give the true number with -np" in imported(text).error()
    assert facts(imported(text, "-np", 4).ok(), "np hosts") == ["4 -"] * 2


def test_a_list_may_lose_its_middle(imported):
    text = without(PLAIN, "Rank  1", "Rank  2")
    assert facts(imported(text).ok(), "np hosts") == ["4 -"] * 2


def test_the_launcher_counts_processes(imported):
    text = "mpirun -np 2 \\\n  ./all_reduce_perf -n 20 -g 2\n" + without(PLAIN, "Rank")
    assert imported(text.replace("nGpus 1", "nGpus 2")).ok().column("np") == ["4"] * 2


@pytest.mark.parametrize("flags", [(), ("-np", 4), ("-np", 8)])
def test_split_groups(imported, flags):
    finished = imported(log("nccl_split_groups"), *flags).ok()
    assert facts(finished, f"{FIGURES} groups") == [f"{USUAL.replace('4 2', '4 4')} 2"] * 2
    assert "2 groups ran at once" in finished.rows[0]["note"]


def test_split_groups_need_their_whole_list(imported):
    assert "list of ranks is cut" in imported(without(log("nccl_split_groups"), "Rank  2")).error()


@pytest.mark.parametrize("dropped", ["nothing", "Avg bus", "(us)"])
def test_two_tables_are_two_runs(imported, dropped):
    finished = imported(without(log("nccl_two_tables_one_run"), dropped), "-np", 4).ok()
    assert facts(finished, "time_us busbw_gb_s status")[::2] == [
        *("2000 3.14573 ok", "4000 3.14573 ok"),
        *("400 15.7286 ok", "800 15.7286 ok"),
    ]
    assert (launches(finished), set(finished.column("collective"))) == (2, {"allreduce"})


@pytest.mark.parametrize("flags", [(), ("-np", 2)])
@pytest.mark.parametrize(
    "text",
    [
        log("nccl_every_process_rank_0"),
        without(log("nccl_every_process_rank_0"), "mpirun"),
        "$ srun -n 2 all_reduce_perf\n" + ALONE + ALONE.replace("wren01", "wren02"),
    ],
)
def test_processes_that_each_ran_alone(imported, text, flags):
    finished = imported(text, *flags)
    assert "every process was rank 0" in finished.error()
    assert finished.rows == []


def test_one_rank_is_not_taken_for_two(imported):
    assert "rank 0" in imported(ALONE, "-np", 2, "--collective", "allreduce").error()
    assert imported(ALONE, "--collective", "allreduce").ok().column("np") == ["1"] * 2


def test_a_run_that_hung_is_not_mixed_with_the_next(imported):
    finished = imported(PLAIN.partition(ROW)[0].replace("Pid    5", "Pid    7") + PLAIN)
    assert (finished.code, facts(finished, FIGURES)) == (1, [USUAL] * 2)
    assert "before it printed a row" in finished.err


def test_a_suite(imported):
    finished = imported(SUITE).ok()
    assert facts(finished, FIGURES)[::2] == [USUAL, "gather 4 2 float32 8388608 400 15.7286 ok"]


def test_a_test_that_we_lack_loses_only_itself(imported):
    finished = imported(SUITE.replace("gather_perf", "hypercube_perf")).ok()
    assert facts(finished, FIGURES) == [USUAL] * 2
    assert "hypercube_perf was left out" in finished.err


@pytest.mark.parametrize(("count", "traffic"), [("524288", "by-distance"), ("0", "matrix")])
def test_an_alltoallv_is_kept_apart_from_ours_by_its_traffic(imported, count, traffic):
    row = f"8388608 {count} float none -1 400.0 20.97 15.73 0 400.0 20.97 15.73 N/A\n"
    finished = imported(PLAIN.replace(ROW, row).replace("all_reduce", "alltoallv")).ok()
    assert facts(finished, f"{FIGURES} traffic")[0] == (
        f"alltoallv 4 2 float32 8388608 400 15.7286 ok {traffic}"
    )


def test_a_flag_does_not_overrule_the_log(imported):
    assert "as allreduce" in imported(PLAIN, "--collective", "sendrecv").error()
    assert "as 4" in imported(PLAIN, "-np", 8).error()


def test_an_old_alltoall_has_a_blank_redop_and_no_check_in_place(imported):
    row = "8388608 524288 float   400.0 20.97 15.73 0e+00 400.0 20.97 15.73 N/A\n"
    finished = imported(without(log("nccl_old_error_large"), "float") + row).ok()
    assert facts(finished, "collective status") == ["alltoall ok", "alltoall unchecked"]


def test_rccls_fp8(imported):
    assert facts(imported(log("rccl_all_types")).ok(), FIGURES)[::2] == [
        USUAL,
        "allreduce 4 2 f8e4m3 8388608 950 13.2452 ok",
    ]


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        ("# rccl-tests version 2.17.9-develop:0000000 rccl-headers=22803\n" + PLAIN, "rccl"),
        (PLAIN.replace("Example GPU", "AMD Instinct MI250X"), "rccl"),
        (log("nccl_json", ("Example GPU", "AMD Instinct MI300X")), "rccl"),
        (PLAIN + "Model name: AMD EPYC\nAMD EPYC 7763\n", "nccl"),
    ],
)
def test_rccl_is_known_by_its_banner_or_its_gpus(imported, text, backend):
    assert imported(text).ok().column("backend") == [backend] * 2


def test_rccls_old_name_for_bfloat16(imported):
    changes = [("float", "bf16"), ("2097152", "4194304"), ("1048576", "2097152")]
    finished = imported(log("nccl_old_error_large", *changes, ("3e+00", "2e-02"))).ok()
    assert facts(finished, "dtype status") == ["bfloat16 ok"] * 4


@pytest.mark.parametrize(
    "command",
    [
        "mpirun -np 4 ./run_nccl_perf -b 8",
        "sbatch -J gpu_perf -N 2 job.sh",
        "mpirun -np 4 ./all_reduce_perf 2>&1 | tee -a broadcast_perf",
    ],
)
def test_a_job_or_its_file_is_not_taken_for_the_test(imported, command):
    finished = imported(f"$ {command}\n" + without(PLAIN, "Collective")).ok()
    assert facts(finished, FIGURES) == [USUAL] * 2


def test_settings_that_only_the_command_shows(imported):
    finished = imported("$ all_reduce_perf -z 1 -G 5 -m 1\n" + ROW, "-np", 4).ok()
    assert facts(finished, "timing parameters") == ["isolated blocking=1;graph=5"] * 2


def test_a_failure_after_a_clean_footer_loses_no_row(imported):
    finished = imported(PLAIN + "wren01: Test CUDA failure common.cu:9 'no device'\n")
    assert (finished.code, facts(finished, FIGURES)) == (1, [USUAL] * 2)
    assert "no device" in finished.err


def test_a_table_of_one_placement(imported):
    finished = imported(log("rccl_in_place_only")).ok()
    assert facts(finished, "collective np in_place size_bytes time_us busbw_gb_s status") == [
        "allreduce 4 true 4194304 500 12.5829 ok",
        "allreduce 4 true 8388608 900 13.981 ok",
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROW.replace("float", "f4e2m1"), "f4e2m1 is unknown"),
        (ROW[:70] + "\n", "cells, not 13"),
        (ROW.replace("900.0", "nan"), "not a number"),
        (ROW.replace("900.0", "0.00"), "printed as 0"),
        (ROW.replace("8388608", "8.39E+06"), "does not start with a size"),
        ("wren02: " + ROW, "prefix"),
        ("0 0 float sum -1 9.0 0.00 0.00 0 9.0 0.00 0.00 0\n", "0 bytes"),
    ],
)
def test_a_row_that_is_left_out_is_named(imported, row, cause):
    finished = imported(PLAIN.replace(ROW, ROW + row)).ok()
    assert facts(finished, FIGURES) == [USUAL] * 2
    assert cause in finished.err


def document():
    return json.loads(log("nccl_json"))


def test_json_lists_one_device_for_each_process(imported):
    saved = document()
    saved["config"] |= {"ngpus": 2, "devices": saved["config"]["devices"][::2]}
    assert facts(imported(json.dumps(saved, indent=2)).ok(), FIGURES) == [USUAL] * 2


def test_json_in_another_order_and_without_a_host(imported):
    saved = dict(reversed(document().items()))
    saved["config"]["devices"][0]["hostname"] = None
    assert facts(imported(json.dumps(saved)).ok(), "np hosts time_us") == ["4 - 900"] * 2


def test_json_keeps_the_checks(imported):
    saved = document()
    saved["results"][0]["out_of_place"]["nwrong"] = 3.0
    saved["results"][0]["in_place"]["nwrong"] = None
    assert "not okay" in imported(log("nccl_json", ('"okay":"true"', '"okay":"false"'))).error()
    del saved["out_of_bounds"]
    finished = imported(json.dumps(saved)).ok()
    assert finished.column("status") == ["wrong", "unchecked"]
    assert "cut short" in finished.err


@pytest.mark.parametrize(
    ("change", "code"),
    [(("", ""), 0), ((',"end_time":"2026-01-02 03:04:09"}', ""), 2), (('"config"', '"other"'), 2)],
)
def test_the_environment_in_json_goes_nowhere(imported, tmp_path, change, code):
    finished = imported(log("nccl_json", ("LANG=C", "NCCL_TOKEN=RESULT: 1 hunter2"), change))
    written = "".join(path.read_text() for path in tmp_path.glob("r.csv*"))
    assert finished.code == code
    assert "hunter2" not in finished.out + finished.err + written


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_cut_json_loses_only_itself(imported, indent):
    cut = json.dumps(document() | {"env": ["A=RESULT: 1.5"]}, indent=indent)[:700]
    another_run = log("nccl_json", ("900.0", "899.9"), ("13.981013", "13.982567"))
    finished = imported(f"{cut}\n{PLAIN}{another_run}")
    assert (finished.code, launches(finished), finished.err.count("\n")) == (1, 2, 1)


def test_another_programs_json_is_no_failed_run(imported):
    assert launches(imported('{"version": 1}\n' + log("nccl_json")).ok()) == 1


def test_json_beside_other_output(imported):
    assert launches(imported(log("nccl_json") * 2 + log("osu_nccl")).ok()) == 3
