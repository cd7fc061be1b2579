"""Reading Slurm's topology."""

import pytest

from allreduce_bench.analysis.links.switches import switch_tree
from allreduce_bench.errors import BadInput
from allreduce_bench.host.variables import TOPOLOGY
from allreduce_bench.job.topology import parse_topology, share_topology, topology_of

TREE = {"s1": ["n01", "n02"], "s2": ["n03", "x"], "top": ["n01", "n02", "n03", "x"]}
PLAIN = "SwitchName=top Switches=s[1-2]\nSwitchName=s1 Nodes=n[01-02]\nSwitchName=s2 Nodes=n03,x\n"


@pytest.fixture(autouse=True)
def nothing_shared(monkeypatch):
    monkeypatch.setenv(TOPOLOGY, "")


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "# racks\n\n" + PLAIN.lower().replace("\n", " linkspeed=400 # a note\r\n"),
        PLAIN.replace("s2 Nodes=n03,x", 's2 \\\n  Nodes = "n03,x"'),
        # as `scontrol show topology` prints it
        "SwitchName=s1 Level=0 LinkSpeed=1 Nodes=n[01-02]\nSwitchName=s2 Level=0 Nodes=n03,x\n"
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=n[01-03],x Switches=s[1-2]\n",
    ],
)
def test_the_forms_of_a_tree(text):
    assert parse_topology(text, "t") == TREE


def test_blocks_count_as_switches():
    assert parse_topology("BlockName=b1 Nodes=n[1-2]\nBlockSizes=2", "t") == {"b1": ["n1", "n2"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node1 slots=8", "line 1: cannot read"),
        ("Include racks.conf", "scontrol show topology"),
        ("SwitchName=s1 Nodes=a, b", "line 1: cannot read"),
        ("SwitchName=s1 Node=a", "has no Nodes or Switches"),
        ("SwitchName=s1 Nodes=a SwitchName=s2 Nodes=b", "line 1: cannot read"),
        ("Switch=s1 Nodes=a", "line 1: it has no SwitchName"),
        (PLAIN + "SwitchName=s1 Nodes=y", "line 4: s1 is listed twice"),
        ("SwitchName=top Switches=s1", "has no line for it"),
        ("SwitchName=a Switches=b\nSwitchName=b Switches=a", "below itself"),
        ("SwitchName=s1 Nodes=n[1-99999999999]", "Check the range"),
        ("".join(f"SwitchName=s{n} Nodes=n[1-90000]\n" for n in range(5000)), "Check its ranges"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        parse_topology(text, "t")


def test_only_the_jobs_hosts_are_kept_and_the_file_need_not_be_on_them(tmp_path):
    (path := tmp_path / "t").write_text(PLAIN)
    with pytest.raises(BadInput, match="lists none of the hosts"):
        topology_of(["a", "b"], path, print)
    share_topology(path)
    path.unlink()
    warnings = []
    found = topology_of(["n01.site", "n02", "other"], path, warnings.append)
    assert found == {name: ["n01.site", "n02"] for name in ("s1", "top")} and "other" in warnings[0]


def test_the_spines_of_a_fat_tree_are_one_switch():
    root = switch_tree(TREE | {"top2": TREE["top"]}, TREE["top"])
    assert [switch.name for switch in root.descendants()] == ["top", "s1", "s2"]
