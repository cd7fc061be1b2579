import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from model_bench.elastic import PolledSize
from tests.support.running import finish, ranks_of, read_rows, started

QUICK = "--batch-size 4 --num-warmup-batches 1 --num-batches-per-iter 2 --optimizer adam"


@pytest.mark.slow
def test_a_file_sets_the_size_and_a_spare_rank_sleeps(tmp_path):
    size = tmp_path / "size"
    size.write_text("2\n")
    flags = f"--model tests.support.models:slow_on_rank_1 {QUICK} --num-iters 14"
    command = f"python -m model_bench -np 3 {flags} --resize-from {size} --csv {tmp_path}/r.csv"
    with started(command) as process:
        next(line for line in process.stdout if line.startswith("Iter #0"))
        spare = ranks_of(process)[2]
        before = sum(spare.cpu_times()[:2])
        size.write_text("lots")
        time.sleep(1.5)
        assert sum(spare.cpu_times()[:2]) - before < 0.4
        size.write_text("3")
        assert "so the number of workers stays 2" in finish(process).ok().err
    assert [row["np"] for row in read_rows(tmp_path / "r.csv")] == ["2", "3"]


@pytest.mark.parametrize(
    ("answer", "size"),
    [("3\n", 3), ("0", 2), ("5", 2), ("2.5", 2), ("true", 2), ("", 2), (None, 2)],
)
def test_a_url_and_its_bad_answers(tmp_path, answer, size):
    if answer is not None:
        (tmp_path / "size").write_text(answer)
    warnings = []
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        poll = PolledSize(f"http://127.0.0.1:{server.server_port}/size", 4, warnings.append)
        sizes = [poll.wanted_size(2) for _ in range(2)]
        server.shutdown()
    assert (sizes, len(warnings)) == ([size] * 2, int(size == 2))
