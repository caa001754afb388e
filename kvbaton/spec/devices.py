"""The variables that an accelerator's runtime needs, whatever the address that its engine gets."""

from kvbaton.spec.deployment import Spec


def device_env(spec: Spec) -> dict[str, str]:
    """Defaults. They stand in a pod's own spec, so that they also reach whatever is run in it by hand."""
    if spec.accelerator != "ascend":
        return {}
    env = {
        "HCCL_BUFFSIZE": "256" if spec.ascend.generation == "A2" else "512",
        "HCCL_OP_EXPANSION_MODE": "AIV",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    }
    if spec.ascend.fabric == "roce":
        env |= {"HCCL_INTRA_ROCE_ENABLE": "1", "HCCL_INTRA_PCIE_ENABLE": "0"}
    return env
