from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from throttlewatch.config.yaml_file import ConfigError, parse_yaml, read_yaml

TEXT = "service: café\n\nmode: off\nnumbers: [010, 1.5, '2', 1:30, 2026-01-01]\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, line_end):
    file = parse_yaml(TEXT.replace("\n", line_end).encode(encoding), "f")
    assert file.data == {"service": "café", "mode": "off", "numbers": ["010", 1.5, "2", "1:30", "2026-01-01"]}
    assert file.place(["numbers", 1, "absent"]) == "f:4: numbers.1.absent"


def test_no_break_spaces_around_a_value_count_only_inside_quotes():
    assert parse_yaml("a: shop\xa0\nb: [x,\xa0y, 'z\xa0']", "f").data == {"a": "shop", "b": ["x", "y", "z\xa0"]}


def test_anchors_merge():
    assert parse_yaml("a: &a {x: 1, y: 1}\nb: {<<: *a, y: 2}", "f").data["b"] == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a:\n  b: 1\n  b: 2", "f:3: a.b: repeats the key on line 2"),
        (b"a:\n\tb: 1", "f:2: not valid YAML: indent with spaces"),
        ("a:\xa0b\nc: d".encode(), "f:2: not valid YAML: .* no-break spaces"),
        (b"a: caf\xe9\n", "f: not UTF-8"),
        (b"- a", "f:1: expected `key: value`"),
        (b"a: {{id}}", "f:1: a key must be plain text"),
        (b"a: !!python/name:os.system", "f:1: not valid YAML"),
        (b"a: &a [*a]", "nested more than 32"),
        pytest.param(b"a: " + b"[" * 5000, "nested more than 32", id="deep"),
        pytest.param(
            "\n".join(["a0: &a0 x", *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(9))]),
            "more than 200,000 values",
            id="aliases",
        ),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(content, message):
    with pytest.raises(ConfigError, match=message):
        parse_yaml(content, "f")


def test_a_missing_or_huge_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        read_yaml(tmp_path / "f")
    (tmp_path / "f").write_text("#" * 2**21)
    with pytest.raises(ConfigError, match="1 MiB"):
        read_yaml(tmp_path / "f")


PIECES = [*"a:-[]{},?&*!|>'\"#%\n\t\0 ", "!!int ", "!!bool ", "!!timestamp ", "!!set ", "!!binary ", "<<", "---", "1"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
@example("a: !!int [1]")
@example("a: !!float ''")
def test_any_text_gives_a_mapping_or_a_config_error(text):
    with suppress(ConfigError):
        assert isinstance(parse_yaml(f"{text}\n", "f").data, dict)
