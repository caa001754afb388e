"""What the operator is told at start."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version

from kvbaton.spec.deployment import Spec

IMAGE_KINDS = ("control", "cpu", "cuda", "ascend-a2", "ascend-a3")


def default_images() -> dict[str, str]:
    """The tags that `make images` gives."""
    return {
        kind: f"localhost/kvbaton{'' if kind == 'control' else f'-{kind}'}:{version('kvbaton')}"
        for kind in IMAGE_KINDS
    }


def image_kind(spec: Spec) -> str:
    if spec.accelerator in ("cpu", "cuda"):
        return spec.accelerator
    return f"ascend-{spec.ascend.generation.lower()}"


@dataclass(frozen=True)
class Settings:
    images: Mapping[str, str] = field(default_factory=default_images)
    namespace: str | None = None  # the only one to watch
    home: str | None = None  # the namespace of the operator's own pod; None outside a pod
    # Pods that may reach engines, for their metrics: a namespace, and the label app.kubernetes.io/name.
    scrapers: tuple[tuple[str, str], ...] = ()
