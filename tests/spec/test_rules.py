import pytest

from kvbaton.errors import KvbatonError
from kvbaton.spec.manifest import parse_manifest, parse_resource
from kvbaton.spec.owned import OWNED
from tests.spec.verdicts import BAD, GOOD, owned_spellings, resource


@pytest.mark.parametrize("fields", GOOD)
def test_a_good_spec_is_taken_and_survives_being_written_out(fields):
    spec = parse_resource(resource(fields).encode()).spec
    assert spec.model_validate(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(("fields", "path", "words"), BAD, ids=[fields[:60] for fields, _, _ in BAD])
def test_a_bad_spec_is_refused_in_one_line_that_names_the_field(fields, path, words):
    with pytest.raises(KvbatonError) as caught:
        parse_resource(resource(fields).encode())
    (line,) = str(caught.value).splitlines()
    assert line.startswith(path)
    assert words in line
    assert "[a-z" not in line


def test_an_owned_flag_is_refused_in_every_spelling():
    assert [arg for arg in owned_spellings() if not any(owned.covers(arg) for owned in OWNED)] == []


def test_the_size_of_an_ascend_node_binds_only_on_a_cluster():
    data = resource("{decode: {tensorParallel: 16}}").encode()
    assert parse_manifest(data).decode.tensor_parallel == 16
    with pytest.raises(KvbatonError, match="8 NPUs"):
        parse_resource(data)
