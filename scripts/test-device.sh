#!/usr/bin/env bash
# Runs tests/device in the Python that holds this machine's vLLM: PYTHON, or else python3. It changes nothing
# in that environment: the test tools that it lacks go into build/device.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/uv.sh

python=${PYTHON:-python3}
command -v "$python" >/dev/null || stop "there is no $python: set PYTHON to the one that has vLLM"
"$python" -m tests.device.machine

tools=$PWD/build/device
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}:$tools
for tool in pytest hypothesis httpx; do
    "$python" -c "import $tool" 2>/dev/null && continue
    echo "Installing $tool into build/device"
    "$python" -m pip install --quiet --upgrade --target "$tools" "$(grep "^$tool==" requirements.txt)" ||
        stop "could not install $tool: check the network, or install it beside vLLM"
done
exec "$python" -m pytest tests/device -m device "$@"
