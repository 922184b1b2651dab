#!/bin/sh
# Unpacks Debian's Slurm, Grid Engine and sshd into a folder, which the system tests lay over /usr in
# their own namespaces. Installing them would enable their daemons on this machine.
set -eu
[ ! -d "$1" ] || exit 0
[ "$(id -u)" = 0 ] || { echo "The system tests need root." >&2; exit 1; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/partial" "$work/files"
chown _apt "$work" "$work/partial"
apt-get update -qq
# This fetches what they need, too, unless the machine has it.
apt-get install -y -qq --no-install-recommends --download-only -o Dir::Cache::archives="$work" \
    slurmctld slurmd slurm-client openssh-server libjemalloc2 libdb5.3 libtirpc3
# What these would bring is a mail server.
(cd "$work" && apt-get download -qq gridengine-common gridengine-client gridengine-exec gridengine-master)
for package in "$work"/*.deb; do
    dpkg -x "$package" "$work/files"
done
for folder in bin sbin lib; do
    [ ! -d "$work/files/$folder" ] || cp -a "$work/files/$folder" "$work/files/usr/"
done
# The packages' own scripts would make these links.
for program in "$work"/files/usr/sbin/*-wlm; do
    [ ! -e "$program" ] || ln -s "$(basename "$program")" "${program%-wlm}"
done
mv "$work/files" "$1"
