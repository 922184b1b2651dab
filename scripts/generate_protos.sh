#!/bin/sh
# generate_protos.sh COMPILER_ENV [--check]
# Writes the code for proto/muster_proto/*.proto; with --check, fails if the committed code differs.
set -eu
bin=$(cd "$1/bin" && pwd)
fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
cd proto

protoc() { PATH="$bin:$PATH" "$bin/python" -m grpc_tools.protoc -I. "$@"; }
protoc --python_out="$fresh" --mypy_out=quiet:"$fresh" muster_proto/*.proto
protoc --grpc_python_out="$fresh" --mypy_grpc_out=quiet:"$fresh" \
    $(grep -l '^service ' muster_proto/*.proto)

if [ "${2:-}" = --check ]; then
    mkdir "$fresh/committed"
    cp muster_proto/*_pb2* "$fresh/committed"
    diff -rq "$fresh/committed" "$fresh/muster_proto" ||
        { echo "The generated code is stale: run 'make proto'." >&2; exit 1; }
else
    rm -f muster_proto/*_pb2*
    cp "$fresh"/muster_proto/* muster_proto/
fi
