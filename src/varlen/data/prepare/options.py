"""What `prepare` was asked for, checked once."""

import codecs
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, get_args

from varlen.data.remote import is_url
from varlen.data.spelling import option
from varlen.data.store import Store
from varlen.data.store.kinds import Kind
from varlen.data.store.manifest import LabelType

Format = Literal["json", "csv", "parquet", "arrow", "excel", "lines", "files", "conll", "conllu"]

_KINDS: dict[frozenset[str], Kind] = {
    frozenset({"text"}): "text",
    frozenset({"prompt", "completion"}): "completion",
    frozenset({"prompt_template", "completion"}): "completion",
    frozenset({"messages"}): "chat",
    frozenset({"text", "label"}): "label",
    frozenset({"text", "text_pair", "label"}): "pair",
    frozenset({"tokens"}): "tokens",
    frozenset({"tokens", "label"}): "label",
    frozenset({"chosen", "rejected"}): "preference",
    frozenset({"prompt", "chosen", "rejected"}): "preference",
    frozenset({"prompt_template", "chosen", "rejected"}): "preference",
    frozenset({"prompt", "completions"}): "completions",
    frozenset({"prompt", "completions", "rewards"}): "completions",
    frozenset({"prompt_template", "completions"}): "completions",
    frozenset({"prompt_template", "completions", "rewards"}): "completions",
    frozenset({"text", "choices", "label"}): "choices",
    frozenset({"prompt_template", "choices", "label"}): "choices",
    frozenset({"text", "text_pair"}): "matches",
    frozenset({"text", "text_pair", "negatives"}): "matches",
    frozenset({"words", "tags"}): "tags",
    frozenset({"tags"}): "tags",  # The words then have a usual name.
}
NAMED = (
    "text",
    "prompt",
    "prompt_template",
    "completion",
    "chosen",
    "rejected",
    "completions",
    "rewards",
    "messages",
    "text_pair",
    "negatives",
    "choices",
    "label",
    "tokens",
    "words",
    "tags",
)
# The kinds whose sequences are a prompt and an answer, as texts or as a chat.
ANSWERED_KINDS = ("completion", "preference", "completions")
_LONGEST_COLUMN_NAME = 95  # In bytes, as a shard has room for.


# Marks an option that the first stores were made without. See `recipe_of`.
ADDED = {"added": True}


def recipe_of(options: Any) -> Any:
    """The options as plain values, for the hash by which a rerun knows its store.

    An added option counts only once it is set, so that older stores stay up to date.
    """
    if not is_dataclass(options):
        return options
    return {
        one.name: recipe_of(getattr(options, one.name))
        for one in fields(options)
        if not (one.metadata.get("added") and getattr(options, one.name) == one.default)
    }


def name_of(given: Any) -> Any:
    """Columns and sheets may go by number, which Python and YAML give as an int."""
    return str(given) if type(given) is int else given


def names_of(given: Any) -> tuple[str, ...]:
    """One column's name, or several."""
    names = given if isinstance(given, list | tuple) else () if given is None else [given]
    if not all(isinstance(name_of(name), str) for name in names):
        raise TypeError(f"keep must be a column's name, or a list of names, got {given!r}")
    return tuple(sorted(set(map(name_of, names))))


def variables_of(given: Mapping[str, Any] | str | None) -> dict[str, Any] | None:
    """A chat template's variables, from a dict or its JSON."""
    try:
        variables = json.loads(given if isinstance(given, str) else json.dumps(dict(given or {})))
    except (TypeError, ValueError):
        variables = None
    if not isinstance(variables, dict):
        raise ValueError(
            f"{option('chat_template_kwargs')} takes an object of JSON, such as "
            f"""'{{"enable_thinking": false}}'; got {given!r}"""
        )
    return variables or None


def ways_to_read() -> str:
    ways = {
        "text": "plain text",
        "prompt completion": "answers to prompts",
        "messages": "chats",
        "text [text_pair] label": "labelled texts",
        "tokens": "token ids",
        "[prompt] chosen rejected": "preferences",
        "prompt completions [rewards]": "rollouts",
        "text choices label": "multiple choice",
        "text text_pair [negatives]": "embeddings",
        "words tags": "tagging",
    }
    *others, last = (
        re.sub(r"\w+", lambda role: option(role[0], "COL"), roles) + f" for {use}"
        for roles, use in ways.items()
    )
    return f"{'; '.join(others)}; or {last}"


def _require_one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(str(choice) for choice in choices if choice is not None)
        raise ValueError(f"{name} must be one of {listed}, got {value!r}")


@dataclass(frozen=True)
class Columns:
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    text_pair: str | None = None
    label: str | None = None
    tokens: str | None = None
    prompt_template: str | None = field(default=None, metadata=ADDED)
    system: str | None = field(default=None, metadata=ADDED)
    chosen: str | None = field(default=None, metadata=ADDED)
    rejected: str | None = field(default=None, metadata=ADDED)
    completions: str | None = field(default=None, metadata=ADDED)
    rewards: str | None = field(default=None, metadata=ADDED)
    choices: str | None = field(default=None, metadata=ADDED)
    negatives: str | None = field(default=None, metadata=ADDED)
    words: str | None = field(default=None, metadata=ADDED)
    tags: str | None = field(default=None, metadata=ADDED)
    # These three are found from the rows. Alpaca's "input" follows the prompt.
    context: str | None = field(default=None, metadata=ADDED)
    # If set, a prompt and its answers make chats, and these of them hold lists of messages. Or it
    # names the label, of which a text then has several.
    lists: tuple[str, ...] | None = field(default=None, metadata=ADDED)
    # Whether the labels of choices are numbers by their type, and not only by their look.
    numbered: bool = field(default=False, metadata=ADDED)

    def __post_init__(self) -> None:
        for role, name in self.named().items():
            if not isinstance(name, str):
                raise TypeError(f"{role} must be a column's name, got {name!r}")
        if not isinstance(self.system, str | None):
            raise TypeError(f"system must be a column's name, got {self.system!r}")
        if self.named() and frozenset(self.named()) not in _KINDS:
            raise ValueError(f"{self} is no way to read a row; the ways are {ways_to_read()}")
        if self.system is not None and self.named() and self.kind not in ("chat", *ANSWERED_KINDS):
            raise ValueError(
                f"{option('system')} goes with {option('messages')} or {option('completion')}, "
                f"or with {option('chosen')} or {option('completions')}"
            )

    def named(self) -> dict[str, str]:
        """Those that decide the kind of sample."""
        names = ((role, getattr(self, role)) for role in NAMED)
        return {role: name for role, name in names if name is not None}

    @property
    def kind(self) -> Kind:
        kind = _KINDS[frozenset(self.named())]
        if self.lists is None:
            return kind
        return "chat" if kind == "completion" else "multi_label" if kind == "label" else kind

    @property
    def is_chat(self) -> bool:
        """Whether the sequences go through the chat template."""
        return self.kind == "chat" or (self.kind in ANSWERED_KINDS and self.lists is not None)

    @property
    def joins_texts(self) -> bool:
        """Whether each sequence is a prompt and an answer, joined as texts."""
        has_prompt = (self.prompt, self.prompt_template, self.text) != (None, None, None)
        return has_prompt and self.kind in (*ANSWERED_KINDS, "choices") and not self.is_chat

    def __str__(self) -> str:
        named = self.named() | ({"system": self.system} if self.system else {})
        template = named.pop("prompt_template", None)
        if self.context is not None:
            template = f"{{{named.pop('prompt')}}}\n\n{{{self.context}}}"
        named = named if template is None else {"prompt_template": repr(template), **named}
        return " ".join(option(role, name) for role, name in named.items())


@dataclass(frozen=True)
class Reading:
    """How to read files. None is "find out"."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    no_header: bool = field(default=False, metadata=ADDED)
    sheet: str | None = field(default=None, metadata=ADDED)

    def __post_init__(self) -> None:
        _require_one_of("format", self.format, (None, *get_args(Format)))
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise ValueError(f"there is no encoding {self.encoding!r}") from None
        if (one := self.delimiter) is not None and (
            len(one) != 1 or not one.isascii() or one in '"\r\n'
        ):
            raise ValueError(f"the delimiter must be one ASCII character, got {one!r}")


@dataclass(frozen=True)
class LabelOptions:
    type: LabelType | None = None
    classes: tuple[str, ...] | None = None

    @classmethod
    def of(cls, label_type: LabelType | None, classes: Any) -> "LabelOptions":
        """`classes` is names in their order, or a store whose numbering is to be shared."""
        _require_one_of("label_type", label_type, (None, *get_args(LabelType)))
        # `Path.exists` raises for a list that is too long for a file's name.
        is_list = isinstance(classes, str) and "," in classes and not is_url(classes)
        if is_list and not os.path.exists(classes):  # noqa: PTH110
            classes = classes.split(",")
        elif isinstance(classes, str | os.PathLike):
            classes = Store(classes)
        if isinstance(classes, Store):
            if classes.label_type is None and classes.num_labels is not None:
                return cls("class" if classes.classes else "integer", classes.classes)
            if classes.label_type is None:
                raise ValueError(f"classes: {classes.path} has no label for each sample")
            return cls(classes.label_type, classes.classes)
        if classes is None:
            return cls(label_type)
        names = tuple(str(name).strip() for name in classes)
        if not names or len(set(names)) < len(names) or label_type not in (None, "class"):
            raise ValueError(f"classes must be distinct names, of label type class; got {names}")
        return cls("class", names)


@dataclass(frozen=True)
class PrepareOptions:
    columns: Columns
    reading: Reading
    labels: LabelOptions
    separator: str
    eos: bool | None  # None until the kind of sample is known.
    parse_special_tokens: bool
    shard_mb: float
    on_error: Literal["stop", "skip"]
    chat_template_kwargs: dict[str, Any] | None = field(default=None, metadata=ADDED)
    keep: tuple[str, ...] = field(default=(), metadata=ADDED)

    def __post_init__(self) -> None:
        _require_one_of("on_error", self.on_error, ("stop", "skip"))
        if not 0 < self.shard_mb <= 1024:
            raise ValueError(f"shard_mb must be above 0 and at most 1024, got {self.shard_mb}")
        if self.columns.named():
            self._check_beside(self.columns)

    def _check_beside(self, columns: Columns) -> None:
        if self.separator and not columns.joins_texts:
            raise ValueError(
                f"{option('separator')} goes with {option('prompt')} and {option('completion')}, "
                "or another prompt and answer that are texts"
            )
        if self.labels.type and columns.label is None and columns.tags is None:
            raise ValueError(
                f"{option('label_type')} and {option('classes')} go with {option('label')} or "
                f"{option('tags')}"
            )
        if self.labels.type == "float" and columns.kind in ("choices", "tags", "multi_label"):
            raise ValueError(
                f"{option('label_type', 'float')} is for one number a text, but "
                f'"{columns.label or columns.tags}" names choices or classes'
            )
        own = {"input_ids", "labels"}
        own |= {"pair": {"token_type_ids"}, "choices": {"label"}, "tags": {"tags"}}.get(
            columns.kind, {"rewards"} if columns.rewards else set()
        )
        for name in self.keep:
            if name in own:
                raise ValueError(f'{option("keep", name)}: these samples have their own "{name}"')
            if not 0 < len(name.encode(errors="replace")) <= _LONGEST_COLUMN_NAME:
                raise ValueError(
                    f"{option('keep')} takes a name of 1 to {_LONGEST_COLUMN_NAME} bytes, "
                    f"got {name!r}"
                )

    @property
    def shard_bytes(self) -> int:
        return max(1, round(self.shard_mb * 2**20))
