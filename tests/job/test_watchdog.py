"""The watchdog's decisions, on a clock that the test moves. test_faults.py has the real faults."""

from uuid import uuid4

import pytest

from allreduce_bench.job.roll_call import LocalRollCall
from allreduce_bench.job.watchdog import Watchdog
from allreduce_bench.world.progress import Clock, Progress
from tests.support.threads import KeptConsole


class Ended(Exception):
    pass


class Job:
    """Three ranks, of which rank 0 looks. While it waits, those that are not stopped answer."""

    def __init__(self, timeout=10, stopped=(), connected=True):
        self.time, self.console, secret = 0.0, KeptConsole(), uuid4().hex
        self.ranks = [Progress(clock=Clock(lambda: self.time, self.sleep)) for _ in range(3)]
        calls = [LocalRollCall(rank, 3, self.ranks[rank], secret) for rank in range(3)]
        self._answering = [call for call in calls[1:] if call.rank not in stopped]
        self.watchdog = Watchdog(0, timeout, self.ranks[0], self.console)
        self.watchdog.end_job = self.end
        if connected:
            self.watchdog.use_roll_call(calls[0], ["a", "a", "b"])
        for progress in self.ranks:
            progress.enter("timing", "the case")

    def sleep(self, seconds):
        self.time += seconds
        for call in self._answering:
            call.answer_calls()

    def end(self):
        raise Ended

    def message_after(self, seconds):
        self.time += seconds
        try:
            self.watchdog.check_progress()
        except Ended:
            return self.console.err
        return None


@pytest.fixture(autouse=True)
def messages_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_a_silent_rank_is_named_only_once_the_time_is_up():
    job = Job(stopped=[2])
    assert job.message_after(9) is None
    assert "of the case: rank 2 on b did not arrive, and did not answer" in job.message_after(2)


def test_a_rank_that_is_behind_is_named_with_its_phase():
    job = Job()
    job.ranks[1].enter("checking")
    for rank in (0, 2):
        job.ranks[rank].count_arrival()
    assert "rank 1 on a did not arrive, and is still in checking" in job.message_after(11)


def test_when_all_arrived_the_network_is_suspected():
    assert "every rank" in Job().message_after(11)


def test_a_rank_that_waits_while_others_work_ends_nothing():
    job = Job()
    job.time += 50
    job.ranks[1].heartbeat()
    assert job.message_after(1) is None


def test_a_slow_phase_outlasts_a_short_timeout():
    job = Job(stopped=[1])
    job.ranks[0].enter("loading", slow=True)
    assert job.message_after(170) is None
    assert "rank 1" in job.message_after(20)


def test_the_default_timeout_grows_with_the_longest_step():
    job = Job(timeout=None, stopped=[1, 2])
    job.time += 100
    job.ranks[0].heartbeat()
    assert job.message_after(900) is None
    assert "rank 1 on a, rank 2 on b" in job.message_after(200)


def test_with_no_way_to_ask_a_rank_says_where_it_waits():
    assert "is waiting at call 0" in Job(connected=False).message_after(11)
