import re

import pytest
import yaml

from varlen.config.document import read_document, with_overrides


@pytest.fixture
def read(tmp_path):
    def from_bytes(content):
        (tmp_path / "c.yaml").write_bytes(content)
        return read_document(tmp_path / "c.yaml")

    return from_bytes


def test_exponents_are_floats_and_dates_are_text(read):
    document = read(b"\xef\xbb\xbfa: [3e-4, -1E5, 1.e3, .5e1, '3e-4', 3e, 2030-01-02]")
    assert document == {"a": [3e-4, -1e5, 1e3, 5.0, "3e-4", "3e", "2030-01-02"]}
    assert yaml.safe_load("3e-4") == "3e-4"  # other readers in the process are left alone


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nb:\n  c: 1\n  c: 2\n", 'c.yaml:4: the key "c" is given twice'),
        (b"a: 1\n b: 2\n", "c.yaml:2: mapping values are not allowed here"),
        (b"a: \xff\n", "c.yaml: not YAML"),
        (b"- a\n", "c.yaml: a config is a mapping of sections"),
        (b"", "c.yaml: a config is a mapping of sections"),
    ],
)
def test_a_bad_file_is_named_with_its_line(read, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content)


def test_overrides_set_nested_keys_in_a_copy(read):
    document = read(b"a: &x {b: 1}\nc: *x\nd:\ng: {<<: *x, b: 5}")
    overrides = ["a.b=1e-3", "d.e.f=[1, 2]", "h=*.jsonl", "i=x=y", "j=null"]
    assert with_overrides(document, overrides) == {
        "a": {"b": 1e-3},
        "c": {"b": 1},
        "d": {"e": {"f": [1, 2]}},
        "g": {"b": 5},
        "h": "*.jsonl",
        "i": "x=y",
        "j": None,
    }
    assert document["a"] == {"b": 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [("a.b", "section.key=value"), ("a..b=1", "section.key=value"), ("a.b.c=1", "a.b is a value")],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(ValueError, match=message):
        with_overrides({"a": {"b": 1}}, [override])
