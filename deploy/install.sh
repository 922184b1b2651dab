#!/bin/sh
# Installs or upgrades one of Muster's services from this source tree. Running jobs go on.
set -eu
umask 022

usage() {
    cat <<'END'
Usage: install.sh coordinator|worker|dashboard [--join] [--python PATH] [--completion] [-- OPTIONS...]

  --join         Read a token of `muster token join` from standard input. A worker needs it once.
  --python PATH  Python 3.10 or newer, for the first installation. Default: /usr/bin/python3.
  --completion   Install completion for bash.
  -- OPTIONS     The daemon's options. They are kept until others are given.
END
}

fail() {
    echo "install.sh: $*" >&2
    exit 2
}

source=$(cd "$(dirname "$0")/.." && pwd)
prefix=/opt/muster
worker_state=/var/lib/muster-worker
role= join= completion= has_options= python=/usr/bin/python3

while [ $# -gt 0 ]; do
    case $1 in
    coordinator | worker | dashboard) [ -z "$role" ] || fail "install one role at a time"; role=$1 ;;
    --join) join=yes ;;
    --python) [ $# -gt 1 ] || fail "--python needs a path"; python=$2; shift ;;
    --completion) completion=yes ;;
    --) has_options=yes; shift; break ;;
    -h | --help) usage; exit 0 ;;
    *muster1.*) fail "give the token on standard input, since anyone can read a command line" ;;
    *) fail "unknown argument $1; see --help" ;;
    esac
    shift
done
[ -n "$role" ] || { usage >&2; exit 2; }
for option; do
    case $option in
    *muster1.*) fail "give the token on standard input, since anyone can read a command line" ;;
    *[!A-Za-z0-9_.,:/=@+[\]-]*) fail "write '$option' in /etc/default/muster-$role yourself" ;;
    esac
done
[ "$(id -u)" = 0 ] || fail "run this as root"
[ -d /run/systemd/system ] || fail "systemd is not running here"
unit=muster-$role.service

# Asked for first, so that the slow part needs nobody.
if [ -n "$join" ]; then
    [ "$role" = worker ] || fail "--join is for a worker"
    if [ -t 0 ]; then
        printf 'Join token: ' >&2
        read -r token
    else
        token=$(cat)
    fi
    case $token in
    *muster1.*) ;;
    *) fail "standard input holds no token; make one with \`muster token join\`" ;;
    esac
elif [ "$role" = worker ] && ! grep -qs '"joined": true' "$worker_state/node.json"; then
    fail "this node has not joined a cluster; add --join"
fi

# Nothing in the caller's folder or variables may stand in for a package.
case $python in /*) ;; *) python=$(command -v "$python") || fail "--python: not found" ;; esac
python=$(realpath "$python")
cd /
unset PYTHONPATH PYTHONHOME
mkdir -p "$prefix/releases"
[ -z "$(find "$prefix/" "$prefix/releases" -maxdepth 0 ! -user root -o -perm /022)" ] ||
    fail "only root may be able to write to $prefix, since root runs what is there"
exec 9>"$prefix/.lock"
chmod 600 "$prefix/.lock"
flock 9

# Releases share one torch. It is large, and an upgrade must not swap the build that suits the GPUs.
torch=$prefix/torch
[ ! -x "$torch/bin/python" ] || python=$torch/bin/python
setpriv --reuid 65534 --regid 65534 --clear-groups env "$python" -I -c \
    'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "$python must be Python 3.10 or newer, with venv (python3-venv), that any account can run"
[ -x "$torch/bin/python" ] || "$python" -m venv "$torch"
"$torch/bin/python" -I -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' ||
    "$torch/bin/python" -I -m pip install torch numpy

packages_of() {
    "$1/bin/python" -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
}

# A release is never changed, since running jobs go on loading files from theirs. It is named
# after its source, so that it has the same path on every node.
digest=$(cd "$source" && find pyproject.toml analysis cli coordinator proto worker -type f \
    ! -name '*.pyc' -exec sha256sum {} + | LC_ALL=C sort | sha256sum | cut -c 1-12)
release=$prefix/releases/$digest
if [ ! -e "$release/complete" ]; then
    echo "Installing into $release"
    "$torch/bin/python" -I -m venv --clear --without-pip "$release" # it borrows pip with torch
    echo "import site; site.addsitedir('$(packages_of "$torch")')" \
        >"$(packages_of "$release")/torch.pth"
    "$release/bin/python" -I -m pip install --quiet "$source"
    "$release/bin/python" -I -c 'import muster.commands.coordinator, muster.commands.worker'
    touch "$release/complete"
fi

# Not a link: Python would load modules through it, and an upgrade would swap them under a job.
printf '#!/bin/sh\nexec %s/bin/python "$@"\n' "$release" >"$prefix/python.new"
chmod 755 "$prefix/python.new"
mv "$prefix/python.new" "$prefix/python"
mkdir -p /usr/local/bin /etc/default
ln -sfn "$release/bin/muster" /usr/local/bin/muster
if [ -n "$completion" ]; then
    mkdir -p /usr/local/share/bash-completion/completions
    _MUSTER_COMPLETE=bash_source "$release/bin/muster" \
        >/usr/local/share/bash-completion/completions/muster
fi

if [ "$role" = coordinator ]; then
    getent passwd muster >/dev/null ||
        useradd --system --user-group --no-create-home --home-dir /var/lib/muster-coordinator \
            --shell /usr/sbin/nologin muster
    [ "$(id -u muster)" -lt 1000 ] || fail "the account muster must have a uid below 1000"
elif [ "$role" = dashboard ]; then
    # Not the coordinator's account, which may log in as an administrator.
    getent passwd muster-dashboard >/dev/null ||
        useradd --system --user-group --no-create-home --home-dir /nonexistent \
            --shell /usr/sbin/nologin muster-dashboard
fi
if [ -n "$has_options" ]; then
    printf 'OPTIONS="%s"\n' "$*" >"/etc/default/muster-$role"
fi
if [ -n "$join" ]; then
    install -d -m 711 "$worker_state"
    trap 'rm -f "$worker_state/join-token"' EXIT
    trap 'exit 1' HUP INT TERM
    (umask 077 && printf '%s\n' "$token" >"$worker_state/join-token")
fi

install -m 644 "$source/deploy/systemd/$unit" /etc/systemd/system/
systemctl daemon-reload
systemctl enable --quiet "$unit"
if ! systemctl restart "$unit"; then
    journalctl --unit "$unit" --lines 15 --no-pager --output cat >&2
    exit 1
fi
echo "$unit is running from $release"
