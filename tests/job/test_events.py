"""The road from rank 0 to the files, when we launch."""

import numpy as np
import pytest

from allreduce_bench.job.events import EventSender, RecordReceiver, parse_event
from allreduce_bench.results.recording import Outputs, ResultFiles
from allreduce_bench.results.rows import CollectiveRow
from tests.support.results import sweep
from tests.support.running import read_rows

SECONDS = np.random.default_rng(0).random(2000)


@pytest.fixture
def lines(tmp_path):
    with (tmp_path / "stderr").open("w") as stderr:
        sender = EventSender(stderr.fileno())
    sender.add_rows(sweep())
    sender.add_samples("r1", "case", 1, SECONDS)
    sender.send_exit(0)
    return (tmp_path / "stderr").read_text().splitlines()


def received(lines, folder):
    files = ResultFiles(
        "test", Outputs(samples=folder / "s.csv", label="mine"), CollectiveRow, print
    )
    receiver = RecordReceiver(files)
    for event in filter(None, map(parse_event, lines)):
        if "is_last" in event:  # As for the supervisor, a piece with a garbled key is no piece.
            receiver.add_piece(event["text"], event["is_last"])
        elif event["kind"] == "exit":
            receiver.check_piece_count(event["pieces"])
    receiver.write_samples()
    return receiver, files


def test_rows_and_samples_arrive_whole_behind_a_launchers_tags(lines, tmp_path):
    assert max(map(len, lines)) < 1024 < sum(map(len, lines))
    receiver, files = received([f"[1,0]<stderr>:{line}" for line in lines], tmp_path)
    assert not receiver.has_lost_records
    assert files.rows == sweep(label="mine")
    saved = [float(row["time_us"]) for row in read_rows(tmp_path / "s.csv")]
    assert saved == pytest.approx(SECONDS * 1e6, rel=1e-5)


@pytest.mark.parametrize("damage", [lambda line: "", lambda line: line[:99] + "tag" + line[99:]])
def test_a_lost_or_garbled_line_is_noticed_wherever_it_is(lines, tmp_path, damage):
    for index in range(len(lines) - 1):
        damaged = [*lines[:index], damage(lines[index]), *lines[index + 1 :]]
        assert received(damaged, tmp_path)[0].has_lost_records
