#!/usr/bin/env bash
# Builds kvbaton's images from the Containerfile. See docs/images.md.
set -euo pipefail

ROOT=$(cd "$(dirname "$0")/.." && pwd)
KINDS="control cpu cuda ascend-a2 ascend-a3"

default_base() {
    case $1 in
    control) echo docker.io/library/python:3.11-slim ;;
    cpu) echo docker.io/vllm/vllm-openai-cpu:v0.32.0 ;;
    cuda) echo docker.io/vllm/vllm-openai:v0.32.0 ;;
    ascend-a2) echo quay.io/ascend/vllm-ascend:v0.35.0rc1 ;;
    ascend-a3) echo quay.io/ascend/vllm-ascend:v0.35.0rc1-a3 ;;
    esac
}

usage() {
    cat <<USAGE
Usage: make images ARGS='[OPTION...] [KIND...] [-- BUILDER FLAG...]'

KIND is one of: $KINDS (default: control cpu)

  --registry PREFIX    name the images PREFIX/kvbaton and PREFIX/kvbaton-KIND (default: localhost)
  --tag TAG            default: kvbaton's version
  --base KIND=IMAGE    build that kind on another base
  --push               push each image
  --save FOLDER        write each image to FOLDER/KIND.tar, for loading into a node
  --wheels FOLDER      install packages from FOLDER/KIND alone, with no network
  --save-wheels FOLDER fill FOLDER/KIND for --wheels, and build no image
  --builder PROGRAM    buildah, podman or docker (default: the first that is installed)
USAGE
}

stop() {
    echo "kvbaton: error: $*" >&2
    exit 1
}

check_kind() { [[ " $KINDS " == *" $1 "* && $1 != *" "* ]] || stop "'$1' is no kind of image: use one of $KINDS"; }

registry=localhost tag=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$ROOT/pyproject.toml")
kinds=() bases=() flags=() push= save= wheels= save_wheels= builder=
while (($#)); do
    case $1 in
    -h | --help) usage && exit ;;
    --) flags=("${@:2}") && break ;;
    --push) push=1 ;;
    --registry | --tag | --base | --save | --wheels | --save-wheels | --builder)
        [[ -n ${2:-} && $2 != -* ]] || stop "$1 needs a value: see --help"
        case $1 in
        --registry) registry=${2%/} ;;
        --tag) tag=$2 ;;
        --base)
            [[ $2 == *=?* ]] || stop "--base is '$2': write it as KIND=IMAGE"
            check_kind "${2%%=*}"
            bases+=("$2")
            ;;
        --save) save=$2 ;;
        --wheels) wheels=$2 ;;
        --save-wheels) save_wheels=$2 ;;
        --builder) builder=$2 ;;
        esac
        shift
        ;;
    -*) stop "there is no option $1: see --help, and put the builder's own flags after --" ;;
    *) check_kind "$1" && kinds+=("$1") ;;
    esac
    shift
done
((${#kinds[@]})) || kinds=(control cpu)

[[ -z $push || $registry != localhost ]] || stop "--push needs somewhere to push to: add --registry"
[[ -z $save_wheels || -z $push$save$wheels ]] || stop "--save-wheels builds no image: drop --push, --save and --wheels"
for kind in "${kinds[@]}"; do
    [[ -z $wheels || -d $wheels/$kind ]] || stop "$wheels/$kind is not a folder: fill it with --save-wheels $wheels $kind"
done
if [[ -z $builder ]]; then
    for builder in buildah podman docker; do command -v $builder >/dev/null && break; done
fi
[[ $builder =~ ^(buildah|podman|docker)$ ]] || stop "--builder is '$builder': use buildah, podman or docker"
command -v "$builder" >/dev/null || stop "$builder is not installed: install buildah, podman or docker"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# pip_setting VARIABLE KEY: as pip on this machine has it.
pip_setting() { printenv "$1" || python3 -m pip config get "global.$2" 2>/dev/null || true; }

# As secrets, since an index's address may hold a password, and build arguments stay in the image.
pass_pip_settings() {
    local setting value
    : >"$scratch/pip"
    for setting in PIP_INDEX_URL:index-url PIP_TRUSTED_HOST:trusted-host; do
        value=$(pip_setting "${setting%:*}" "${setting#*:}")
        [[ -z $value ]] || echo "${setting%:*}=${value//$'\n'/ }" >>"$scratch/pip"
    done
    flags+=(--secret "id=pip,src=$scratch/pip")
    value=$(pip_setting PIP_CERT cert)
    [[ ! -f $value ]] || flags+=(--secret "id=ca,src=$value")
}

# build KIND FLAG...
build() {
    local kind=$1 base given
    base=$(default_base "$kind")
    for given in ${bases[@]+"${bases[@]}"}; do [[ $given != "$kind="* ]] || base=${given#*=}; done
    local command=("$builder" build --file "$ROOT/Containerfile" --build-arg "BASE=$base" --build-arg "KIND=$kind")
    [[ $builder == docker ]] || command+=(--layers)
    [[ -z $wheels ]] || command+=(--build-arg OFFLINE=1 --build-context "wheels=$(cd "$wheels/$kind" && pwd)")
    DOCKER_BUILDKIT=1 "${command[@]}" "${@:2}" ${flags[@]+"${flags[@]}"} "$ROOT" ||
        stop "could not build $kind on $base, for the reason above; --base $kind=IMAGE names another base"
}

# archive IMAGE FILE
archive() {
    rm -f "$2" # buildah and podman do not overwrite one
    if [[ $builder == buildah ]]; then
        buildah push --quiet "$1" "docker-archive:$2:$1"
    else
        "$builder" save --output "$2" "$1"
    fi
}

[[ -n $wheels ]] || pass_pip_settings
for kind in "${kinds[@]}"; do
    if [[ -n $save_wheels ]]; then
        mkdir -p "$save_wheels/$kind"
        build "$kind" --target saved-wheels --output "type=local,dest=$scratch/$kind"
        # Packages saved for an earlier base would be installed too.
        rm -f "$save_wheels/$kind"/*.whl "$save_wheels/$kind"/*.deb
        cp "$scratch/$kind"/* "$save_wheels/$kind"
        echo "Filled $save_wheels/$kind"
        continue
    fi
    image=$registry/kvbaton-$kind:$tag target=worker
    [[ $kind != control ]] || image=$registry/kvbaton:$tag target=control
    build "$kind" --target "$target" --tag "$image"
    if [[ -n $save ]]; then
        mkdir -p "$save"
        archive "$image" "$save/$kind.tar"
    fi
    [[ -z $push ]] || "$builder" push "$image" || stop "could not push $image: try '$builder login ${registry%%/*}'"
    echo "Built $image"
done
