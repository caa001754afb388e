import json
from pathlib import Path

import pytest

from kvbaton.cli import samples
from kvbaton.errors import KvbatonError

CHAT = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "你好"}]


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return samples.read_samples([tmp_path / name])


@pytest.mark.parametrize(("start", "ending"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_each_usual_record_is_read_whatever_saved_it(tmp_path, start, ending):
    parts = [{"type": "image_url", "image_url": {}}, {"type": "text", "text": "Look"}]
    records = [
        ({"id": 1, "text": "one\u2028line", "prompt": None}, "one\u2028line"),
        ({"prompt": "1 + 1 =", "completion": " 2"}, "1 + 1 = 2"),
        ({"prompt": "ignored", "messages": CHAT}, CHAT),
        ({"custom_id": "a", "body": {"messages": CHAT}}, CHAT),
        ({"messages": [{"role": "User", "content": parts}]}, [{"role": "user", "content": "Look"}]),
        (
            {"messages": [{"role": "assistant", "content": None, "tool_calls": [1]}]},
            [{"role": "assistant", "content": "[1]"}],
        ),
    ]
    lines = [json.dumps(record, ensure_ascii=False) for record, _ in records]
    assert read(tmp_path, "a.JSONL", start + (ending * 2).join(lines)) == [sample for _, sample in records]
    assert read(tmp_path, "a.txt", f'{start}{{"a":{ending}[b]') == ['{"a":\n[b]']


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (" \n", "is empty"),
        (b'{"text": "a"}\n{"text": "\xe9"}', "line 2, is not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "holds NUL characters"),
        ('{"text": "a"}\n\n{"text": "a', "line 3, is not JSON (Unterminated string"),
        ("[" * 100_000, "is not JSON (nested too deeply)"),
        ('[{"text": "a"}]', "line 1: it is not an object"),
        ('{"body": "a", "text": null}', "has values for ['body'], but needs text, prompt or messages"),
        ('{"prompt": [1, 2]}', "prompt is [1, 2], but must be a string"),
        ('{"text": "\\ud83d"}', "half a surrogate pair"),
        ('{"messages": []}', "must list at least one message"),
        ('{"messages": [{"from": "human"}]}', "has no role"),
        ('{"messages": [{"role": "user", "content": 1}]}', "content is 1"),
        ('{"messages": [{"role": "user", "text": "a"}]}', "none of its messages has a content"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, data, message):
    with pytest.raises(KvbatonError, match=r"a\.jsonl") as refusal:
        read(tmp_path, "a.jsonl", data)
    assert message in str(refusal.value)


def test_endless_text_is_refused():
    with pytest.raises(KvbatonError, match="exceeds 64 MiB"):
        samples.read_samples([Path("/dev/zero")])
