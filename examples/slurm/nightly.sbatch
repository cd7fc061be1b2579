#!/bin/bash
#SBATCH --job-name=accept
#SBATCH --exclusive
#SBATCH --ntasks-per-node=8
#SBATCH --time=30
#
# Checks the nodes of its allocation, and drains those that are at fault themselves. Submit it as a
# user who may drain nodes, with allreduce-bench on PATH. Further arguments go to `accept`:
#
#   sbatch --nodes=16 --gpus-per-node=8 nightly.sbatch /shared/accept --link-rate 400gbit
#
# Set --ntasks-per-node to a node's GPUs if they are not 8. Its exit code is that of `accept`.

case $1 in "" | -*) echo "usage: nightly.sbatch FOLDER [FLAGS OF accept]" >&2; exit 2 ;; esac
out=$1
shift

trap : TERM  # At the time limit, stay until `accept` has written its report.
rm -f "$out/drain.txt"
allreduce-bench accept --out "$out" --label "$(date +%F)" --max-drain 4 "$@"
status=$?

if [ -s "$out/drain.txt" ]; then
    while read -r node reason; do
        scontrol update nodename="$node" state=drain reason="$reason"
    done <"$out/drain.txt"
fi
exit $status
