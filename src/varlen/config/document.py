"""A config as plain data: read from YAML, with `section.key=value` overrides on top."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml


class _Reader(yaml.SafeLoader):
    """YAML where `3e-4` is a float, a date is text, and a key given twice is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for index, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:index]):
                raise yaml.MarkedYAMLError(
                    problem=f'the key "{key.value}" is given twice', problem_mark=key.start_mark
                )
        return super().construct_mapping(node, deep)


_Reader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
_Reader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a YAML (or JSON) file."""
    try:
        document = yaml.load(Path(path).read_bytes(), _Reader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path}: not YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path}: a config is a mapping of sections, such as `model:` and `data:`")
    return document


def with_overrides(document: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """A copy of `document` with each `a.b=value` set. Values are read as YAML."""
    result = copy.deepcopy(dict(document))
    for override in overrides:
        path, equals, text = override.partition("=")
        *parents, last = keys = path.split(".")
        if not equals or not all(keys):
            raise ValueError(f'an override has the form section.key=value, got "{override}"')
        section = result
        for depth, key in enumerate(parents, start=1):
            inner = {} if section.get(key) is None else section[key]
            if not isinstance(inner, Mapping):
                raise ValueError(f"{path}: {'.'.join(parents[:depth])} is a value, not a section")
            # A copy, since a YAML alias may share this mapping with another section.
            section[key] = dict(inner)
            section = section[key]
        section[last] = _read_value(text)
    return result


def _read_value(text: str) -> Any:
    try:
        return yaml.load(text, _Reader)
    except yaml.YAMLError:  # such as the glob *.jsonl
        return text
