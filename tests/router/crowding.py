"""The decode schedulers of `tests/schedulers.py`, in an engine that admits all the prompts that fit.

Decode would otherwise keep more room for each answer than a test has the time to fill. Only for
`--scheduler-cls`, since importing this changes the process.
"""

from kvbaton.decode_worker import room
from tests.schedulers import DecodeOnly, Recomputing

__all__ = ["DecodeOnly", "Recomputing"]

room.HEADROOM_TOKENS = 0
