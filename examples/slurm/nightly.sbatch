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
# Its exit code is that of `accept`.

out=${1:?give the folder for the results}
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
