#!/bin/bash
# Runs kvbaton in the environment that the base image gives only to interactive shells.

# A container's first process gets no signal that it has not asked for.
trap 'exit 143' TERM

# In a function, so that CANN's scripts, which read their arguments, do not see kvbaton's.
load() { source /opt/kvbaton/environment.sh; }

declare -A given=([PATH]=$PATH [LD_LIBRARY_PATH]=$LD_LIBRARY_PATH [LD_PRELOAD]=$LD_PRELOAD [PYTHONPATH]=$PYTHONPATH)
load >&2

# vllm-ascend's lines replace these lists, which would drop what the pod or the container runtime put there.
for name in "${!given[@]}"; do
    [[ -z ${given[$name]} || :${!name}: == *":${given[$name]}:"* ]] || export "$name=${!name:+${!name}:}${given[$name]}"
done

exec kvbaton "$@"
