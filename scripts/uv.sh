# Sourced from the repository's root: finds or installs uv, and decides where torch comes from.

UV_VERSION=0.13.15
PYTHON_VERSION=3.11 # the one that requirements.txt is resolved for

stop() {
    echo "kvbaton: error: $*" >&2
    exit 1
}

# Sets $uv.
find_uv() {
    local own="$PWD/.venv/uv"
    for uv in uv "$own/bin/uv"; do
        [[ $("$uv" pip compile --help 2>/dev/null) == *--excludes* ]] && return # the newest flag that we use
    done
    echo "Installing uv $UV_VERSION into .venv"
    if python3 -m pip --version >/dev/null 2>&1; then
        PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --upgrade --target "$own" "uv==$UV_VERSION"
    elif command -v curl >/dev/null; then
        curl -fsSL "https://astral.sh/uv/$UV_VERSION/install.sh" | UV_UNMANAGED_INSTALL="$own/bin" sh
    else
        stop "installing uv takes pip or curl, and neither is here: install one of the three"
    fi || stop "could not install uv: check the network, or put uv on PATH"
}

# vLLM's CPU build needs a torch that the default index lacks. uv reads none of pip's settings by itself.
torch_source=(--torch-backend cpu)
if [[ -n ${PIP_FIND_LINKS:-} ]]; then
    torch_source=()
    for folder in $PIP_FIND_LINKS; do torch_source+=(--find-links "$folder"); done
fi
if [[ -n ${PIP_INDEX_URL:-} ]]; then export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}; fi
