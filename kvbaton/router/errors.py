"""The ways in which serving goes wrong, and each API's shape for saying so."""

from http import HTTPStatus

import msgspec

RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_json(status: int, message: str, path: str = "") -> bytes:
    """Anthropic's shape under `MESSAGES_PATH`, and OpenAI's everywhere else."""
    if path.startswith(MESSAGES_PATH):
        kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": message}})
    error = {"message": message, "type": HTTPStatus(status).phrase, "param": None, "code": status}
    return msgspec.json.encode({"error": error})


def error_code(payload: bytes) -> int:
    """The status that an engine's error event names."""
    try:
        code = int(msgspec.json.decode(payload)["error"]["code"])
    except (ValueError, LookupError, TypeError):
        return 500
    return code if 400 <= code < 600 else 500


class ApiError(Exception):
    """Ends a request. The client gets the status and the message."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after  # seconds

    def response(self, path: str) -> tuple[int, list[tuple[bytes, bytes]], bytes]:
        """The status, headers and body for a client of this route."""
        headers = [(b"content-type", b"application/json")]
        if self.retry_after is not None:
            headers.append((b"retry-after", b"%d" % self.retry_after))
        return self.status, headers, error_json(self.status, str(self), path)


class WorkerError(Exception):
    """A call to a worker failed through no fault of the client's, so another attempt may succeed."""


class GoneError(WorkerError):
    """The worker died, or was lost, while it had the request."""


class UnreachableError(WorkerError):
    """No connection was made, so the worker never saw the request."""


class NotListeningError(UnreachableError):
    """The worker's host refused the connection."""


class LateError(WorkerError):
    """A short call ran out of time."""
