import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.router import body
from kvbaton.router.errors import ApiError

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
