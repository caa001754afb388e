"""How a router and a worker carry an answer over from one engine to the next.

The router adds `FIELD` to the client's body. The worker then follows each event with a *mark*: a comment line
with the tokens that led to it. The router takes the marks off, and sends them back when it asks again.
The tokens that end an answer are in no mark, so there is always something left to go on with.

The Responses and Messages APIs name their events. There, unnamed ones are for the router alone, and say what
a completion's would: an error with its status, a preemption, `ENDING`, and `[DONE]`. A worker that goes on
from steps sends their named events again: one step can make several, and the router may have had only some.
"""

from typing import Annotated

import msgspec

FIELD = "kvbaton_resume"

# vllm-ascend's `stop_reason` for a preempted request that its engine cannot compute again.
RECOMPUTED = "recomputed"

# The message of a worker's 500 for a request that its engine aborts, as it does when it shuts down.
STOPPED = b"The engine stopped before the answer was finished."

# Followed by steps, each a JSON list and a comma, or by `OBSTACLE` and what rules out an exact resume.
MARK = b"\n:kvbaton "
OBSTACLE = b"!"

# Before the named events that come of an answer's last tokens.
ENDING = b'data: {"ending":true}\n\n'

# The tokens of one engine output. What a parser has said can depend on how they were grouped.
Step = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=1)]


class Resume(msgspec.Struct, frozen=True):
    """The value of `FIELD`. A worker that is preempted answers it with a stream, whatever was asked for."""

    steps: list[Step]  # generated so far; the answer goes on after them
    stop_reason: str = RECOMPUTED  # for a preemption: another word, if the client stops at this one
    runs_whole: bool = False  # whether every worker can, so that none has to give a request back
