import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.router.errors import ApiError
from kvbaton.router.formats import body

texts = st.text('[]{}"\\,:é', max_size=5)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=12,
)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@given(values, st.integers(0, 12))
def test_depth_counts_structure_and_not_brackets_in_strings(value, wraps):
    for _ in range(wraps):
        value = [[], value, {}]
    assert body.depth(json.dumps(value).encode()) == depth(value)


@given(st.dictionaries(texts, values))
def test_fields_keep_their_order_and_values(document):
    passed = msgspec.json.encode(body.parse(json.dumps(document, indent=1).encode()))
    assert json.dumps(json.loads(passed)) == json.dumps(document)


def test_the_nesting_limit_is_exact():
    def nested(levels):
        return b'{"a":' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"

    assert "a" in body.parse(nested(body.MAX_DEPTH))
    with pytest.raises(ApiError, match="nested more than 128"):
        body.parse(nested(body.MAX_DEPTH + 1))


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (rb'{"kv_transfer\u005fparams": {}, "a": 1}', {"a": 1}),
        (rb'{"kv_transfer_params": 1, "kv_transfer_params": 2}', {}),
        (rb'{"vllm_xargs": {}, "vllm_xargs":  {"\u0065c_transfer_params": 1}}', {"vllm_xargs": {}}),
        (rb'{"vllm_xargs": [1]}', {"vllm_xargs": [1]}),
        (b'\xef\xbb\xbf{"kv_transfer_params": 1}', {}),
    ],
)
def test_transfer_parameters_are_removed_however_they_are_spelled(document, expected):
    assert json.loads(msgspec.json.encode(body.parse(document))) == expected


@pytest.mark.parametrize("document", [b'{"\xff": 1}', b'{"vllm_xargs": {"\xff": 1}}', b"{} {}", b"null"])
def test_what_is_not_one_json_object_is_a_400(document):
    with pytest.raises(ApiError) as caught:
        body.parse(document)
    assert caught.value.status == 400


def listed(item, count):
    return b'{"a":[%s]}' % b",".join([item] * count)


@pytest.mark.parametrize(
    ("document", "limit", "cause"),
    [
        (lambda count: listed(b"1", count), body.MAX_VALUES, "values"),
        (lambda count: listed(b"[]", count - 3), body.MAX_PARTS, "strings, arrays and objects"),
        (lambda count: listed(rb'"[,\""', count - 3), body.MAX_PARTS, "strings, arrays and objects"),
        (lambda count: json.dumps(dict.fromkeys(range(count))).encode(), body.MAX_FIELDS, "fields"),
    ],
)
def test_a_body_of_very_many_small_things_is_a_413(document, limit, cause):
    assert body.parse(document(limit))
    with pytest.raises(ApiError, match=f"more than {limit:,} {cause}") as caught:
        body.parse(document(limit + 1))
    assert caught.value.status == 413


def test_punctuation_in_a_prompt_counts_toward_no_limit():
    assert body.parse(json.dumps({"prompt": '[{,"\\' * (body.MAX_VALUES + 1)}).encode())


def test_a_body_of_too_many_fields_is_refused_before_any_is_made(monkeypatch):
    monkeypatch.delattr(body, "split_object")
    with pytest.raises(ApiError):
        body.parse(b'{%s"a":1}' % (b'"a":1,' * body.MAX_PARTS))


@pytest.mark.parametrize("name", ["a\nERROR forged", "a\u2028b", "\x1b[2J", "a" * 2000])
def test_a_request_id_that_would_spoil_an_engines_log_is_a_400(name):
    assert body.parse(b'{"request_id": "job 7/\xc3\xbc"}')
    with pytest.raises(ApiError, match="`request_id`"):
        body.parse(json.dumps({"request_id": name}).encode())
