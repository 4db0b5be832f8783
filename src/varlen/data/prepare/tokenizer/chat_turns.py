"""Where each of the assistant's turns begins and ends, given where each message was written.

A turn is what a model would generate: from the end of the generation prompt through the mark at
which generation stops. Both are learned once for a template, from chats of stand-ins. They are
looked for only between two messages' texts, so no turn can take in what others wrote.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby, takewhile
from typing import NamedTuple

from varlen.data.prepare.tokenizer.chat_marks import Anchor
from varlen.data.prepare.tokenizer.chat_template import (
    ASKED,
    CALL_ID,
    NAME,
    RESULT,
    SAID,
    THOUGHT,
    VALUE,
    BadConversation,
    ChatTemplate,
    Message,
    says,
)

_ANSWER = says("assistant", SAID)
_AGAIN = says("user", "qzagain")
_RESULT = says("tool", RESULT, tool_call_id=CALL_ID, name=NAME)


class Turn(NamedTuple):
    message: int
    led_from: int  # Where the template's text that leads to the turn begins.
    begin: int
    first_text: int  # Where the first of the message's own texts begins.
    end: int


class _Lead(NamedTuple):
    """What a template writes between a message and the assistant's turn."""

    always: str
    sometimes: str  # Follows it, as the opening of a block of thoughts may.
    earlier: str  # Follows it in turns before the last, if that is something else.


class _Stop(NamedTuple):
    """The marks that end a turn. One that is no added token must follow the text at once."""

    last: str  # In a chat's last turn.
    earlier: str


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = map(re.escape, sorted(spellings, key=len, reverse=True))
    return re.compile("|".join(longest_first) or r"\A(?!)")  # Anchored, it fails without a scan.


def _after(text: str, stand_in: str) -> str:
    return text.rpartition(stand_in)[2] if stand_in in text else ""


class TurnFinder:
    def __init__(self, template: ChatTemplate, added_tokens: Iterable[str]) -> None:
        self._template = template
        self._tokens = {token for token in added_tokens if token.strip()}
        self._token = any_of(self._tokens)
        self._next_token = re.compile(rf"\s*({self._token.pattern})")
        self._atom = re.compile(rf"{self._token.pattern}|<[^<>\s]{{1,40}}>|.", re.DOTALL)

    def _shared(self, first: str, *others: str) -> str:
        """What all begin with, never ending within a token or a tag. An empty other is ignored."""
        for other in filter(None, others):
            atoms = self._atom.findall(first), self._atom.findall(other[: len(first) + 256])
            alike = takewhile(lambda pair: pair[0] == pair[1], zip(*atoms, strict=False))
            first = "".join(atom for atom, _ in alike)
        return first

    def _lead(self, stand_in: str, *before: Message) -> _Lead:
        probe = self._template.probe

        def up_to(text: str, end: str) -> str:
            return _after(text.partition(end)[0], stand_in) if end in text else ""

        asked, prompted = probe(*before), probe(*before, add_generation_prompt=True)
        lead = up_to(probe(*before, _ANSWER), SAID)
        if prompted != asked:
            lead = self._shared(lead, _after(prompted, stand_in))
        earlier = up_to(probe(*before, _ANSWER, _AGAIN), SAID)
        thinking = up_to(probe(*before, _ANSWER | {"reasoning_content": THOUGHT}), THOUGHT)
        always = self._shared(lead, earlier, thinking)
        # A result may be followed by its call's id, and be in quotes or not.
        fixed = re.split(f"{CALL_ID}|{NAME}", always)[-1]
        token = self._token.search(fixed)
        return _Lead(
            fixed[token.start() :] if token else fixed.lstrip(),
            lead[len(always) :],
            "" if earlier.startswith(lead) else earlier[len(always) :],
        )

    @cached_property
    def _after_user(self) -> _Lead:
        return self._lead(ASKED)

    @cached_property
    def _after_tool(self) -> _Lead:
        return self._lead(RESULT, self._template.call, _RESULT)

    @cached_property
    def _header(self) -> _Lead:
        """The lead without the end of the message before it."""
        lead, probe = self._after_user, self._template.probe
        closing = self._shared(_after(probe(), ASKED), _after(probe(_AGAIN), ASKED))
        if (token := self._token.search(closing)) and lead.always.startswith(token[0]):
            closing = closing[token.start() :]
        own = lead.always.removeprefix(self._shared(lead.always, closing.lstrip() or " "))
        return lead._replace(always=own.lstrip())

    def _first_token(self, text: str) -> str:
        return found[1] if (found := self._next_token.match(text)) else ""

    @cached_property
    def _text_stop(self) -> _Stop:
        probe = self._template.probe
        last, earlier = _after(probe(_ANSWER), SAID), _after(probe(_ANSWER, _AGAIN), SAID)
        closing = self._shared(last, earlier) if earlier else last
        # Some templates end every chat with the generation prompt.
        if self._header.always and self._header.always in last:
            closing = self._shared(closing, last.partition(self._header.always)[0])
            closing = self._first_token(closing) or closing
        if tokens := self._token.findall(closing):
            mark = next((one for one in tokens if one == self._template.eos_token), tokens[-1])
            return _Stop(mark, mark)
        stop = _Stop(*(self._first_token(text[len(closing) :]) for text in (last, earlier)))
        return _Stop(stop.last or closing * (not stop.earlier), stop.earlier or closing)

    @cached_property
    def _call_stop(self) -> _Stop:
        probe, call, usual = self._template.probe, self._template.call, self._text_stop
        last = _after(probe(call), VALUE)
        earlier = _after(probe(call, _RESULT).partition(RESULT)[0], VALUE)
        closing = self._shared(last, earlier)
        own = ["", *self._token.findall(last)][-1] if usual.last else ""
        stop = usual.last if usual.last in last else own
        if usual.earlier and usual.earlier in earlier:
            return _Stop(stop, usual.earlier)
        if stop and stop in closing:
            return _Stop(stop, stop)
        return _Stop(stop, self._first_token(earlier[len(closing) :]))

    def stop_tokens(self) -> list[str]:
        """The added tokens at which a model that learned these turns should stop generating."""
        stops = [*self._text_stop]
        if self._template.arguments_form:
            stops += [self._call_stop.last or self._call_stop.earlier]
        # gpt-oss ends its earlier turns with the mark that also ends its thoughts.
        thinking = self._template.probe(
            _ANSWER | {"reasoning_content": THOUGHT, "thinking": THOUGHT}
        )
        within = _after(thinking.partition(SAID)[0], THOUGHT)
        return [one for one in dict.fromkeys(stops) if one in self._tokens and one not in within]

    def find(self, text: str, anchors: list[Anchor]) -> tuple[list[Turn], str]:
        """The turns in the text's order, and the stop mark that the last one lacks, if any."""
        if not self._template.takes_probes and any(anchor.is_call for anchor in anchors):
            raise BadConversation(
                "where a tool call begins and ends cannot be told, since the chat template "
                "refuses a plain question and answer"
            )
        groups = [list(group) for _, group in groupby(anchors, lambda one: (one.message, one.role))]
        turns: list[Turn] = []
        lacking, done, role = "", 0, ""
        for at, group in enumerate(groups):
            first, last = group[0], group[-1]
            if first.role == "assistant":
                is_last = at + 1 == len(groups)
                limit = len(text) if is_last else groups[at + 1][0].begin
                led_from, begin = self._begin(text, min(done, first.begin), first.begin, role)
                end, lacking = self._end(text, last, limit, is_last)
                turns.append(Turn(first.message, led_from, begin, first.begin, end))
                done = end
            else:
                done = last.end
            role = first.role
        return turns, lacking

    def _begin(self, text: str, start: int, limit: int, role_before: str) -> tuple[int, int]:
        leads = [self._header]
        if role_before not in ("", "system", "assistant"):
            leads.insert(0, self._after_user if role_before == "user" else self._after_tool)
        for lead in leads:
            if lead.always and (found := text.find(lead.always, start, limit)) >= 0:
                begin = found + len(lead.always)
                if lead.earlier and text.startswith(lead.earlier, begin, limit):
                    return found, begin + len(lead.earlier)
                return found, begin + self._length_shared(lead.sometimes, text, begin, limit)
        is_known = self._template.takes_probes
        if not is_known or role_before in ("", "system") or text[start:limit].isspace():
            return limit, limit
        # A tool call may have a header of its own, which begins as the usual one does.
        whole = leads[0].always
        start = max(start, text.find(self._first_token(whole), start, limit))
        return start, start + self._length_shared(whole, text, start, limit)

    def _length_shared(self, lead: str, text: str, at: int, limit: int) -> int:
        if not lead or at >= limit:
            return 0
        return len(self._shared(lead, text[at : min(limit, at + len(lead) + 256)]))

    def _end(self, text: str, last: Anchor, limit: int, is_last: bool) -> tuple[int, str]:
        at = min(last.end, limit)
        own = self._call_stop if last.is_call else self._text_stop
        marks = {*own, *self._text_stop} - {""}
        found = [(text.find(mark, at, limit), mark) for mark in marks & self._tokens]
        if places := [(place, mark) for place, mark in found if place >= 0]:
            place, mark = min(places)
            return place + len(mark), ""
        if is_last and not own.last and own.earlier in self._tokens:
            return limit + len(own.earlier), own.earlier
        for mark in sorted(marks - self._tokens):
            place = text.rfind(mark, at, limit) if last.is_call else at
            if place >= 0 and text.startswith(mark, place, limit):
                return place + len(mark), ""
        if not last.is_call:
            token = self._next_token.match(text, at, limit)
            is_unmarked = self._template.takes_probes and not self._text_stop.last
            opens = token and (token[1] in self._header.always or is_unmarked)
            return (token.end() if token and not opens else at), ""
        header = text.find(self._header.always, at, limit) if self._header.always else -1
        return (header if header >= 0 else limit), ""
