#!/bin/sh
# Unpacks Debian's Slurm, and whatever it needs that this machine lacks, into the given folder.
# Nothing is installed, so the machine gains no daemon and no srun.
set -eu
mkdir -p "$1/packages/partial" "$1/lists/partial"
folder=$(cd "$1" && pwd)
apt="apt-get -qq -o Dir::State::lists=$folder/lists -o Dir::Cache=$folder/packages"
apt="$apt -o Dir::Cache::archives=$folder/packages -o Debug::NoLocking=1 -o APT::Sandbox::User=$(id -un)"
$apt update
# Only PMIx's -dev package has the libpmix.so that Slurm looks for.
$apt install --download-only --reinstall -y --no-install-recommends \
    slurmctld slurmd slurm-client munge libpmix-dev >/dev/null
for package in "$folder"/packages/*.deb; do
    dpkg-deb --extract "$package" "$folder"
done
rm -r "$folder/packages" "$folder/lists"
for daemon in slurmctld slurmd slurmstepd; do  # as the packages' own scripts would
    [ -e "$folder/usr/sbin/$daemon" ] || ln -s "$daemon-wlm" "$folder/usr/sbin/$daemon"
done
