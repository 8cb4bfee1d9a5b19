import json

import jsonschema
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.events import attempt, rejection, snapshot
from tests.support.services import ROOT
from throttlewatch.events import clip, clip_labels, decoder, encode_lines, json_schema

any_text = st.text(st.characters(exclude_categories=()), max_size=80)


@given(any_text, any_text)
def test_clipped_text_is_short_encodable_and_still_distinct(one, other):
    line = encode_lines([rejection(client=clip(one, 20))])
    assert line.count(b"\n") == 1
    assert len(decoder.decode(line).client) <= 20
    assert (clip("x" * 20 + one, 20) == clip("x" * 20 + other, 20)) == (one == other)


@given(st.dictionaries(any_text | st.integers(), st.none() | st.integers() | any_text.map(lambda text: text * 9)))
def test_any_labels_can_be_sent_once_they_are_clipped(labels):
    event = attempt(labels=clip_labels(labels))
    assert decoder.decode(encode_lines([event])) == event
    assert bool(event.labels) == any(value is not None for value in labels.values())


def test_the_published_schema_is_current_and_admits_our_events():
    schema = json.loads((ROOT / "docs/schemas/event.schema.json").read_text())
    assert schema == json_schema()
    for line in encode_lines(
        [rejection(retry_after=1.5), attempt(labels={"a": "b"}), snapshot(requests=None)]
    ).splitlines():
        jsonschema.validate({**json.loads(line), "unknown": 1}, schema)


@pytest.mark.parametrize(
    ("change", "cause"), [({"v": 2}, r"\$\.v"), ({"seq": -1}, r"\$\.seq"), ({"ts": "2026-01-01T10:00:00"}, "timezone")]
)
def test_a_wrong_field_is_named(change, cause):
    with pytest.raises(msgspec.ValidationError, match=cause):
        decoder.decode(json.dumps({**json.loads(encode_lines([rejection()])), **change}))
