"""The warning for a component that others can reach and that has no secret."""

import ipaddress

from kvbaton.cli import report
from kvbaton.protocol.routes import SECRET_VARIABLE, deployment_secret


def warn_without_secret(address: str) -> None:
    if not deployment_secret() and not ipaddress.ip_address(address).is_loopback:
        report.complain(
            "warning",
            f"{SECRET_VARIABLE} is not set, so anyone who can reach a worker can claim or cancel its "
            "hand-overs: set it to one random value for the router and all workers",
        )
