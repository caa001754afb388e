"""What a condition says, before it is given its type and its times."""

from dataclasses import dataclass
from typing import Literal

from kvbaton.operator.names import PAUSED

# Reasons that pass by themselves. Any other that keeps a condition from holding is worth a warning.
UNDER_WAY = ("Starting", "Loading", "Restarting", "Probing", "WaitingForEngines", "InProgress")


@dataclass(frozen=True)
class Verdict:
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str

    @property
    def alarming(self) -> bool:
        return self.status == "False" and self.reason not in UNDER_WAY


PAUSE = Verdict("Unknown", "Paused", f"nothing is changed while the annotation {PAUSED} is true")
