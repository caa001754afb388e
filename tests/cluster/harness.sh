#!/usr/bin/env bash
# The test cluster, with kvbaton's images built from the working tree. It needs no image registry.
#
# The images come from the real Containerfile, on a base made by debootstrap. The CPU worker's base has no
# torch or vLLM of its own: it imports those of .venv, which the cluster mounts into its containers with
# the model cache. So the image is small, and resources run as users write them.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
readonly SUITE=bookworm # has the Python that .venv has
readonly CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/kvbaton-tests
readonly CLUSTER=tests/cluster/cluster.sh PYTHON=.venv/bin/python

# The tests find the base and the saved wheels through these. With a store of their own, images made here
# never replace a user's of the same name.
export KVBATON_TEST_CACHE=$CACHE CONTAINERS_STORAGE_CONF=$CACHE/storage.conf BUILDAH_ISOLATION=chroot
export CLUSTER_SHARE=$CACHE/share

usage() {
  cat <<USAGE
Usage: ${0##*/} test [PYTEST FLAG...] | up | exec CMD... | down

  test  start a cluster of its own, run the tests in it, and take it down
  up    rebuild the images, start the cluster in CLUSTER_DIR unless it runs, and load them
  exec  run a command in that cluster, as the tests are run
  down  take that cluster down

Bases, layers and wheels stay in $CACHE.
USAGE
}

say() { echo "harness: $*" >&2; }
die() { say "$*"; exit 1; }

# quietly WHAT CMD...: shows the output only of a failure.
quietly() {
  local began=$SECONDS
  say "$1"
  "${@:2}" >"$CACHE/step.log" 2>&1 8<&- || { tail -n 40 "$CACHE/step.log" >&2; die "failed while $1"; }
  ((SECONDS - began < 10)) || say "  took $((SECONDS - began)) s"
}

install_programs() {
  local name missing=()
  for name in buildah debootstrap; do command -v $name >/dev/null || missing+=("$name"); done
  ((${#missing[@]})) || return 0
  command -v apt-get >/dev/null || die "missing ${missing[*]}, and no apt-get to install with; use Debian or Ubuntu"
  apt-get update -qq >&2 || true # fails if any source does; the next step is the judge
  quietly "installing ${missing[*]}" \
    env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

make_store() {
  local driver=overlay
  [[ $(stat --file-system --format %T "$CACHE") != overlayfs ]] || driver=vfs # overlays do not stack
  printf '[storage]\ndriver = "%s"\ngraphroot = "%s"\nrunroot = "%s"\n' \
    $driver "$CACHE/storage" "$CACHE/run" >"$CONTAINERS_STORAGE_CONF"
}

has_image() { buildah inspect --type image "$1" &>/dev/null; }

make_python_base() (
  local root=$CACHE/root mirror container
  rm -rf --one-file-system "$root"
  # shellcheck disable=SC2016 # apt's own placeholder
  mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $SUITE" 'Origin: Debian' | sed -n 1p)
  # In a mount namespace, so that an interrupted run leaves nothing mounted.
  unshare --mount debootstrap --variant=minbase --include=python3,python3-venv $SUITE "$root" ${mirror:+"$mirror"} &&
    apt-config dump Acquire::Check-Date Acquire::Check-Valid-Until Acquire::http::Proxy >"$root/etc/apt/apt.conf" &&
    chroot "$root" /usr/bin/python3 -m venv /opt/venv &&
    rm -rf "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,locale}/* &&
    container=$(buildah from scratch) &&
    buildah add --quiet "$container" "$root" / &&
    buildah config --env PATH=/opt/venv/bin:/usr/sbin:/usr/bin "$container" &&
    buildah commit --quiet --rm "$container" localhost/test-python &&
    rm -rf --one-file-system "$root"
)

make_vllm_base() {
  buildah build --tag localhost/test-vllm --file - "$CLUSTER_SHARE" <<'CONTAINERFILE'
FROM localhost/test-python
RUN echo /opt/host/packages >/opt/venv/lib/python3.11/site-packages/host.pth
ENV HF_HUB_CACHE=/opt/host/models HF_HUB_OFFLINE=1
CONTAINERFILE
}

share_host_files() {
  "$PYTHON" - "$MODEL" "$CLUSTER_SHARE" <<'PYTHON'
import pathlib, sys, sysconfig
import huggingface_hub as hub

model, share = sys.argv[1], pathlib.Path(sys.argv[2])
hub.snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
share.mkdir(exist_ok=True)
for name, folder in {"packages": sysconfig.get_path("purelib"), "models": hub.constants.HF_HUB_CACHE}.items():
    (share / name).unlink(missing_ok=True)
    (share / name).symlink_to(folder)
PYTHON
}

images() { scripts/images.sh --builder buildah --base control=localhost/test-python --base cpu=localhost/test-vllm "$@"; }

# Once for each set of dependencies. The tests build from it with no network.
save_wheels() {
  local stamp
  stamp=$(cat Containerfile requirements.txt scripts/image/*.py | cksum)
  [[ $(cat "$CACHE/wheels/stamp" 2>/dev/null) != "$stamp" ]] || return 0
  quietly "saving wheels" images --save-wheels "$CACHE/wheels" control
  echo "$stamp" >"$CACHE/wheels/stamp"
}

cmd_up() {
  [[ -x $PYTHON ]] || die "there is no .venv; run 'make setup'"
  mkdir -p "$CACHE"
  exec 8<"$CACHE"
  flock 8 # runs on other clusters use this cache too
  install_programs
  make_store
  quietly "fetching $MODEL" share_host_files
  "$CLUSTER" up 8<&-
  # shellcheck disable=SC2016 # the inner shell expands it
  "$CLUSTER" exec sh -c 'test -e "${KUBECONFIG%/*}/container.json"' ||
    die "the running cluster has no node that mounts .venv; run '$0 down' first"
  has_image localhost/test-python || quietly "making a base image with debootstrap" make_python_base
  has_image localhost/test-vllm || quietly "making a base image for workers" make_vllm_base
  quietly "building the control image" images --save "$CACHE/images" control
  quietly "building the CPU image" images --save "$CACHE/images" cpu \
    -- --volume "$(realpath "$CLUSTER_SHARE/packages"):/opt/host/packages:ro"
  save_wheels
  quietly "loading the control image" "$CLUSTER" load "$CACHE/images/control.tar"
  quietly "loading the CPU image" "$CLUSTER" load "$CACHE/images/cpu.tar"
  exec 8<&-
}

cmd_exec() { HF_HUB_OFFLINE=1 "$CLUSTER" exec "$@"; }

cmd_down() { "$CLUSTER" down; }

cmd_test() {
  CLUSTER_DIR=$(mktemp -d -t kvbaton-cluster.XXXXXX)
  export CLUSTER_DIR
  trap cmd_down EXIT
  cmd_up
  cmd_exec .venv/bin/pytest -m cluster -o testpaths=tests/cluster "$@"
}

case ${1:-} in
  test | up | exec | down) ;;
  *) usage >&2; exit 2 ;;
esac
((EUID == 0)) || die "needs root to create namespaces and build images, but runs as $(id -un); use sudo"
"cmd_$1" "${@:2}"
