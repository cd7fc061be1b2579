import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile import (
    DIALECTS,
    Host,
    format_hostfile,
    parse_host_list,
    parse_hostfile,
    read_hostfile,
)
from tests.support.running import ROOT, bench, in_process


def slots(hosts):
    return {host.login: host.slots for host in hosts}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a slots=4", {"a": 4}),
        ("a\tSLOTS \t= 4 Max-Slots=8", {"a": 4}),
        ("a cpu=2\nb count=3\nc max_slots=5", {"a": 2, "b": 3, "c": 5}),
        ("a:4\nb 2\nc", {"a": 4, "b": 2, "c": 1}),
        ("me@a slots=2\nb username=you", {"me@a": 2, "you@b": 1}),
        ("a\nb\na\nA:2", {"a": 4, "b": 1}),
        ("gpu[01-03,07]:2", {"gpu01": 2, "gpu02": 2, "gpu03": 2, "gpu07": 2}),
        ("# one\n\na // two\n/* b\nc */ d # e", {"a": 1, "d": 1}),
        ("10.0.0.1:3\nfe80::1 slots=2", {"10.0.0.1": 3, "fe80::1": 2}),
        ("n[1-3]\n^n2", {"n1": 1, "n3": 1}),
    ],
)
def test_dialects(text, wanted):
    assert slots(parse_hostfile(text, "hosts")) == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    (tmp_path / "hosts").write_text("a slots=2 # Zoë's\nb\n", encoding, newline=end)
    assert read_hostfile(tmp_path / "hosts") == [Host("a", 2), Host("b")]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("a slots=0", "positive whole number"),
        ("a:-1", "positive whole number"),
        ("a slots=two", "positive whole number"),
        ("a b", "one host a line"),
        ("a slot=2", "unknown key 'slot'"),
        ("a slots=4 max_slots=2", "above max_slots"),
        ("a:2 slots=2", "twice"),
        ("-oProxyCommand", "not a safe host name"),
        ("a;b", "not a safe host name"),
        ("$(a)", "not a safe host name"),
        ("-l@a", "not a safe user name"),
        ("n[1-100001]", "100,000"),
        ("n[1-99999999999]", "100,000"),
        ("n[3-1]", "bad range"),
        ("/* a", "never ends"),
    ],
)
def test_a_bad_line_is_refused_with_file_line_and_remedy(line, remedy):
    with pytest.raises(BadInput, match=f"^hosts, line 3: .*{remedy}"):
        parse_hostfile(f"good\n\n{line}\n", "hosts")


def test_an_empty_or_absent_file(tmp_path):
    assert "cannot read" in in_process("hostfile", tmp_path / "hosts").error()
    (tmp_path / "hosts").write_text("# nothing\n")
    assert "names no host" in in_process("hostfile", tmp_path / "hosts").error()


def test_a_host_list():
    assert slots(parse_host_list("a:2,n[1,3]:4,a")) == {"a": 3, "n1": 4, "n3": 4}


def test_the_most_hosts_allowed():
    assert len(parse_hostfile("".join(f"n{i}:8\n" for i in range(100_000)), "hosts")) == 100_000


@given(
    st.dictionaries(
        st.from_regex(r"[a-z][a-z0-9.-]{0,9}", fullmatch=True), st.integers(1, 999), min_size=1
    ),
    st.sampled_from(list(DIALECTS)),
)
def test_what_is_printed_reads_back(named, dialect):
    hosts = [Host(name, count) for name, count in named.items()]
    assert parse_hostfile(format_hostfile(hosts, dialect), "hosts") == hosts


@given(st.text(" \t\n=:@[],-^#/*1a9slot"))
def test_any_text_gives_hosts_or_a_refusal(text):
    try:
        assert all(host.slots > 0 for host in parse_hostfile(text, "hosts"))
    except BadInput as error:
        assert str(error).startswith("hosts")


def test_each_example_is_in_the_dialect_that_it_is_named_for():
    examples = {path.name: path for path in (ROOT / "hostfiles").iterdir()}
    assert sum(slots(read_hostfile(examples.pop("allreduce-bench"))).values()) == 46
    for name, path in examples.items():
        dialect = "openmpi" if name == "localhost" else name
        lines = path.read_text().splitlines(keepends=True)
        # Horovod's parser cannot take comments.
        content = "".join(line for line in lines if name == "horovod" or line[0] != "#")
        assert in_process("hostfile", path, "--to", dialect).ok().out == content


@pytest.mark.slow
def test_any_dialect_launches_and_slots_can_be_exceeded_on_request(tmp_path):
    (tmp_path / "hosts").write_text("\ufefflocalhost:1\r\nlocalhost # again\r\n")
    flags = f"--hostfile {tmp_path}/hosts --backend mpi --sizes 4 --steps 2"
    assert bench(flags).ok().column("np") == ["2"]
    assert bench(f"{flags} -np 3 --oversubscribe").ok().column("np") == ["3"]
