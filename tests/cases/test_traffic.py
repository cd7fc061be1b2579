"""The counts of an alltoallv, from --skew and from --traffic."""

import math
import statistics

import pytest

from allreduce_bench.cases.traffic import Skew, busiest_rank, read_traffic
from allreduce_bench.errors import BadInput

MATRIX = [[0, 4096, 16], [1000, 0, 0], [3, 2000, 64]]
PLAIN = "0 4096 16\n1000 0 0\n3 2000 64\n"


@pytest.fixture
def read(tmp_path):
    def read(content, ranks=3):
        path = tmp_path / "traffic"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_traffic(path, ranks)

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.strip(),
        PLAIN.replace(" ", ","),
        PLAIN.replace(" ", ", "),
        PLAIN.replace(" ", "\t").encode("utf-16"),
        PLAIN.replace(" ", ";").replace("\n", ";\r\n").encode("utf-8-sig"),
        "# bytes\n\n" + PLAIN.replace(" ", "    ").replace("\n", "  # a rank\n"),
        PLAIN.replace("4096", "4.096000000000000000e+03").replace("16", "16.0"),  # numpy.savetxt
    ],
)
def test_a_matrix_is_the_same_however_it_was_saved(read, content):
    assert read(content).entries.tolist() == MATRIX
    assert read(content).digest == read(PLAIN).digest != read(PLAIN.replace("64", "65")).digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.replace("1000", "-1"), "line 2: '-1' is negative"),
        (PLAIN.replace("64", "6.5"), "line 3: '6.5' is not a whole number"),
        (PLAIN.replace("1000", "1.000"), "line 2: '1.000' could have a decimal or a thousands"),
        (PLAIN.replace("1000", "1,000"), "line 2: '1,000' is not a number"),
        (PLAIN.replace("64", "1e99"), "line 3: '1e99' is too large"),
        (PLAIN.replace("64", "nan"), "line 3: 'nan' is not a number"),
        ("r0 r1 r2\n" + PLAIN, "line 1: 'r0' is not a number"),
        (PLAIN.replace(" 0 0", " 0"), "line 2 has 2 counts, for 3 ranks"),
        (PLAIN + "1 1 1\n", "line 4 is one row too many"),
        (PLAIN[:-10], "ends at line 2, with 2 rows"),
        ("1 0 0\n0 1 0\n0 0 1\n", "no rank sends anything to another"),
    ],
)
def test_a_bad_matrix_is_refused_with_its_line(read, content, message):
    with pytest.raises(BadInput, match=message):
        read(content)


def test_the_busiest_rank_may_send_or_receive_and_its_own_chunk_does_not_count(read):
    assert busiest_rank(read(PLAIN).entries)[:3] == (1, "receives", 6096)
    assert busiest_rank(read("9999 1 1\n1 0 1\n50 50 0").entries)[:3] == (2, "sends", 100)


@pytest.mark.parametrize(("ratio", "row"), [(3, [3072, 1024, 1024]), (0.5, [1024, 2048, 2048])])
def test_a_skew_gives_rank_0_that_many_times_the_others_share(ratio, row):
    assert Skew(ratio).matrix(5120, 3).tolist() == [row] * 3


@pytest.mark.parametrize("ranks", [2, 3, 64, 512])
@pytest.mark.parametrize("ratio", [0.25, 3, 100])
def test_rounding_keeps_the_skew_on_any_number_of_ranks(ranks, ratio):
    smallest = math.ceil(Skew(ratio).smallest_bytes(ranks) / 16) * 16
    for size in (smallest, smallest + 16, 1 << 20):
        first, *others = Skew(ratio).matrix(size, ranks)[0]
        assert first + sum(others) == size and max(others) - min(others) <= 16
        assert first / statistics.fmean(others) == pytest.approx(ratio, rel=0.105)


def test_a_tie_does_not_depend_on_how_the_ranks_are_numbered(read):
    one, mirror = (busiest_rank(read(m, 2).entries) for m in ("0 8\n8 99", "99 8\n8 0"))
    assert (one.rank, mirror.rank) == (1, 0) and one[1:] == mirror[1:] == ("receives", 8, 99, True)
