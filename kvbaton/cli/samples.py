"""A user's text to calibrate on: plain text, or JSON Lines."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvbaton.errors import KvbatonError
from kvbaton.protocol.calibration import Chat, Sample

MAX_BYTES = 64 * 2**20

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def read_samples(files: Sequence[Path]) -> list[Sample]:
    samples: list[Sample] = []
    room = MAX_BYTES
    for file in files:
        try:
            with file.open("rb") as stream:
                data = stream.read(room + 1)
        except OSError as error:
            raise KvbatonError(f"cannot read {file} ({error.strerror}): give --text a file") from None
        if (room := room - len(data)) < 0:
            raise KvbatonError(f"with {file}, the text exceeds {MAX_BYTES >> 20} MiB: give a part of it")
        text = _decoded(file, data)
        if not text.strip():
            raise KvbatonError(f"{file} is empty: give --text a file with text in it")
        samples += _records(file, text) if file.suffix.lower() in _JSON_LINES else [text]
    return samples


def _decoded(file: Path, data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise KvbatonError(f"{file}, line {line}, is not UTF-8: save it as UTF-8 text") from None
    if "\0" in text:
        raise KvbatonError(f"{file} holds NUL characters, as a binary file does: save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _records(file: Path, text: str) -> Iterator[Sample]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            sample = _sample(json.loads(line))
            json.dumps(sample, ensure_ascii=False).encode()
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise KvbatonError(
                f"{file}, line {number}, is not JSON ({cause}): write one object on each line, "
                "or name the file .txt to read it as plain text"
            ) from None
        except UnicodeEncodeError:
            raise KvbatonError(f"{file}, line {number}, has half a surrogate pair: remove it") from None
        except ValueError as error:
            raise KvbatonError(f"{file}, line {number}: {error}") from None
        yield sample


def _sample(record: Any) -> Sample:
    if not isinstance(record, dict):
        raise ValueError('it is not an object: write one such as {"text": "..."} on each line')
    if isinstance(record.get("body"), dict):  # a request of OpenAI's batch format
        record = record["body"]
    if record.get("messages") is not None:
        return _chat(record["messages"])
    for field in ("text", "prompt"):
        if (value := record.get(field)) is None:
            continue
        if not isinstance(value, str):
            raise ValueError(f"{field} is {value!r:.40}, but must be a string")
        completion = record.get("completion") if field == "prompt" else None
        return value + completion if isinstance(completion, str) else value
    filled = [field for field, value in record.items() if value is not None]
    raise ValueError(f"it has values for {filled!r:.80}, but needs text, prompt or messages")


def _chat(messages: Any) -> Chat:
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"messages is {messages!r:.40}, but must list at least one message")
    chat = []
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"the message {message!r:.40} has no role: give each a role and a content")
        content = message.get("content")
        if content is None:
            content = json.dumps(message["tool_calls"], ensure_ascii=False) if "tool_calls" in message else ""
        elif isinstance(content, list):  # of parts, among which images and the like have no text
            parts = (part.get("text") if isinstance(part, dict) else part for part in content)
            content = "\n".join(part for part in parts if isinstance(part, str))
        if not isinstance(content, str):
            raise ValueError(
                f"a message's content is {content!r:.40}, but must be a string or a list of parts"
            )
        # Some templates drop, in silence, a message whose role they do not know.
        chat.append({"role": message["role"].strip().lower(), "content": content})
    if not any(message["content"] for message in chat):
        raise ValueError("none of its messages has a content")
    return chat
