"""The id that a request has in its answer, in every log, and in its trace. It never names a transfer."""

import random
import re
from collections.abc import Iterable

HEADER = "x-request-id"
NAME = HEADER.encode()

# What gateways make. It is safe unquoted in a header and in a line of a log.
is_sane = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII).fullmatch
_bits = random.Random().getrandbits  # an id is no secret, and this needs no system call


def sent_in(headers: Iterable[tuple[bytes, bytes]]) -> str | None:
    for name, value in headers:
        if name == NAME:
            return text if is_sane(text := value.decode("latin-1").strip(" \t")) else None
    return None


def new() -> str:
    return f"{_bits(128):032x}"
