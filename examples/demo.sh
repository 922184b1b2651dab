#!/bin/sh
# What `make demo` runs, from the repository's root.
set -eu

show() { printf '\n== %s\n$ ' "$1"; shift; echo "$@"; "$@"; }

if muster doctor --quick --gpus 1 >/dev/null 2>&1; then
    show "This machine's GPUs" muster run --gpus 1:8 examples/train.py
else
    show "This machine has no free GPU, so two CPU ranks" \
        muster run --gpus 0 --nproc-per-node 2 examples/train.py
fi

show "Four simulated GPUs, three of whose pairs hang" \
    muster run --gpus 4 --simulate examples/four-1080ti.yaml examples/train.py --cpu

code=0
show "A script that hangs" muster run --gpus 0 --nproc-per-node 2 examples/hang.py || code=$?
[ "$code" = 4 ] || { echo "Expected exit code 4 (hung), and got $code." >&2; exit 1; }
