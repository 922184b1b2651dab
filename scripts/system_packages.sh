#!/bin/sh
# Installs what the system tests need and this Debian machine lacks. None of it starts a daemon.
set -eu
export DEBIAN_FRONTEND=noninteractive

missing=
for package in chromium iproute2 nftables passwd python3 python3-hatchling python3-venv sqlite3 \
    systemd util-linux; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
        missing="$missing $package"
done
if [ -z "$missing" ] && command -v promtool >/dev/null; then
    exit 0
fi
[ "$(id -u)" = 0 ] || { echo "The system tests need root." >&2; exit 1; }

apt-get update -qq
[ -z "$missing" ] || apt-get install -y -qq --no-install-recommends $missing

if command -v promtool >/dev/null; then
    exit 0
elif apt-cache show promtool 2>/dev/null | grep -q '^Package:'; then
    apt-get install -y -qq --no-install-recommends promtool
else
    # Debian 12 has it only in the server's package, which would enable the server.
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    chown _apt "$folder"
    (cd "$folder" && apt-get download -qq prometheus && dpkg -x prometheus_*.deb files)
    install "$folder/files/usr/bin/promtool" /usr/local/bin/
fi
