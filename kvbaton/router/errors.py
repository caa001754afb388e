"""The ways in which serving goes wrong, and OpenAI's shape for saying so."""

from http import HTTPStatus

import msgspec


def error_json(status: int, message: str) -> bytes:
    error = {"message": message, "type": HTTPStatus(status).phrase, "param": None, "code": status}
    return msgspec.json.encode({"error": error})


class ApiError(Exception):
    """Ends a request. The client gets the status and the message."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after  # seconds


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
