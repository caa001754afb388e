"""Everything that can be known to fail before an engine spends a minute loading."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from kvbaton.cli import report
from kvbaton.cli.installation import check_installation, version_caveats
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.cache import Checkpoint, check_cache
from kvbaton.spec.deployment import Spec
from kvbaton.spec.fit import check_fit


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
        check_fit(spec, role, found.config)
        if role == "decode":
            check_cache(spec, found)
        checkpoints[role] = found
    return checkpoints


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
