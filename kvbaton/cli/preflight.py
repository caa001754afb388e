"""Everything that can be known to fail before an engine spends a minute loading."""

from collections.abc import Iterable

from kvbaton.cli.installation import check_installation
from kvbaton.cli.model import model_config
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.fit import check_fit


def preflight(spec: Spec, roles: Iterable[Role]) -> None:
    check_installation()
    for role in roles:
        check_fit(spec, role, model_config(spec.model, spec.args_of(role)))
