#!/usr/bin/env bash
# Puts prometheus and promtool into .venv/prometheus: this machine's own, or else its distribution's, with no root.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/uv.sh

folder=$PWD/.venv/prometheus
[[ -x $folder/prometheus && -x $folder/promtool ]] && exit

cure="put prometheus and promtool on PATH"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$folder" "$scratch/lists/partial"
apt=(apt-get -qq "--option=Dir::State::Lists=$scratch/lists" "--option=Dir::Cache=$scratch" --option=Debug::NoLocking=true)

for program in prometheus promtool; do
    if own=$(command -v $program); then
        ln -sf "$own" "$folder/$program"
        continue
    fi
    # In older distributions, the first package has both.
    if [[ ! -x $scratch/usr/bin/$program ]]; then
        command -v apt-get >/dev/null || stop "$program is missing, and there is no apt-get to fetch it: $cure"
        echo "Unpacking $program into .venv/prometheus"
        # This fails if any source does, even one that we have no use for. The next step is the judge.
        "${apt[@]}" update &>/dev/null || true
        said=$(cd "$scratch" && "${apt[@]}" download $program 2>&1) || stop "could not fetch $program ($said): $cure"
        dpkg-deb -x "$scratch/$program"_*.deb "$scratch"
    fi
    install "$scratch/usr/bin/$program" "$folder/$program.part"
    mv "$folder/$program.part" "$folder/$program"
done
