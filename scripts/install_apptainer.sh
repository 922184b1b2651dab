#!/bin/sh
# Installs conda-forge's Apptainer into a folder, unless the machine has one. Debian 12 has none.
set -eu
if [ -x "$1/bin/apptainer" ] || command -v apptainer >/dev/null; then
    exit 0
fi
command -v micromamba >/dev/null ||
    { echo "The system tests need Apptainer, or micromamba to install it." >&2; exit 1; }
micromamba create --quiet --yes --prefix "$(realpath -m "$1")" \
    --override-channels --channel conda-forge 'apptainer=1.4'
