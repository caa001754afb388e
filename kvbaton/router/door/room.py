"""What all the clients of one port may hold together: connections, requests, and the bytes of bodies."""

import logging
import resource
from contextlib import suppress

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 10_000
MAX_BODIES_BYTES = 512 * 2**20
# Bodies up to this size are not counted, so that large ones cannot shut them out.
SMALL_BODY_BYTES = 64 * 2**10

_FILES_EACH = 3  # the client's connection, and the two legs
_OTHER_FILES = 256
_WANTED_FILES = 2**16
_FEW_CONNECTIONS = 2_500


class Room:
    def __init__(self) -> None:
        files = _raise_file_limit()
        self.connections = max(5, min(MAX_CONNECTIONS, (files - _OTHER_FILES) // _FILES_EACH))
        # Fewer, so that some connection has no request, and can make way for a new one.
        self.requests = self.connections * 4 // 5
        self.body_bytes = MAX_BODIES_BYTES  # that are free
        if self.connections < min(MAX_CONNECTIONS, _FEW_CONNECTIONS):
            log.warning(
                "With a limit of %d open files, a port takes only %d requests at once: raise `ulimit -Hn`",
                files,
                self.requests,
            )


def _raise_file_limit() -> int:
    """Shells and service managers start a process at 1,024, and leave it to ask for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_FILES
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    with suppress(ValueError, OSError):  # macOS has a lower cap than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
