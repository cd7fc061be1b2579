"""A real Slurm on namespace hosts. Node cn1 is the host node1.cluster.test, and so on.

As on many clusters, the nodes' names are not their host names, and do not resolve. Slurm's files
are laid over /usr and /etc for these hosts only.
"""

import os
import shlex
import subprocess
from contextlib import contextmanager

from tests.support.cluster import Cluster, write_script
from tests.support.running import ROOT, run, wait_until

UNPACKED = ROOT / ".venv" / "slurm"
HEAD = "head"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={head}({head_address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/spool/%n
TmpFS={folder}/spool/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
MailProg=/bin/true
TopologyPlugin=topology/tree
Prolog={folder}/prolog
PrologFlags=Alloc
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
TOPOLOGY = """
SwitchName=rack1 Nodes=cn[1-2]
SwitchName=rack2 Nodes=cn[3-4]
SwitchName=spine Switches=rack[1-2]
"""


class Slurm(Cluster):
    def __init__(self, folder, nodes):
        super().__init__(folder, nodes)
        self.nodes = {f"cn{number}": host for number, host in enumerate(self.hosts, 1)}
        self.hosts.append(HEAD)
        self._prefix += "slurm-"
        self._daemons = []

    def __exit__(self, *error):
        super().__exit__(*error)
        for daemon in self._daemons:
            daemon.wait()

    def run(self, command, env=None):
        """Run a shell command on the head node."""
        # The nodes share this machine's few cores, so ranks must not be pinned, or spin.
        shared = {"OMPI_MCA_hwloc_base_binding_policy": "none", "OMPI_MCA_mpi_yield_when_idle": "1"}
        return run(f"{self.on(HEAD)} sh -c {shlex.quote(command)}", shared | (env or {}))

    def drained(self):
        """Each drained node, with its reason."""
        listed = self.run("sinfo --noheader --Node --states=drain --format='%N %E'").ok().out
        return dict(line.split(" ", 1) for line in listed.splitlines())

    def resume(self):
        for node in self.drained():
            self.run(f"scontrol update nodename={node} state=resume").ok()
        self._wait_until_idle()

    @contextmanager
    def prolog(self, script, settings):
        """Have every job start with this script. A link is quicker than a new configuration."""
        (self.folder / "prolog.conf").write_text(settings)
        self._link_prolog(script)
        try:
            yield
        finally:
            self._link_prolog("/bin/true")

    def _link_prolog(self, target):
        (self.folder / "prolog").unlink(missing_ok=True)
        (self.folder / "prolog").symlink_to(target)

    def _wait_until_idle(self):
        idle = "sinfo --noheader --states=idle --responding --format=%D"
        wait_until(lambda: self.run(idle).out.strip() == str(len(self.nodes)))

    def _build(self):
        super()._build()
        self._write_files()
        self._link_prolog("/bin/true")
        key, socket = self.folder / "munge.key", self.folder / "munge.socket"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        files = [
            f"--{kind}-file={self.folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")
        ]
        self._start(HEAD, "munged", "--foreground", "--force", f"--socket={socket}", *files)
        wait_until(socket.exists)
        self._start(HEAD, "slurmctld", "-D")
        for node, host in self.nodes.items():
            self._start(host, "slurmd", "-D", "-N", node)
        self._wait_until_idle()

    def _write_files(self):
        etc, described = self.folder / "etc", []
        for folder in (etc / "slurm", self.folder / "state", self.folder / "spool"):
            folder.mkdir(parents=True)
        for node, host in self.nodes.items():
            described.append(
                f"NodeName={node} NodeHostname={host} NodeAddr={self.address(host)} CPUs=8"
            )
        places = {"folder": self.folder, "head": HEAD, "head_address": self.address(HEAD)}
        (etc / "slurm/slurm.conf").write_text(
            CONFIGURATION.format(nodes="\n".join(described), **places)
        )
        (etc / "slurm/topology.conf").write_text(TOPOLOGY)
        (etc / "slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        names = (f"{self.address(host)} {host}.cluster.test {host}\n" for host in self.hosts)
        (etc / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        (etc / "allreduce-bench.conf").symlink_to(self.folder / "prolog.conf")
        (etc / "nsswitch.conf").write_text("hosts: files\n")
        # A real node sees only its own processes. Here the prolog would see other tests' jobs too.
        (local := self.folder / "usr/local/bin").mkdir(parents=True)
        write_script(local / "pgrep", 'exec /usr/bin/pgrep --ns $$ --nslist net "$@"')
        layers = {"/usr": f"{self.folder}/usr:{UNPACKED.resolve()}/usr", "/etc": etc}
        mounts = (
            f"mount -t overlay -o lowerdir={own}:{top} overlay {top}" for top, own in layers.items()
        )
        setup = f'hostname "$0.cluster.test" && {" && ".join(mounts)} && exec "$@"'
        write_script(
            self.folder / "enter",
            f'exec ip netns exec {self._prefix}"$1" unshare --uts --mount sh -c \'{setup}\' "$@"',
        )

    def _start(self, host, *daemon):
        with (self.folder / f"{host}-{daemon[0]}.out").open("w") as log:
            command, env = [*self.on(host).split(), *daemon], {"PATH": "/usr/sbin:/usr/bin"}
            self._daemons.append(
                subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd="/")
            )
