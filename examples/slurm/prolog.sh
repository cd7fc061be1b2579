#!/bin/sh
# A Slurm prolog that checks a node before each job. In slurm.conf:
#
#   Prolog=/etc/slurm/prolog.sh
#   PrologFlags=Alloc
#
# It drains the node only for a fault of the node's own, such as a wrong result or a lost NVLink.
# Whatever else goes wrong, the job runs. The check's output is in $out/NODE/last.log.

trap 'exit 0' EXIT  # Slurm would drain the node for any error here, even one in the settings.

# Slurm runs this as root, so only root may be able to write to these two places.
program=/opt/allreduce-bench/bin/allreduce-bench
out=/var/lib/allreduce-bench
# A file of this name may set those two, `flags`, and variables for NCCL.
# shellcheck disable=SC1091
[ ! -r /etc/allreduce-bench.conf ] || . /etc/allreduce-bench.conf

export PATH=/usr/local/bin:/usr/bin:/bin HOME=/root  # A prolog has neither.
node=$SLURMD_NODENAME
out=$out/$node
mkdir -p "$out" && command exec 9>"$out/lock" && flock --nonblock 9 || exit 0

# Another job on this node would slow the check, and the check would slow that job.
if pgrep --list-full '^slurmstepd' | grep -v "\[$SLURM_JOB_ID\." | grep -q '\[[0-9]'; then
    exit 0
fi

rm -f "$out/drain.txt"
# shellcheck disable=SC2086
timeout --kill-after=5 60 "$program" accept --quick --out "$out" $flags >"$out/last.log" 2>&1 9>&-

[ -s "$out/drain.txt" ] || exit 0
read -r _ reason <"$out/drain.txt"
scontrol update nodename="$node" state=drain reason="$reason"
trap - EXIT
exit 1  # This keeps the job off the node.
