#!/usr/bin/env bash
# Installs Triton into .venv/triton, for the tests that put that folder on their path. It stays out of the
# environment itself because vLLM's CPU build behaves differently when it can import Triton.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/uv.sh

version=3.7.1 # the one that the pinned torch's build for CUDA requires
folder=.venv/triton
[[ -f $folder/$version.done ]] && exit

find_uv
echo "Installing Triton into $folder"
rm -rf $folder
"$uv" pip install --python .venv/bin/python --quiet --no-deps --compile-bytecode --target $folder "triton==$version" ||
    stop "could not install Triton $version, which takes 700 MB: check the network and the disk"
touch $folder/$version.done
