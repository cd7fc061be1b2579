import pytest

from allreduce_bench.cli.main import COMMANDS
from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.commands.nccl_tests import translate_nccl_tests_flags
from model_bench.cli import main as model_bench
from tests.released.surface import parser_of
from tests.support.running import STAND_IN_GPU, bench, in_process, mpirun
from tests.support.threads import job_on_threads, parsed


def ours(flags):
    return vars(translate_nccl_tests_flags(parsed(Measure, flags)))


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        (
            "-b 8 -e 128M -f 2 -g 1 -n 20 -w 5 -d half -o sum -c 1",
            {"sizes": "8:128M:x2", "gpus": 1, "warmup_steps": 1, "dtype": "float16"}
            | {"timing": "pipelined", "pipelined_calls": 20, "steps": None, "is_pasted": True},
        ),
        ("-b8 -e1G -f4 -g8 -n100", {"sizes": "8:1G:x4", "gpus": 8, "pipelined_calls": 100}),
        ("-b 8 -n 100 -w 5 -z 1", {"timing": "isolated", "steps": 100, "warmup_steps": 5}),
        ("-g 8 -G 10 -R 2", {"is_pasted": True, "graph_launches": 10, "register": "symmetric"}),
        ("-g 8 --sizes 1K -n 4", {"is_pasted": False, "timing": "isolated", "steps": 4}),
        ("-b 1M -e 4M -i 1M -z 0", {"sizes": "1M:4M:+1M", "timing": "pipelined"}),
        ("-b 1M -e 4M -i 1M -f 2 -z 1", {"sizes": "1M:4M:x2", "timing": "isolated"}),
        ("-b 0 -e 4M -f 1", {"sizes": "1M:4M:+1M"}),
        ("-b 0 -e 4M -f 2 -o max -T 60", {"sizes": "4:4M:x2", "op": "max", "timeout": 60}),
        (
            "--minbytes 8 --iters 7 --op all -t 1 -r 0 -G 0",
            {"op": "sum,prod,min,max,avg", "pipelined_calls": 7, "graph_launches": 0},
        ),
        ("-np 4", {"np": [4], "steps": None, "sizes": None}),
    ],
)
def test_what_a_pasted_command_means(flags, wanted):
    assert {name: ours(flags)[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-n 1000", "Write --steps 1000 or -np 1000"),
        ("-g 1 -t 8", "-t 8 is not supported. Each GPU gets its own process, so use -g"),
        ("-b 8 -G 10 --backend mpi", "apply to the nccl backend"),
        ("--graph --rotate", "Drop --rotate"),
        ("--register symetric", "Did you mean symmetric?"),
        ("-R 1 --register symmetric", "--register and -R set the same option"),
        ("-b 8 -z 2", "The nearest is -z 1"),
        ("-b 8 -d uint32", "The nearest is -d int32"),
        ("-b 8 -o mulsum", "The nearest is -o avg"),
        ("-b 0 -e 0", "--collective barrier"),
        ("-b 8 -z 1 -n 5 --steps 6", "--steps and -n set the same option"),
        ("-b 8 -z 0 --timing isolated", "--timing and -z set the same option"),
        ("-b 128M", "is above -e 64M. Raise -e"),
        ("-b 8 -i 0", "-i 0 would"),
        ("-b 8 --sizes 4", "set the same option"),
        ("--back mpi", "unrecognized arguments: --back"),
    ],
)
def test_what_is_refused(flags, message):
    assert message in in_process(*flags.split()).error()


@pytest.mark.parametrize("flags", ["-n 4", "-n", "-n4"])
@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_takes_n_for_np(name, flags):
    has_np = "-np" in parser_of(COMMANDS[name]).format_help()
    assert (
        "For the number of ranks, write -np" in in_process(name, *flags.split()).error()
    ) == has_np


def test_model_bench_takes_no_flag_by_its_prefix():
    assert "write -np" in in_process("-n", "1000", entry=model_bench).error()


def test_a_gate_does_not_pass_on_the_cpu_when_gpus_were_asked_for():
    flags = "-b 1K -e 3K -i 1K -g 1 -n 2"
    assert "the nccl backend cannot run" in job_on_threads(Measure, flags).error()
    on_the_cpu = "--backend tests.support.backends:Honest --min-busbw 1e-9"
    finished = job_on_threads(Measure, f"{flags} {on_the_cpu}")
    assert finished.column("size_bytes") == ["1024", "1024", "2048", "2048", "3072", "3072"]
    assert finished.code == 1 and "-g asks for GPUs" in finished.err


@pytest.mark.slow
def test_a_rank_for_each_gpu():
    flags = "-b 8 -e 32 -f 2 -g 3 -n 4 -w 1 -d half -o sum -c 1"
    rows = bench(flags, env=STAND_IN_GPU).ok().rows
    found = {
        (row["backend"], row["np"], row["timing"], row["dtype"], row["status"]) for row in rows
    }
    assert found == {("nccl", "3", "pipelined", "float16", "ok")}
    assert [row["in_place"] for row in rows] == ["false", "true"] * 3
    assert {"calls=4", "rotate=nccl-tests"} <= set(rows[0]["parameters"].split(";"))
    assert "3 times as many, and pass -g 1" in bench(flags, mpirun(2), STAND_IN_GPU).error()
