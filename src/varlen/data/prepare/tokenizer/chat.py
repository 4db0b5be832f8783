"""Renders conversations through the chat template, and says which of the text carries loss."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

from varlen import _core
from varlen.data.prepare.account import InputUse, unused
from varlen.data.prepare.tokenizer.chat_loss import LossLayout, carried_over, loss_spans
from varlen.data.prepare.tokenizer.chat_marks import Marker, tag_marks
from varlen.data.prepare.tokenizer.chat_messages import Chat, ChatColumns, chat_of
from varlen.data.prepare.tokenizer.chat_outline import ChatOutline, ChatShape, shape_of, stand_ins
from varlen.data.prepare.tokenizer.chat_template import (
    BadConversation,
    ChatTemplate,
    Message,
    applier_of,
)
from varlen.data.prepare.tokenizer.chat_turns import TurnFinder, any_of
from varlen.data.prepare.tokenizer.encoder import Encoder
from varlen.data.prepare.tokenizer.resolve import ResolvedTokenizer
from varlen.data.spelling import option

_CALLS_LEFT_OUT = unused("text", "tool calls", "the template leaves it out")


class RenderedChats(NamedTuple):
    """Some chats. A bad one has its cause, by its place, and nothing in the two lists."""

    texts: list[bytes]  # Special tokens are spelled by their aliases.
    positions: list[list[int]]  # Where each stretch that carries loss begins and ends.
    bad: dict[int, str]
    counts: Counter[str]
    uses: Counter[InputUse]


class ChatRenderer:
    def __init__(
        self, tokenizer: ResolvedTokenizer, encoder: Encoder, variables: Mapping[str, Any]
    ) -> None:
        self._sources = {
            "default" if name == "chat_template.jinja" else PurePath(name).stem: source
            for name, source in tokenizer.files.others.items()
            if name.endswith(".jinja")
        }
        if "default" not in self._sources:
            raise ValueError(
                f'the tokenizer "{tokenizer.name}" has no chat template, which chats need; '
                f"pass one with {option('chat_template', 'FILE')}"
            )
        self._applier, self._variables = applier_of(tokenizer.files), dict(variables)
        self._secret, self._aliases = encoder.secret, encoder.aliases
        self._spellings = {f"{alias[:-1]}x": spelling for spelling, alias in self._aliases.items()}
        self._special = any_of(self._aliases)
        self._escaped = re.compile(rf"{encoder.secret}\d+x")
        self._added = {one["content"]: one["id"] for one in tokenizer.files.backend["added_tokens"]}
        self._template = lru_cache(32)(self._template_with)
        self._outline = lru_cache(1024)(self._outline_of)
        words = set().union(*(self._template(name, "{}")[0].words for name in self._sources))
        if unread := sorted(variables.keys() - words):
            raise ValueError(
                f'{option("chat_template_kwargs")}: the chat template has no variable "{unread[0]}"'
            )

    def _template_with(self, name: str, variables: str) -> tuple[ChatTemplate, TurnFinder]:
        template = ChatTemplate.of(
            self._applier, self._sources[name], self._variables | json.loads(variables)
        )
        return template, TurnFinder(template, self._added)

    def turn_end_token_ids(self) -> list[int]:
        return [self._added[token] for token in self._template("default", "{}")[1].stop_tokens()]

    def render_all(self, chats: list[ChatColumns]) -> RenderedChats:
        filled = self._fill_outlines(chats)
        result = RenderedChats([], [], {}, Counter(), Counter())
        outlines: Counter[ChatOutline] = Counter()
        for at, given in enumerate(chats):
            try:
                if at in filled:
                    outline, (text, positions) = filled[at]
                    outlines[outline] += 1
                else:
                    text, positions = self._render(given, result)
            except BadConversation as error:
                result.bad[at] = str(error)
                continue
            result.texts.append(text)
            result.positions.append(positions)
        for outline, count in outlines.items():
            result.uses.update({use: count * each for use, each in outline.uses.items()})
        return result

    def _fill_outlines(
        self, chats: list[ChatColumns]
    ) -> dict[int, tuple[ChatOutline, tuple[bytes, list[int]]]]:
        """The chats whose texts just fill an outline, by their places. These are rendered once."""
        plain = []
        for at, given in enumerate(chats):
            shape, texts = shape_of(given)
            outline = shape and self._outline(shape)
            if outline and not any(map(self._special.search, texts)):
                plain.append((at, outline, texts))
        template = self._template("default", "{}")[0]
        batch = [outline.messages(texts) for _, outline, texts in plain]
        written, tagged = template.apply_to_plain(batch, template.source), self._with_tags(batch)
        return {
            at: (outline, filled)
            for (at, outline, texts), *rendered in zip(plain, written, tagged, strict=True)
            if (filled := outline.fill(texts, *rendered))
        }

    def _with_tags(self, batch: list[list[Message]]) -> list[str | None]:
        """Each chat's text with its {% generation %} tags shown, or None if there are no tags."""
        template = self._template("default", "{}")[0]
        source = template.writing_tags(*tag_marks(self._secret))
        return template.apply_to_plain(batch, source) if source else [None] * len(batch)

    def _outline_of(self, shape: ChatShape) -> ChatOutline | None:
        template, finder = self._template("default", "{}")
        given, texts = stand_ins(shape, self._secret)
        try:
            chat = chat_of(given, template)
            laid = self._lay_out(chat, template, finder)
            (tagged,) = self._with_tags([chat.messages])
        except BadConversation:
            return None
        return ChatOutline.of(chat.messages, texts, laid, tagged, self._encoded)

    def _render(self, given: ChatColumns, result: RenderedChats) -> tuple[bytes, list[int]]:
        has_tools = (given.tools or given.functions) and "tool_use" in self._sources
        variables = given.chat_template_kwargs or {}
        if not isinstance(variables, Mapping):
            raise BadConversation('"chat_template_kwargs" must be an object')
        variables = json.dumps(self._escape(variables), default=str)
        template, finder = self._template("tool_use" if has_tools else "default", variables)
        plain = chat_of(given, template)
        chat = replace(
            plain, messages=self._escape(plain.messages), tools=self._escape(plain.tools)
        )
        options = {"documents": self._escape(given.documents)} if given.documents else {}
        laid = self._lay_out(chat, template, finder, **options)

        text, pieces, ends = laid.written + laid.stop, [], [0]
        for begin, end in pairwise([0, *laid.positions, len(text)]):
            pieces.append(self._encoded(text[begin:end]))
            ends.append(ends[-1] + len(pieces[-1]))
        result.uses.update(laid.uses)
        unread = [key for key in (*json.loads(variables), *options) if key not in template.words]
        result.uses.update(unused("text", key, "the template does not read it") for key in unread)
        result.counts["special_tokens"] += chat != plain
        result.counts["lost_tool_calls"] += _CALLS_LEFT_OUT in laid.uses
        return b"".join(pieces), ends[1:-1]

    def _lay_out(
        self, chat: Chat, template: ChatTemplate, finder: TurnFinder, **options: Any
    ) -> LossLayout:
        written = template.apply(chat.messages, chat.tools, **options)
        for gently in (False, True):
            marked = Marker(template, self._secret, gently).render(chat, **options)
            turns, stop = finder.find(marked.text, marked.anchors)
            if stop and turns[-1].message in chat.without_loss:
                turns, stop = turns[:-1], ""
            spans = loss_spans(marked, turns, chat)
            positions = [at for span in spans for at in span]
            if marked.text == written:
                return LossLayout(written, stop, positions, chat.uses + marked.left_out)
            moved = carried_over(positions, turns, marked.text + stop, written + stop)
            if moved is not None:
                return LossLayout(written, stop, moved, chat.uses + marked.left_out)
        raise BadConversation("the assistant's turns cannot be told in this template's text")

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

    def _encoded(self, text: str) -> bytes:
        text = self._special.sub(lambda found: self._aliases[found[0]], text)
        try:
            return self._escaped.sub(lambda found: self._spellings[found[0]], text).encode()
        except UnicodeEncodeError:
            raise BadConversation(
                "a message holds half of a character (a lone surrogate)"
            ) from None
