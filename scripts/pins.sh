#!/usr/bin/env bash
# Resolves pyproject.toml into requirements.txt, keeping the versions that still fit.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/uv.sh
find_uv

"$uv" pip compile pyproject.toml --extra cpu --extra plot --extra ray --group dev --excludes scripts/excluded.txt \
    --python-platform x86_64-manylinux_2_31 --python-version "$PYTHON_VERSION" "${torch_source[@]}" \
    --no-annotate --custom-compile-command 'make pins' --output-file requirements.txt --quiet "$@"
