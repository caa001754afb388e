"""Everything that can be known to fail before an engine spends a minute loading."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from kvbaton.cli import report
from kvbaton.cli.installation import check_installation, version_caveats
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.cache import Checkpoint, check_cache
from kvbaton.spec.deployment import Spec
from kvbaton.spec.fit import check_fit
from kvbaton.spec.speculation import has_draft, speculation


def preflight(spec: Spec, roles: Mapping[Role, Mapping[str, str]]) -> dict[Role, Checkpoint]:
    """`roles` has the variables that each role's engines will get, beyond this process's own."""
    check_installation(spec.accelerator or "cpu")
    for warning in version_caveats():
        report.complain("warning", warning)
    checkpoints = {}
    for role, env in roles.items():
        with _variables(env):
            # The hub's client reads HF_HOME and its like once, on import.
            from kvbaton.cli.model import read_checkpoint

            found = read_checkpoint(spec.model, spec.args_of(role), ask_hub=spec.accelerator == "ascend")
            _check_draft(spec.args_of(role))
        check_fit(spec, role, found.config)
        if role == "decode":
            check_cache(spec, found)
        elif spec.hidden_states:
            _check_writable(spec.hidden_states.path)
        checkpoints[role] = found
    return checkpoints


def _check_draft(args: Sequence[str]) -> None:
    """A draft has a revision of its own, and shares only the token with its model."""
    from kvbaton.cli.model import hub_token, read_checkpoint

    draft = speculation(args)
    if not has_draft(args) or not draft.get("model"):
        return
    flags = {"--revision": draft.get("revision"), "--hf-token": hub_token(args)}
    try:
        read_checkpoint(str(draft["model"]), [f"{flag}={value}" for flag, value in flags.items() if value])
    except KvbatonError as error:
        raise KvbatonError(f"the draft model: {error}") from None


def _check_writable(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise KvbatonError(
            f"cannot write hidden states to {folder} ({error.strerror}): name a folder that this user may "
            "write to, in hiddenStates.path (--hidden-states-folder)"
        ) from None


@contextlib.contextmanager
def _variables(env: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            del os.environ[name]
        os.environ.update(before)
