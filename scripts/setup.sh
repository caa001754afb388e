#!/usr/bin/env bash
# Builds .venv. It needs no root, installs nothing elsewhere, and does nothing when nothing has changed.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/uv.sh

check_machine() {
    local system machine libc
    system=$(uname -s) machine=$(uname -m)
    [[ $system == Linux ]] ||
        stop "vLLM's CPU build and Mooncake need Linux, and this is $system: use a Linux VM or container"
    case $machine in
    x86_64) grep -qw avx2 /proc/cpuinfo || stop "vLLM needs AVX2, and this CPU lacks it: use another machine" ;;
    aarch64) ;;
    *) stop "vLLM and Mooncake have no builds for $machine: use an x86_64 or aarch64 machine" ;;
    esac
    libc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || libc="another C library"
    [[ $libc =~ ^glibc\ 2\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 31)) ||
        stop "the pinned wheels need glibc 2.31 or newer, and this has $libc: use Debian 12 or Ubuntu 22.04"
}

check_disk() {
    local needed=3 free
    free=$(df -Pk . | awk 'NR == 2 {print int($4 / 1048576)}')
    ((free >= needed)) || stop "set-up needs $needed GiB of disk, and $PWD has $free GiB free: make room"
}

# The path counts because a virtual environment cannot be moved.
fingerprint() {
    { pwd; cat pyproject.toml requirements.txt scripts/*.*; find kvbaton/kernels -name '*.py' -exec cat {} +; } | cksum
}

check_machine
python=.venv/bin/python stamp=.venv/setup.done
[[ -x $python && -f $stamp && $(<$stamp) == "$(fingerprint)" ]] && exit

[[ -x $python ]] || check_disk
find_uv
"$uv" venv --quiet --allow-existing --python "$PYTHON_VERSION" .venv ||
    stop "found no Python $PYTHON_VERSION and could not download one: install it, or check the network"

# Before the long download, since this is the step that some machines cannot do.
PYTHONPATH=. "$python" scripts/system_libraries.py

echo "Installing packages into .venv"
# Bytecode is compiled now because every engine process would otherwise do it, perhaps at each start.
install=("$uv" pip install --python "$python" --quiet --no-deps --compile-bytecode)
"${install[@]}" --requirements requirements.txt "${torch_source[@]}" ||
    stop "could not install requirements.txt: torch comes from PIP_FIND_LINKS if that is set, else from" \
        "PyTorch's CPU index, so check the one in use"
"${install[@]}" --no-build-isolation --editable .
"$python" -m compileall -q kvbaton

echo "Compiling kernels"
"$python" -c 'from kvbaton.kernels import attention, cpu; cpu.precompile(); attention.precompile()'

fingerprint >$stamp
