"""Renders a conversation through the chat template, and finds the assistant's turns in the text.

Few templates say where those turns are. So the conversation is rendered a second time with a
placeholder for each of them: what surrounds the placeholders is not the assistant's.
"""

import re
import tempfile
from collections.abc import Mapping
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from varlen import _core
from varlen.data.prepare.spelling import option
from varlen.data.prepare.tokenizer.encoder import Encoder
from varlen.data.prepare.tokenizer.resolve import Resolved

Message = dict[str, Any]
Span = tuple[int, int]

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(?:end)?generation\s*([-+]?%\})")


class BadConversation(ValueError):
    pass


class Rendered(NamedTuple):
    text: bytes  # Special tokens are spelled by their aliases.
    positions: list[int]  # Where each turn that carries loss begins and ends.
    spells_special: bool
    loses_tool_calls: bool


class ChatRenderer:
    def __init__(self, tokenizer: Resolved, encoder: Encoder) -> None:
        if not any(name.endswith(".jinja") for name in tokenizer.files.others):
            raise ValueError(
                f'the tokenizer "{tokenizer.name}" has no chat template, which '
                f"{option('messages')} needs; pass one with {option('chat_template', 'FILE')}"
            )
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            tokenizer.files.save(Path(folder))
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._aliases = encoder.aliases
        self._spellings = {f"{alias[:-1]}x": spelling for spelling, alias in self._aliases.items()}
        self._special = _any_of(self._aliases)
        self._escaped = re.compile(rf"{encoder.secret}\d+x")
        added = [token["content"] for token in tokenizer.files.backend["added_tokens"]]
        self._mark = re.compile(rf"\s*(?:{_any_of(added).pattern})")
        self._atom = re.compile(rf"{_any_of(added).pattern}|.", re.DOTALL)
        self._placeholder = f"{encoder.secret}turn"
        self._outline = lru_cache(256)(self._render_outline)

    def render_all(self, chats: list[tuple[Any, Any]]) -> list[Rendered | BadConversation]:
        """For each conversation and its tools, the result or what is wrong."""
        results: list[Rendered | BadConversation] = []
        for conversation, tools in chats:
            try:
                results.append(self._render(conversation, tools))
            except BadConversation as error:
                results.append(error)
        return results

    def _render(self, conversation: Any, tools: Any) -> Rendered:
        plain = _messages(conversation)
        messages, escaped_tools = self._escape(plain), self._escape(tools)
        try:
            text = self._apply(messages, escaped_tools)
        except BadConversation:
            if all(message.get("content") is not None for message in messages):
                raise
            filled = [message | {"content": message.get("content") or ""} for message in plain]
            return self._render(filled, tools)

        template = self._tokenizer.get_chat_template(None, tools)
        turns = [message for message in messages if message["role"] == "assistant"]
        spans = self._by_tags(text, messages, escaped_tools, template)
        if spans is None:
            spans = self._by_placeholders(text, messages, escaped_tools)
        if spans is None:
            spans = self._by_prefixes(text, messages, escaped_tools)
        if len(spans) == len(turns):
            spans = [
                span for span, turn in zip(spans, turns, strict=True) if turn.get("weight") != 0
            ]
        calls = any(turn.get("tool_calls") for turn in turns)
        data, positions = self._finish(text, [at for span in spans for at in span])
        spelled = messages != plain or escaped_tools != tools
        return Rendered(data, positions, spelled, calls and "tool_calls" not in template)

    def _apply(self, messages: list[Message], tools: Any, **options: Any) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)
            )
        except Exception as error:  # A template can raise anything.
            raise BadConversation(f"the chat template refuses this conversation: {error}") from None

    def _escape(self, value: Any, depth: int = 0) -> Any:
        """Hides special tokens' spellings in users' text until the template's own are aliased."""
        if isinstance(value, str):
            return self._special.sub(lambda found: f"{self._aliases[found[0]][:-1]}x", value)
        if depth > _core.MAX_NESTING:
            raise BadConversation(f"the row is nested more than {_core.MAX_NESTING} deep")
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item, depth + 1) for key, item in value.items()}
        return (
            [self._escape(item, depth + 1) for item in value] if isinstance(value, list) else value
        )

    def _finish(self, text: str, positions: list[int]) -> tuple[bytes, list[int]]:
        pieces, ends = [], [0]
        for begin, end in zip([0, *positions], [*positions, len(text)], strict=True):
            piece = self._special.sub(lambda found: self._aliases[found[0]], text[begin:end])
            piece = self._escaped.sub(lambda found: self._spellings[found[0]], piece)
            try:
                pieces.append(piece.encode())
            except UnicodeEncodeError:
                raise BadConversation(
                    "a message holds half of a character (a lone surrogate)"
                ) from None
            ends.append(ends[-1] + len(pieces[-1]))
        return b"".join(pieces), ends[1:-1]

    def _shared_start(self, first: str, second: str) -> list[str]:
        """What both begin with, never ending within an added token."""
        pairs = zip(self._atom.findall(first), self._atom.findall(second), strict=False)
        return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """The text that prompts the assistant to speak, and the mark that ends its turn."""
        ask = {"role": "user", "content": "a"}
        answer = {"role": "assistant", "content": self._placeholder}
        try:
            asked = self._apply([ask], None)
            prompted = self._apply([ask], None, add_generation_prompt=True)
            before, _, after = self._apply([ask, answer], None).partition(self._placeholder)
            followed = self._apply([ask, answer, ask], None).partition(self._placeholder)[2]
        except BadConversation:
            return "", ""
        start = len("".join(self._shared_start(asked, prompted)))
        prompt = "".join(self._shared_start(prompted[start:], before[start:]))
        atoms = self._shared_start(after, followed)
        added = [at for at, atom in enumerate(atoms) if len(atom) > 1]
        if self._tokenizer.eos_token in atoms:
            added = [atoms.index(self._tokenizer.eos_token)]
        return prompt, "".join(atoms[: added[0] + 1] if added else atoms)

    def _end_mark(self, text: str, at: int) -> int:
        """The length of the end mark at `at`."""
        if (mark := self._frame[1]) and text.startswith(mark, at):
            return len(mark)
        return len(found[0]) if (found := self._mark.match(text, at)) else 0

    def _by_tags(
        self, text: str, messages: list[Message], tools: Any, template: str
    ) -> list[Span] | None:
        """For a template with {% generation %} tags."""
        marking, tags = _GENERATION_TAG.subn(
            rf"\1 if true %}}{self._placeholder}{{% endif \2", template
        )
        if not tags:
            return None
        pieces = self._apply(messages, tools, chat_template=marking).split(self._placeholder)
        if "".join(pieces) != text:
            return None
        spans, at, mark = [], 0, self._frame[1]
        for other, turn, following in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            begin = at + len(other)
            at = begin + len(turn)
            lacks_mark = following.startswith(mark) and not turn.rstrip().endswith(mark.strip())
            spans.append((begin, at + (len(mark) if lacks_mark else 0)))
        return spans

    def _pieces(self, skeleton: list[Message], tools: Any) -> list[str]:
        try:
            return self._apply(skeleton, tools).split(self._placeholder)
        except BadConversation:
            return []

    def _render_outline(self, *roles: str) -> list[str]:
        """The template's own text before, between and after messages of these roles."""
        return self._pieces([{"role": role, "content": self._placeholder} for role in roles], None)

    def _gaps(self, text: str, messages: list[Message], tools: Any) -> list[str]:
        """The text around the assistant's messages."""
        # Mostly the contents just fill the outline, which saves rendering a second time.
        outline = [] if tools else self._outline(*(message["role"] for message in messages))
        if len(outline) == len(messages) + 1:
            filled, gaps = outline[0], outline[:1]
            for message, after in zip(messages, outline[1:], strict=True):
                filled += (piece := f"{message.get('content')}{after}")
                if message["role"] == "assistant":
                    gaps.append(after)
                else:
                    gaps[-1] += piece
            if filled == text:
                return gaps
        stand_in = {"role": "assistant", "content": self._placeholder}
        skeleton = [stand_in if message["role"] == "assistant" else message for message in messages]
        return self._pieces(skeleton, tools)

    def _by_placeholders(self, text: str, messages: list[Message], tools: Any) -> list[Span] | None:
        contents = [
            message.get("content") for message in messages if message["role"] == "assistant"
        ]
        gaps = self._gaps(text, messages, tools)
        if len(gaps) != len(contents) + 1:
            return None

        # A gap is the last turn's end mark, then what others wrote, then the start of the next
        # turn, such as an empty block of thoughts. Only the middle is sure to be in the real text.
        prompt = self._frame[0]
        spans: list[Span] = []
        begin, opening = 0, ""
        for index, gap in enumerate(gaps):
            is_last = index == len(contents)
            mark = self._end_mark(gap, 0) if index else 0
            prompted = gap.rfind(prompt, mark) if prompt else -1
            stop = prompted + len(prompt) if prompted >= 0 else max(mark, len(gap.rstrip(" ")))
            others = gap[mark : len(gap) if is_last else stop]
            if index == 0:
                end = 0
            elif is_last:
                end = len(text) - len(others)
            elif text.startswith(
                turn := f"{opening}{contents[index - 1]}{gap[:mark]}" + others, begin
            ):
                end = begin + len(turn) - len(others)
            else:
                end = text.find(others, begin) if others.strip() else -1
            if end < begin or not text.startswith(others, end):
                return None
            if index:
                spans.append((begin, end))
            begin, opening = end + len(others), gap[stop:]
            if prompted < 0 and text.startswith(opening, begin):
                begin, opening = begin + len(opening), ""
        return spans

    def _by_prefixes(self, text: str, messages: list[Message], tools: Any) -> list[Span]:
        """For a template that writes others' turns by what the assistant said, as with tools."""
        spans = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                before = self._apply(messages[:index], tools, add_generation_prompt=True)
                through = self._apply(messages[: index + 1], tools)
                shared = "".join(self._shared_start(through, text))
                end = len(shared) + (self._end_mark(text, len(shared)) if shared != through else 0)
                if not shared.startswith(before) or len(
                    self._mark.sub("", through[len(shared) :]).strip()
                ):
                    raise BadConversation(
                        "the assistant's turns cannot be told in this template's text; put "
                        "{% generation %} and {% endgeneration %} around them in the template"
                    )
                spans.append((len(before), max(len(before), len(text[:end].rstrip()))))
        return spans


def _any_of(spellings: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _messages(conversation: Any) -> list[Message]:
    if not isinstance(conversation, list | tuple):
        raise BadConversation(
            f"a conversation is a list of messages, got {type(conversation).__name__}"
        )
    messages = []
    for number, given in enumerate(conversation, 1):
        message = dict(given) if isinstance(given, Mapping) else {}
        if "role" not in message and isinstance(speaker := message.pop("from", None), str):
            message["role"] = _SHAREGPT_ROLES.get(speaker.lower(), speaker)
            message["content"] = message.pop("value", None)
        content = message.get("content")
        if isinstance(content, list) and all(
            isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
        ):
            content = message["content"] = "".join(part["text"] for part in content)
        role = message.get("role")
        speaks = isinstance(content, str) or (role == "tool" and content is not None)
        if not isinstance(role, str) or not (
            speaks or (content is None and message.get("tool_calls"))
        ):
            raise BadConversation(
                f'message {number} must have a "role" and a text as its "content" '
                '(or "from" and "value")'
            )
        messages.append(message)
    return messages
