#!/bin/sh
# Puts the programs of a Kubernetes cluster into a folder: conda-forge's Kubernetes and CoreDNS, and
# Debian's etcd and container runtime. Installing Debian's would enable their daemons on this machine.
set -eu
[ ! -d "$1/debian" ] || exit 0
[ "$(id -u)" = 0 ] || { echo "The Kubernetes tests need root." >&2; exit 1; }
command -v micromamba >/dev/null ||
    { echo "The Kubernetes tests need micromamba to install Kubernetes." >&2; exit 1; }

micromamba create --quiet --yes --prefix "$(realpath -m "$1")/conda" --override-channels \
    --channel conda-forge kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 coredns

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chown _apt "$work"
apt-get update -qq
(cd "$work" && apt-get download -qq busybox-static containerd containernetworking-plugins etcd-server runc)
for package in "$work"/*.deb; do
    dpkg -x "$package" "$work/files"
done
mv "$work/files" "$1/debian"
