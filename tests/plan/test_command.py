"""`plan` from the command line: dry runs, measurements, projections, and the choice of a layout."""

import pytest

from allreduce_bench.plan.command import PlanJob
from tests.support.layout_cases import LLAMA, LLAMA_70B, MIXTRAL, saved_config
from tests.support.results import collective_row, save, sweep
from tests.support.running import bench, hiding, in_process, read_rows, run
from tests.support.threads import job_on_threads
from tests.support.traces import by_kind

pytestmark = pytest.mark.slow

TINY = "--batch-size 2 --sequence-length 16 --dtype float32"
OURS = "--passes 3 --backend tests.support.backends"


@pytest.fixture
def plan(tmp_path, capfd):
    def plan(config, flags):
        (rows := tmp_path / "rows.csv").unlink(missing_ok=True)
        model = saved_config(tmp_path, config)
        finished = in_process("plan", "--model", model, "--csv", rows, *flags.split())
        out, err = capfd.readouterr()  # A job's console writes to the descriptors.
        finished.out, finished.err, finished.rows = out, finished.err + err, read_rows(rows)
        return finished

    return plan


def totals(finished):
    return {row["layout"]: row for row in finished.rows if row["collective"] == "all"}


def test_a_dry_run_lists_calls_and_groups_and_needs_no_mpi(tmp_path):
    flags = f"--layout tp=2,fsdp=2 {TINY} --ranks-per-host 2 --dry-run --csv {tmp_path}/r.csv"
    command = f"python -m allreduce_bench plan --model {saved_config(tmp_path, LLAMA)} {flags}"
    lines = [
        " ".join(line.split()) for line in run(command, hiding("mpi4py")).ok().out.splitlines()
    ]
    rows = read_rows(tmp_path / "r.csv")
    assert by_kind(rows) == {
        ("allreduce", "float32", "2"): (14, 14 * 8192),
        ("allgather", "float32", "2"): (5, 131_328 + 4 * 74_240),
        ("reduce_scatter", "float32", "2"): (3, 131_328 + 2 * 74_240),
        ("all", "", ""): (22, 822_784),
    }
    assert {(row["status"], row["time_us"]) for row in rows} == {("unchecked", "")}
    assert "tp 2 [0, 1] [2, 3] none - no" in lines
    assert "fsdp 2 [0, 2] [1, 3] all (2 hosts a group) - yes" in lines


def test_memory_is_judged_and_what_does_not_fit_is_dropped(plan):
    large = "--ranks 512 --device-memory 80G --activation-checkpointing --dry-run"
    too_large = plan(LLAMA_70B, f"--layout dp=512 {large}")
    assert too_large.code == 1 and "does not fit in 90% of 80 GiB" in too_large.out
    assert "which fits" in plan(LLAMA_70B, f"--layout tp=8,fsdp=64 {large}").ok().out
    listed = plan(LLAMA_70B, large).ok()
    assert "dp=512" not in totals(listed) and "fsdp=512" in totals(listed)
    assert max(int(row["memory_bytes"]) for row in totals(listed).values()) < 72 << 30
    assert "no layout is chosen" in listed.out
    assert "no layout fits" in plan(LLAMA_70B, large.replace("512", "8")).error()


def test_layouts_are_compared_at_the_same_tokens(plan):
    listed = totals(plan(MIXTRAL, f"{TINY} --ranks 4 --global-batch-size 16 --dry-run").ok())
    for layout, batches in {"fsdp=4": 2, "tp=2,ep=2,dp=2": 4, "tp=2,pp=2": 8}.items():
        assert f"micro_batches={batches};" in listed[layout]["parameters"]
    assert float(listed["tp=2,pp=2"]["bubble"]) == pytest.approx(1 / 9, rel=1e-4)


def sweeps(folder, *shapes):
    """Saves sweeps that run at exactly this bus bandwidth, for each (ranks, hosts, GB/s)."""
    rows = [
        collective_row(size, 1 + 2 * (1 - 1 / ranks) * size / gb_s / 1e3, np=ranks, hosts=hosts)
        for ranks, hosts, gb_s in shapes
        for size in (4 << shift for shift in range(0, 27, 2))
    ]
    return f"--from {save(folder / 'sweeps.csv', rows)} --backend mpi"


def test_a_projection_gives_each_group_its_share_of_the_hosts_network(plan, tmp_path):
    source = sweeps(tmp_path, (8, 1, 400), (32, 4, 80))
    finished = plan(LLAMA_70B, f"--layout tp=8,fsdp=64 --tflops 400 {source}").ok()
    assert "PROJECTION" in finished.out and set(finished.column("status")) == {"unchecked"}
    rows = {row["collective"]: row for row in finished.rows}
    gb_s = {
        name: int(row["size_bytes"]) / float(row["time_us"]) / 1e3 for name, row in rows.items()
    }
    assert gb_s["allreduce"] * 2 * 7 / 8 == pytest.approx(400, rel=0.02)
    assert gb_s["allgather"] * 63 / 64 == pytest.approx(80 / 8, rel=0.02)
    # Each rank has an eighth of the layers' work, and all of the head's.
    flops = 6 * 4096 * ((68_451_041_280 + 2 * 80 * 8192 * 4096) / 8 + 128_256 * 8192)
    whole = flops / 400e6 + float(rows["all"]["time_us"])
    assert float(rows["all"]["step_high_us"]) == pytest.approx(whole, rel=1e-3)
    assert float(rows["all"]["step_low_us"]) < whole


def test_a_pipeline_takes_the_time_of_its_slowest_stage(plan, tmp_path):
    source = sweeps(tmp_path, (8, 1, 4000), (16, 2, 10))
    finished = plan(LLAMA_70B, f"--layout pp=4,fsdp=8 {source}").ok()
    (sends,) = (row for row in finished.rows if row["collective"] == "sendrecv")
    assert sends["calls"] == "32"  # The last stage has more bytes, but only one neighbour.


def test_layouts_are_in_the_order_of_their_steps(plan, tmp_path):
    source = sweeps(tmp_path, (8, 1, 250), (16, 2, 10))
    finished = plan(LLAMA_70B, f"--ranks 16 --tflops 100 {source}").ok()
    ends = [(row["step_low_us"], row["step_high_us"]) for row in totals(finished).values()]
    middles = [float(low) + float(high) for low, high in ends]
    assert middles == pytest.approx(sorted(middles), rel=1e-4)
    in_process("report", tmp_path / "rows.csv", "-o", tmp_path / "r.html")
    assert (
        "projected from saved sweeps of allreduce over mpi, " in (tmp_path / "r.html").read_text()
    )


def test_one_hosts_sweep_says_nothing_of_a_network(plan, tmp_path):
    finished = plan(LLAMA_70B, f"--ranks 64 {sweeps(tmp_path, (8, 1, 400))}")
    assert finished.code == 1 and "no network was measured" in finished.out
    assert {row["time_us"] for row in totals(finished).values()} == {""}


def test_a_winner_is_named_only_beyond_the_noise(plan, tmp_path):
    source = f"--ranks 2 --from {save(tmp_path / 's.csv', sweep(latency_us=0.001))}"
    one_layer = LLAMA | {"num_hidden_layers": 1, "num_key_value_heads": 1}
    close = plan(one_layer, f"{source} --dtype bfloat16").ok()
    assert "these 2 layouts is within the noise.\n  fsdp=2\n  dp=2\n" in close.out
    clear = plan(LLAMA, f"{source} --sequence-length 2 --batch-size 1 --plot {tmp_path}/p.svg").ok()
    assert "Least communication, by projection: pp=2\n" in clear.out
    assert "tp=2,sp=2" in (tmp_path / "p.svg").read_text()
    slow = plan(LLAMA, f"{source} --sequence-length 2 --tflops 1e-9").ok()
    assert next(iter(totals(slow))) != "pp=2"  # Its bubble now costs more than it saves.


def test_a_wrong_result_leaves_no_time_and_no_winner(tmp_path):
    flags = f"--model {saved_config(tmp_path, LLAMA)} --layout dp=2 {TINY} {OURS}"
    assert job_on_threads(PlanJob, f"{flags}:Honest").ok().column("status") == ["ok", "ok"]
    finished = job_on_threads(PlanJob, f"{flags}:OneWrongElement")
    assert (finished.code, set(finished.column("status"))) == (1, {"wrong"})
    assert set(finished.column("time_us")) == {""} and "WRONG" in finished.out


def test_more_ranks_are_projected_from_groups_that_cross_hosts_here(tmp_path):
    flags = (
        f"--model {saved_config(tmp_path, LLAMA)} --layout dp=64 {TINY} {OURS}:Honest --ranks 64"
    )
    finished = job_on_threads(PlanJob, flags, "aabb").ok()
    assert "64 ranks on 32 hosts" in finished.out and "PROJECTION" in finished.out
    assert all(finished.column("time_us")) and set(finished.column("status")) == {"unchecked"}
    assert job_on_threads(PlanJob, flags, "aaaa").code == 1


def test_all_layouts_are_measured_on_real_hosts(cluster, tmp_path):
    flags = f"--model {saved_config(tmp_path, MIXTRAL)} {TINY} --skew 3 --passes 1 --tflops 0.01"
    finished = bench(f"plan {flags}", cluster.mpirun(2, 2), hiding("horovod")).ok()
    assert set(finished.column("status")) == {"ok"} and "alltoallv" in finished.column("collective")
    steps = [(row["step_low_us"], row["step_high_us"]) for row in totals(finished).values()]
    assert len(steps) > 20 and all(0 < float(low) <= float(high) for low, high in steps)


def test_fit_says_when_plain_data_parallelism_does_not_fit(tmp_path):
    path, model = save(tmp_path / "s.csv", sweep(hosts=2)), saved_config(tmp_path, LLAMA_70B)
    command = "fit", path, "--model", model, "--compute-ms", 1e9
    out = in_process(*command).ok().out
    assert "DOES NOT FIT" in out and "allreduce-bench plan" in out and "100%" not in out
    assert "DOES NOT FIT" not in in_process(*command, "--device-memory", "2T").ok().out
