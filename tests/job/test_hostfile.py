from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allreduce_bench.commands.benchmark import Measure
from allreduce_bench.errors import BadInput
from allreduce_bench.job.hostfile import (
    DIALECTS,
    Host,
    format_hostfile,
    parse_host_list,
    parse_hostfile,
    read_hostfile,
)
from allreduce_bench.job.launch import choose_launch_command
from allreduce_bench.job.mpirun import Mpirun
from tests.support.running import ROOT, bench, in_process
from tests.support.threads import parsed


def no_warning(message):
    raise AssertionError(message)


def converted(tmp_path, text, dialect="mpich", encoding="utf-8", end="\n"):
    (tmp_path / "hosts").write_text(text, encoding, newline=end)
    return in_process("hostfile", tmp_path / "hosts", "--to", dialect)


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
        ("a\na\nA:2\nb", {"a": 4, "b": 1}),
        ("gpu[01-03,07]:2", {"gpu01": 2, "gpu02": 2, "gpu03": 2, "gpu07": 2}),
        ("# one\n\na // two\n/* b\nc */ d # e", {"a": 1, "d": 1}),
        ("10.0.0.1:3\nfe80::1 slots=2", {"10.0.0.1": 3, "fe80::1": 2}),
        ("[fd00::1]:4\n[fd00::2] slots=2", {"fd00::1": 4, "fd00::2": 2}),
        ("n[1-3]\n^n2", {"n1": 1, "n3": 1}),
        ("a\nb binding=rr\na\n^b", {"a": 2}),
        ("wren01 4 wren02 2", {"wren01": 4, "wren02": 2}),
        ('# LSF\nLSB_MCPU_HOSTS="a 4 b 2 "', {"a": 4, "b": 2}),
        ("10.0.0.1 4 10.0.0.2 2", {"10.0.0.1": 4, "10.0.0.2": 2}),
        ("wren01 wren01 wren01 wren02", {"wren01": 3, "wren02": 1}),
        ("4*a:b\n2*c", {"a": 4, "b": 1, "c": 2}),
        ('export LSB_HOSTS="a a b"', {"a": 2, "b": 1}),
        ("a*2\nb,n[1,3]*4", {"a": 2, "b": 1, "n1": 4, "n3": 4}),
        ("a:4,b:2, c", {"a": 4, "b": 2, "c": 1}),
        ("a 2\na 2", {"a": 4}),
        ("node\nnode\nb", {"node": 2, "b": 1}),
        ("node slots=1\nb", {"node": 1, "b": 1}),
        ("name:2\nhost\nnode", {"name": 2, "host": 1, "node": 1}),
        ("host", {"host": 1}),
        ("node\n", {"node": 1}),
        ("w1,w2\nw3,w4", {"w1": 1, "w2": 1, "w3": 1, "w4": 1}),
        ("w1,8\nw2,8\nw3,16", {"w1": 8, "w2": 8, "w3": 16}),
        ("head,2\nw1,8\nw2,8\ntotal slots=18", {"head": 2, "w1": 8, "w2": 8, "total": 18}),
        ("head\nw1,w2\nw3 2", {"head": 1, "w1": 1, "w2": 1, "w3": 2}),
        ("server\nclient", {"server": 1, "client": 1}),
        ("a,b:2\nc,d slots=3", {"a": 2, "b": 2, "c": 3, "d": 3}),
        ('a,4,,\n,,\nb;2\n"c","3"\nd\t5\t\ne,', {"a": 4, "b": 2, "c": 3, "d": 5, "e": 1}),
        ('"n[1,3]",2\n"a slots=3"\n"# b, c"\nd,slots=4', {"n1": 2, "n3": 2, "a": 3, "d": 4}),
    ],
)
def test_dialects(text, wanted):
    assert slots(parse_hostfile(text, "hosts", no_warning)) == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    (tmp_path / "hosts").write_text("a slots=2 # Zoë's\nb\n", encoding, newline=end)
    assert read_hostfile(tmp_path / "hosts", no_warning) == [Host("a", 2), Host("b")]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("a port=0", "positive whole number"),
        ("a:-1", "whole number from 0 up"),
        ("a slots=two", "whole number from 0 up"),
        ("a b", "one host per line"),
        ("a slot=2", "unknown key 'slot'"),
        ("a slots=4 max_slots=2", "above max_slots"),
        ("a:2 slots=2", "twice"),
        ("-oProxyCommand", "not a valid host name"),
        ("a;b", "not a valid host name"),
        ("$(a)", "not a valid host name"),
        ("-l@a", "not a valid user name"),
        ("n[1-100001]", "100,000"),
        ("n[1-99999999999]", "100,000"),
        ("n[3-1]", "bad range"),
        ("/* a", "never ends"),
        ("a:two", "whole number from 0 up"),
        ("a:2:3", "not an adapter or address"),
        ("a 4 gpus 8", "one host per line"),
        ("gpu01,02", "bare number"),
        ("rank 0=a slot=1", "rankfile"),
    ],
)
def test_a_bad_line_is_refused_with_file_line_and_remedy(line, remedy):
    with pytest.raises(BadInput, match=f"^hosts, line 3: .*{remedy}"):
        parse_hostfile(f"good\n\n{line}\n", "hosts", no_warning)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 4 b", "b has no slots"),
        ("a:2\na slots=0", "both with slots and with none"),
        ("a port=70000", "not a port"),
        ("a slots=0", "names no host that has a slot"),
        ("a slots 4", "needs an '='"),
        ("a 4 max_slots 8", "needs an '='"),
        ("a 4.0", "whole number from 0 up"),
        ("192.0.2.1 a", "one host per line"),
        ("host,rack\na,1", "not just hosts and slots"),
        *((f"{word}\nb", "a host or a heading") for word in ("node", "Host", "NAME", "address")),
        ("NODELIST\n", "names no host"),
        ("Hostname\n", "names no host"),
        ("host,slots\n", "names no host"),
        ("NODELIST\na\nNODELIST\nb", "line 3: NODELIST is a heading"),
        ("NODELIST CPUS\nw1 64\nw2 64\nw1 64", "line 4: 'w1 64' is repeated, as sinfo"),
        ("HOSTNAMES CPUS\nw1 64\nw1 64", "line 3: 'w1 64' is repeated, as sinfo"),
        ("NODE_ADDR\n192.0.2.1\n192.0.2.1", "is repeated, as sinfo"),
        ("w1,idle\nw2,idle", "line 1: 'w1,idle' has a column that is neither hosts nor slots"),
        ("w1,192.0.2.1\nw2,192.0.2.2", "neither hosts nor slots"),
        ("w1,rack1\nw2,rack2", "neither hosts nor slots"),
        ("NODELIST STATE\na idle", "not just hosts and slots"),
        ("Host,Slots\nw1,8\nw2,4\nTotal,12", "line 4: 'Total,12' looks like a total"),
        ("w1\t8\nSubtotal:\t8\nw2\t4", "line 2: 'Subtotal:\\t8' looks like a total"),
        ("hostname\nw1\nw2\nTOTAL", "line 4: 'TOTAL' looks like a total"),
        ("w1;8\nw2;4\nGesamt;12", "line 3: 'Gesamt;12' looks like a total"),
        ("Host,Slots\nname,count\nw1,8", "line 2: 'name,count' looks like a title"),
        ("Cluster,\nHost,Slots\nw1,8", "line 1: 'Cluster,' looks like a title or heading"),
        ("Hostname,\n,Slots\nw1,8", "line 2: ',Slots' looks like a title or heading"),
        ("Compute\nHostname\nw1", "line 2: 'Hostname' looks like a title or heading"),
        ("Hostname\nname\nw1", "line 2: 'name' looks like a title or heading"),
        ("wren01,NaN", "line 1: 'wren01,NaN' is not a host and a whole number of slots"),
        ("w1,8\nw2,eight", "line 2: 'w2,eight' is not a host and a whole number"),
        ("Host,Slots\nw1,8E+00\nw2,4E+00", "line 2: 'w1,8E+00' is not a host and a whole number"),
        ("Host,Slots\nw1,x8", "line 2: 'w1,x8' is not a host and a whole number"),
        ("w1,about 8\nw2,8", "line 1: 'w1,about 8' is not a host and a whole number"),
        ("w1,#N/A\nw2,8", "line 1: 'w1,' is not a host and a whole number"),
        ("Host,Slots\nw1,", "line 2: 'w1,' is not a host and a whole number"),
        ("My two hosts\na\nb", "Start a title or comment with #"),
    ],
)
def test_a_slip_does_not_pass_for_another_dialect(tmp_path, text, cause):
    finished = converted(tmp_path, text)
    assert cause in finished.error()
    assert (finished.out, finished.err.count("\n")) == ("", 1)


GRID_ENGINE = "a.example 12 batch.q@a.example UNDEFINED\nb.example 6 batch.q@b.example <NULL>\n"
LOSSY = [
    ("a\nb\na\nb", "a:2 b:2", ["reordered"]),
    ("a\nb\na\nA:2", "a:4 b:1", ["reordered"]),
    ("a 1 b 2 a 1", "a:2 b:2", ["reordered"]),
    ("a b", "a:1 b:1", ["2 hosts of one slot"]),
    ("a:2 binding=map=0-3,4-7\nb:2", "a:2 b:2", ["binding= is dropped for a."]),
    ('a:2 binding="cell=unit;map=0,3"', "a:2", ["binding="]),
    ('a:2,"binding=map=0,3"', "a:2", ["binding="]),
    ("a binding=user:0,1 ifhn=a-ib", "a:1", ["binding=", "ifhn="]),
    ("n[1-3]:2 ifhn=ib", "n1:2 n2:2 n3:2", ["ifhn= is dropped for n1 and 2 other hosts"]),
    ("192.0.2.1 slots=4 public_addr=198.51.100.1", "192.0.2.1:4", ["public_addr="]),
    ("192.0.2.1:4:198.51.100.1", "192.0.2.1:4", ["public_addr="]),
    ("a:2:mlx5_0\na:2:mlx5_1:1\nb:hca1\nc:qib0:2", "a:4 b:1 c:1", ["the adapter"]),
    (GRID_ENGINE, "a.example:12 b.example:6", ["the queue"]),
    ("a 2 all.q@a 0,0:0,1\na 1 long.q@a 1,0", "a:3", ["the queue", "the CPU list"]),
    ("a 4 short UNDEFINED", "a:4", ["the queue"]),
    ("a 2 all.q 4", "a:2", ["the queue", "the CPU list"]),
    ("a,2,all.q@a,UNDEFINED", "a:2", ["the queue"]),
    ("a 0,1\na 2,3\nb 4", "a:2 b:1", ["the CPU list"]),
    ("a 4 0 2\na 12 1 2", "a:2", ["the CPU list"]),
    ("a 0\na 1\nb 5", "a:2 b:1", ["the CPU list"]),
    ("a 4\na 2", "a:6", ["If they are CPUs"]),
    ("a slots=2 sockets=2", "a:2", ["sockets="]),
    ("a slots=2 max_slots=4", "a:2", ["max_slots= is dropped for a, because only Open MPI"]),
    ("a slots=2 max_slots=4\na", "a:3", ["max_slots= is dropped for a. Give it on every"]),
    ("Host,Slots\na,4\nb,2", "a:4 b:2", ["headings"]),
    ("hostname\na", "a:1", ["headings"]),
    ("NODELIST\nwren[01-02]", "wren01:1 wren02:1", ["headings"]),
    ("NODELIST CPUS\nwren[01-02] 8", "wren01:8 wren02:8", ["headings"]),
    ("NODELIST CPUS\nwren[01-02],lark01 8", "wren01:8 wren02:8 lark01:8", ["headings"]),
    ("FQDN\nw1.example", "w1.example:1", ["headings"]),
    ("Column1\nw1", "w1:1", ["headings"]),
    ("NODE_ADDR\n192.0.2.1", "192.0.2.1:1", ["headings"]),
]


@pytest.mark.parametrize(("text", "lines", "warnings"), LOSSY)
@pytest.mark.parametrize("saved", [("utf-8", "\n"), ("utf-16", "\r\n")], ids=["Unix", "Windows"])
def test_whatever_is_dropped_or_reordered_gets_a_warning(tmp_path, text, lines, warnings, saved):
    finished = converted(tmp_path, text, "mpich", *saved).ok()
    assert finished.out.splitlines() == lines.split()
    for wanted, line in zip(warnings, finished.err.splitlines(), strict=True):
        assert line.startswith("warning: ") and wanted in line


def test_open_mpi_keeps_max_slots(tmp_path):
    finished = converted(tmp_path, "a slots=2 max_slots=4", "openmpi").ok()
    assert (finished.out, finished.err) == ("a slots=2 max_slots=4\n", "")


@pytest.mark.parametrize(
    ("flags", "is_open_mpi", "reasons"),
    [("", True, []), ("", False, ["only Open MPI"]), ("-g 2", False, ["-g multiplies"])],
)
def test_a_launch_warns_too(tmp_path, monkeypatch, flags, is_open_mpi, reasons):
    (tmp_path / "hosts").write_text("a binding=rr\nb max_slots=2\na\n")
    monkeypatch.setattr(Mpirun, "is_open_mpi", is_open_mpi)
    job = Measure(parsed(Measure, f"--hostfile {tmp_path}/hosts {flags}"))
    warnings = []
    choose_launch_command(job.launch_options, SimpleNamespace(warn=warnings.append))
    for wanted, warning in zip(["binding=", "reordered", *reasons], warnings, strict=True):
        assert wanted in warning


def test_an_empty_or_absent_file(tmp_path):
    assert "cannot read" in in_process("hostfile", tmp_path / "hosts").error()
    (tmp_path / "hosts").write_text("# nothing\n")
    assert "names no host" in in_process("hostfile", tmp_path / "hosts").error()


def test_a_host_list():
    warnings = []
    assert slots(parse_host_list("a:2,n[1,3]:4,a", warnings.append)) == {"a": 3, "n1": 4, "n3": 4}
    assert len(warnings) == 1 and warnings[0].startswith("-H: the ranks are reordered")
    assert slots(parse_host_list("a 4 b 2", no_warning)) == {"a": 4, "b": 2}
    with pytest.raises(BadInput, match="bare number"):
        parse_host_list("a,4", no_warning)
    with pytest.raises(BadInput, match="--noheader"):
        parse_host_list("NODELIST:8,wren[01-02]:8", no_warning)


@pytest.mark.parametrize("entry", ["a[1-99999]", "^a[1-99999]", "r[1-300]n[1-300]:8"])
def test_repeated_ranges_are_refused_before_any_is_expanded(monkeypatch, entry):
    monkeypatch.setattr("allreduce_bench.job.hostfile.entries.RangeSet", None)
    with pytest.raises(BadInput, match=r"^hosts: more than 2,000,000 words"):
        parse_hostfile(f"{entry}\n" * 500, "hosts", no_warning)
    with pytest.raises(BadInput, match=r"^-H: more than 2,000,000 words"):
        parse_host_list(f"{entry}," * 500, no_warning)


def test_too_many_lines_are_refused():
    with pytest.raises(BadInput, match="2,000,000 lines"):
        parse_hostfile("a" + "\n" * 2_000_001, "hosts", no_warning)


def test_a_range_keeps_its_order():
    hosts = parse_hostfile("r[2,1]n[10,08-09]", "hosts", no_warning)
    assert [host.name for host in hosts] == ["r2n10", "r2n08", "r2n09", "r1n10", "r1n08", "r1n09"]


@pytest.mark.slow
def test_the_most_hosts_allowed():
    text = "".join(f"n{i}:8\n" for i in range(100_000))
    assert len(parse_hostfile(text, "hosts", no_warning)) == 100_000


@given(
    st.dictionaries(
        st.text("az09.-", max_size=9).map("n{}".format), st.integers(1, 999), min_size=1
    ),
    st.sampled_from(list(DIALECTS)),
)
def test_what_is_printed_reads_back(named, dialect):
    hosts = [Host(name, count) for name, count in named.items()]
    assert parse_hostfile(format_hostfile(hosts, dialect), "hosts", no_warning) == hosts


@given(st.text(' \t\n=:@[],-^#/*1a9slot;."'))
def test_any_text_gives_hosts_or_a_refusal(text):
    try:
        assert all(host.slots > 0 for host in parse_hostfile(text, "hosts", print))
    except BadInput as error:
        assert str(error).startswith("hosts")


def test_each_example_is_in_the_dialect_that_it_is_named_for():
    examples = {path.name: path for path in (ROOT / "hostfiles").iterdir()}
    assert sum(slots(read_hostfile(examples.pop("allreduce-bench"), no_warning)).values()) == 46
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


@pytest.mark.parametrize("line", ["login slots=0", "login:0", "login 0", "login,0"])
def test_a_host_with_no_slots_gets_no_rank(line):
    assert parse_hostfile(f"{line}\nn1 slots=4\n", "hosts", no_warning) == [Host("n1", 4)]


@pytest.mark.parametrize(("slots", "warns"), [(22, True), (2222, True), (24, False), (384, False)])
def test_a_count_that_looks_like_an_ssh_port(tmp_path, slots, warns):
    finished = converted(tmp_path, f"n1:{slots}\n").ok()
    assert (finished.out, f"n1 port={slots}" in finished.err) == (f"n1:{slots}\n", warns)
