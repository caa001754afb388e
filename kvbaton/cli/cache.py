"""Getting decode's static scales ready before its engine starts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvbaton.cli.calibration import perform
from kvbaton.cli.lifetime import exit_when_stopped
from kvbaton.errors import KvbatonError
from kvbaton.protocol.calibration import Check, Found, Recall, Source
from kvbaton.spec.cache import Checkpoint, needs_scales
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import flag_value
from kvbaton.spec.pods import KvScales


@exit_when_stopped()
def with_scales(
    spec: Spec, checkpoint: Checkpoint, env: Mapping[str, str], *, calibrate: bool
) -> tuple[Spec, Checkpoint]:
    """What to launch decode with. `env` is decode's. With `calibrate`, missing scales are measured."""
    if not needs_scales(spec, "decode", checkpoint):
        return spec, checkpoint
    from kvbaton.cli.model import hub_token

    args = spec.args_of("decode")
    revision, download_dir = flag_value(args, "--revision"), flag_value(args, "--download-dir")
    source = Source(spec.model, revision, hub_token(args), download_dir)
    if not checkpoint.config:
        raise KvbatonError(
            f"only vLLM can reach {spec.model}, so its scales cannot be checked: name a folder"
        )
    if not spec.decode.kv_scales and not checkpoint.c8:
        if not calibrate:
            raise KvbatonError(
                f"decode.kvCache is c8, but {spec.model} has no scales of its own: write some with "
                "`kvbaton calibrate`, and name them in decode.kvScales (--decode-kv-scales)"
            )
        check_measurable(spec.model, checkpoint)
        update: dict[str, Any] = {"kv_scales": KvScales(path=perform(Recall(source), Found, env).path)}
        spec = spec.model_copy(update={"decode": spec.decode.model_copy(update=update)})
        if spec.accelerator != "ascend":
            return spec, checkpoint
    scales = spec.decode.kv_scales
    task = Check(
        source, dict(checkpoint.config), scales.path if scales else None, spec.accelerator == "ascend"
    )
    return spec, replace(checkpoint, folder=perform(task, Found, env).path)


def check_measurable(model: str, checkpoint: Checkpoint) -> None:
    if checkpoint.attention == "sparse":
        raise KvbatonError(f"{model} uses sparse MLA, whose C8 needs no scales: see docs/configuration.md")
    if checkpoint.quantization:
        raise KvbatonError(
            f"{model} has quantized weights ({checkpoint.quantization}), and only floats can be measured: "
            "run `kvbaton calibrate` on the model that it was made from"
        )
