"""The API keys: the file that lists them, how its changes are followed, and the check of a request."""

import asyncio
import hashlib
import hmac
import json
import logging
import re
import secrets
import stat
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from kvbaton.errors import KvbatonError

log = logging.getLogger(__name__)

LOOK_SECONDS = 1.0
_MAX_FILE_BYTES = 2**20
_KEY = re.compile(r"[!-~]+")
_INDEX_BYTES = 16


def read_keys(path: Path) -> list[str]:
    """The keys that a router would start with. Raises KvbatonError, which never quotes the file's text."""
    if not (keys := _listed(path)):
        raise KvbatonError(f"the API key file {path} has no key: write one on each line; # starts a comment")
    return keys


def _listed(path: Path) -> list[str]:
    file = f"the API key file {path}"
    try:
        status = path.stat()
        # A pipe would hang the next look, or read as an emptied file.
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise KvbatonError(f"{file} is not a plain file of up to 1 MiB: give one with a key on each line")
        data = path.read_bytes()
        lines = data.decode(json.detect_encoding(data), errors="replace").splitlines()
    except OSError as error:
        raise KvbatonError(f"{file} cannot be read ({error.strerror}): check its path and mode") from None
    keys = []
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith("#"):
            continue
        if not _KEY.fullmatch(line) or line[0] == line[-1] in "'\"":
            raise KvbatonError(
                f"line {number} of {file} is not a key: write visible ASCII characters, "
                "with no spaces among them and no quotes around them"
            )
        keys.append(line)
    return keys


class Keys:
    """One fixed key, and those of a file. With neither, the door is open; with either, it never is."""

    def __init__(self, key: str | None, path: Path | None) -> None:
        self.required = key is not None or path is not None
        self._fixed, self._path = [key] if key else [], path
        self._salt = secrets.token_bytes(16)
        # What the file gave, or its fault: as acted on, and at the last look.
        self._taken: list[str] | str
        self._seen: list[str] | str
        self._taken = self._seen = listed = read_keys(path) if path else []
        self._accept(listed)

    def admit(self, headers: Iterable[tuple[bytes, bytes]]) -> bool:
        """Either header will do, since Anthropic's clients may send both. Each has one try."""
        sent = dict(headers)
        scheme, _, token = sent.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and self._has(token.lstrip()):
            return True
        return self._has(sent.get(b"x-api-key", b""))

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._follow()) if self._path else None
        try:
            yield
        finally:
            if task:
                task.cancel()

    async def look(self) -> None:
        """Open the file by name, so that any way of replacing it is seen, Kubernetes' swap of links too."""
        assert self._path
        found: list[str] | str
        try:
            found = await asyncio.to_thread(_listed, self._path)
        except KvbatonError as error:
            found = str(error)
        # A change must last two looks: a file that is being written is empty, and then holds half a key.
        settled, self._seen = found == self._seen, found
        if not settled or found == self._taken:
            return
        self._taken = found
        if isinstance(found, str):
            log.error("The API keys stay as they were, because %s", found)
        else:
            self._accept(found)
            level = logging.INFO if found else logging.WARNING
            log.log(level, "The number of keys in the API key file %s is now %d", self._path, len(found))

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            await self.look()

    def _accept(self, listed: list[str]) -> None:
        digests = (self._digest(key.encode(errors="surrogateescape")) for key in [*self._fixed, *listed])
        self._digests = {digest[:_INDEX_BYTES]: digest for digest in digests}

    def _has(self, key: bytes) -> bool:
        digest = self._digest(key)
        return hmac.compare_digest(digest, self._digests.get(digest[:_INDEX_BYTES], b""))

    def _digest(self, key: bytes) -> bytes:
        """Salted, so that the time of a look-up tells nothing of any key, not even its length."""
        return hashlib.blake2s(key, key=self._salt).digest()
