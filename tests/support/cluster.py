"""Several hosts on one machine: a network namespace each, joined by a bridge in one more.

No namespace has a route to anywhere else, so traffic cannot leave them.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

SUBNET, SECOND_SUBNET = "10.77.0", "10.77.1"
BURST = "256kb"  # A port that was idle may send this much at once, above its rate.


def why_no_namespaces():
    if not (shutil.which("ip") and shutil.which("tc") and shutil.which("unshare")):
        return "ip, tc or unshare is missing (Debian: iproute2, util-linux)"
    name = f"arb{os.getpid()}-probe"
    made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
    if made.returncode:
        return f"network namespaces cannot be made here: {made.stderr.strip()}"
    run("ip netns delete", name)
    return None


def run(*words):
    subprocess.run(" ".join(words).split(), check=True, capture_output=True)


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def _switch_port(host, port):
    return host if port == "eth0" else f"{host}-1"


class Cluster:
    def __init__(self, folder, size, rate="1gbit"):
        self.folder = Path(folder)
        self.hosts = [f"node{number}" for number in range(1, size + 1)]
        self.rate = rate
        self._prefix = f"arb{os.getpid()}-"
        self._ports = count(29500)

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in [*self.hosts, "switch"]:
            for pid in self.pids(name):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            subprocess.run(["ip", "netns", "delete", self._prefix + name], capture_output=True)

    def address(self, host):
        return f"{SUBNET}.{self.hosts.index(host) + 1}"

    def ip(self, host, command):
        run("ip -n", self._prefix + host, command)

    def pids(self, host):
        listed = subprocess.run(["ip", "netns", "pids", self._prefix + host], capture_output=True)
        return [int(pid) for pid in listed.stdout.split()]

    def on(self, host="node1"):
        """What to put before a command to run it on `host`."""
        return f"{self.folder}/enter {host}"

    @property
    def mpi_args(self):
        """The hosts share this machine's few cores, so ranks must not be pinned, or spin."""
        return (
            f"--mca plm_rsh_agent {self.folder}/agent --mca plm_rsh_no_tree_spawn 1 "
            "--mca mpi_yield_when_idle 1 --bind-to none"
        )

    def flags(self, *slots):
        """Our own flags for a job with these slots on the first hosts."""
        return f"--hostfile {self.hostfile(*slots)} --mpi-args={shlex.quote(self.mpi_args)}"

    def mpirun(self, *slots):
        hosts = f"-np {sum(slots)} --hostfile {self.hostfile(*slots)}"
        return f"{self.on()} mpirun {hosts} {self.mpi_args}"

    def torchruns(self, *slots):
        """A command for each host."""
        job = f"--nnodes {len(slots)} --master-addr node1 --master-port {next(self._ports)}"
        return [
            f"{self.on(host)} torchrun {job} --node-rank {index} --nproc-per-node {ranks}"
            for index, (host, ranks) in enumerate(zip(self.hosts, slots, strict=False))
        ]

    def hostfile(self, *slots):
        path = self.folder / f"hosts-{'-'.join(map(str, slots))}"
        path.write_text(
            "".join(f"{h} slots={n}\n" for h, n in zip(self.hosts, slots, strict=False))
        )
        return str(path)

    @contextmanager
    def slow_host(self, host, rate, burst=BURST):
        self._shape(host, "eth0", rate, burst)
        self._shape("switch", host, rate, burst)
        try:
            yield
        finally:
            self._shape(host, "eth0", self.rate)
            self._shape("switch", host, self.rate)

    @contextmanager
    def second_rail(self, rate=None, subnet=SECOND_SUBNET):
        """Give each host an eth1, on a switch of its own."""
        self.ip("switch", "link add rail1 type bridge")
        self.ip("switch", "link set rail1 up")
        for number, host in enumerate(self.hosts, 101):
            self.ip(
                "switch", f"link add {host}-1 type veth peer name eth1 netns {self._prefix}{host}"
            )
            self.ip("switch", f"link set {host}-1 master rail1 up")
            self.ip(host, f"address add {subnet}.{number}/24 dev eth1")
            self.ip(host, "link set eth1 up")
            self._shape(host, "eth1", rate or self.rate)
        try:
            yield
        finally:
            for device in (*(f"{host}-1" for host in self.hosts), "rail1"):
                self.ip("switch", f"link delete {device}")

    @contextmanager
    def slow_port(self, host, port, rate):
        """Limit what the host sends through one port."""
        self._shape(host, port, rate)
        try:
            yield
        finally:
            self._shape(host, port, self.rate)

    @contextmanager
    def lossy_port(self, host, port, share):
        """The switch drops this share of the packets that come from the port."""
        device, tc = _switch_port(host, port), f"tc -n {self._prefix}switch"
        # Classic BPF: load a random number, and drop the packet if it is below the limit.
        program = f"4,32 0 0 4294963256,53 1 0 {int(share * 2**32)},6 0 0 2,6 0 0 0"
        self.ip(host, f"link set {port} gso_max_segs 4")  # or a "packet" would be 64 KiB
        run(tc, f"qdisc add dev {device} clsact")
        attach = f"{tc} filter add dev {device} ingress bpf da bytecode"
        subprocess.run([*attach.split(), program], check=True)
        try:
            yield
        finally:
            run(tc, f"qdisc delete dev {device} clsact")
            self.ip(host, f"link set {port} gso_max_segs 65535")

    def flap(self, host, port, seconds):
        self.ip("switch", f"link set {_switch_port(host, port)} down")
        time.sleep(seconds)
        self.ip("switch", f"link set {_switch_port(host, port)} up")

    @contextmanager
    def other_job(self, source, destination):
        """Keep the first rail busy from one host to another."""
        address = f"({self.address(destination)!r}, {next(self._ports)})"
        sink = (
            f"c = s.create_server({address}); print(); c = c.accept()[0]\nwhile c.recv(1 << 20): 0"
        )
        stream = f"c = s.create_connection({address}); print()\nwhile 1: c.sendall(bytes(1 << 20))"
        programs = []
        for host, code in ((destination, sink), (source, stream)):
            command = [*self.on(host).split(), sys.executable, "-uc", f"import socket as s; {code}"]
            programs.append(subprocess.Popen(command, stdout=subprocess.PIPE))
            programs[-1].stdout.readline()
        try:
            yield
        finally:
            for program in reversed(programs):
                program.kill()
                program.communicate()

    @contextmanager
    def slow_link(self, a, b, rate):
        """Route the two hosts' traffic over a slow cable of their own."""
        self.ip(a, f"link add cable type veth peer name cable netns {self._prefix}{b}")
        for here, there in ((a, b), (b, a)):
            self.ip(here, "link set cable up")
            self.ip(here, f"route add {self.address(there)} dev cable src {self.address(here)}")
            self._shape(here, "cable", rate)
        try:
            yield
        finally:
            self.ip(a, "link delete cable")

    @contextmanager
    def rack(self, hosts, uplink):
        """Move these hosts to a switch of their own, joined to the first by one cable."""
        for command in (
            "link add br1 type bridge",
            "link add up0 type veth peer name up1",
            *(f"link set up{end} master br{end} up" for end in (0, 1)),
            *(f"link set {host} master br1" for host in hosts),
            "link set br1 up",
        ):
            self.ip("switch", command)
        for end in ("up0", "up1"):
            self._shape("switch", end, uplink)
        try:
            yield
        finally:
            for command in (*(f"link set {host} master br0" for host in hosts), "link delete up0"):
                self.ip("switch", command)
            self.ip("switch", "link delete br1")

    @contextmanager
    def cut_off(self, host, others):
        """What the host sends to these is lost. It still reaches the rest."""
        for other in others:
            self.ip(
                host, f"neighbour replace {self.address(other)} lladdr 02:00:00:00:00:00 dev eth0"
            )
        try:
            yield
        finally:
            for other in others:
                self.ip(host, f"neighbour delete {self.address(other)} dev eth0")

    @contextmanager
    def unplugged(self, host):
        self.ip("switch", f"link set {host} nomaster")
        try:
            yield
        finally:
            self.ip("switch", f"link set {host} master br0")

    @contextmanager
    def sshd(self):
        """A real sshd on every host. Yields a folder whose `ssh` can log in to them."""
        folder = self.folder / "ssh"
        folder.mkdir(exist_ok=True)
        for key in ("host", "user"):
            subprocess.run(
                ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\n"
            "PidFile none\nUsePAM yes\nPasswordAuthentication no\n"
            "PermitRootLogin prohibit-password\n"
        )
        options = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
        write_script(
            folder / "ssh", f'exec {shutil.which("ssh")} -F none -i {folder}/user {options} "$@"'
        )
        Path("/run/sshd").mkdir(exist_ok=True)
        daemon = [shutil.which("sshd"), "-D", "-f", str(folder / "sshd_config")]
        servers = [subprocess.Popen([*self.on(host).split(), *daemon]) for host in self.hosts]
        try:
            for host in self.hosts:
                login = [*self.on().split(), str(folder / "ssh"), host, "true"]
                for _ in range(50):
                    if subprocess.run(login, capture_output=True).returncode == 0:
                        break
                    time.sleep(0.1)
            yield folder
        finally:
            for server in servers:
                server.terminate()
                server.wait()

    def _shape(self, host, device, rate, burst=BURST):
        tbf = f"root tbf rate {rate} burst {burst} latency 20ms"
        run("tc -n", self._prefix + host, "qdisc replace dev", device, tbf)

    def _build(self):
        run("ip netns add", self._prefix + "switch")
        self.ip("switch", "link add br0 type bridge")
        self.ip("switch", "link set br0 up")
        for host in self.hosts:
            run("ip netns add", self._prefix + host)
            self.ip(
                "switch", f"link add {host} type veth peer name eth0 netns {self._prefix}{host}"
            )
            self.ip("switch", f"link set {host} master br0 up")
            self.ip(host, f"address add {self.address(host)}/24 dev eth0")
            self.ip(host, "link set eth0 up")
            self.ip(host, "link set lo up")
            self._shape(host, "eth0", self.rate)
        names = self.folder / "etc-hosts"
        lines = ["127.0.0.1 localhost", *(f"{self.address(host)} {host}" for host in self.hosts)]
        names.write_text("\n".join(lines) + "\n")
        setup = f'hostname "$0" && mount --bind {names} /etc/hosts && exec "$@"'
        write_script(
            self.folder / "enter",
            f'exec ip netns exec {self._prefix}"$1" unshare --uts --mount sh -c \'{setup}\' "$@"',
        )
        write_script(
            self.folder / "agent", f'host=$1; shift; exec {self.folder}/enter "$host" sh -c "$*"'
        )
