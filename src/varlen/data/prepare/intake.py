"""What a call reads: the input's units, the columns in them, and the tokenizer."""

import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from varlen.data.prepare import guessing
from varlen.data.prepare.columns import find
from varlen.data.prepare.fields import MASKS, Selection
from varlen.data.prepare.inputs.discover import units_of
from varlen.data.prepare.options import Columns, PrepareOptions
from varlen.data.prepare.prompts import PARAGRAPH
from varlen.data.prepare.reporter import Reporter
from varlen.data.prepare.samples import SampleMaker
from varlen.data.prepare.sequences import SequenceMaker
from varlen.data.prepare.tokenizer.chat import ChatRenderer
from varlen.data.prepare.tokenizer.chat_messages import ChatColumns
from varlen.data.prepare.tokenizer.chat_outline import shape_of
from varlen.data.prepare.tokenizer.chat_workers import rendering
from varlen.data.prepare.tokenizer.encoder import Encoder
from varlen.data.prepare.tokenizer.resolve import ResolvedTokenizer, resolve
from varlen.data.prepare.training_format import TrainingFormat
from varlen.data.prepare.units import Unit, usable_cores
from varlen.data.spelling import option
from varlen.data.store.printing import printable

# Less is rendered sooner than a process starts.
_CHAT_BYTES_A_WORKER = 2**20
# Chats of nothing but roles and texts are rendered about this many times as fast.
_PLAIN_CHAT_SPEEDUP = 4


@dataclass(frozen=True)
class Request:
    files: Any
    tokenizer: Any
    chat_template: str | os.PathLike[str] | None
    options: PrepareOptions
    training_format: TrainingFormat = field(default_factory=TrainingFormat)


@contextmanager
def errors_printable() -> Iterator[None]:
    """They may quote the data."""
    try:
        yield
    except ValueError as error:
        if type(error) is ValueError:
            error.args = (printable(str(error), sys.stdout),)
        raise


def _is_plain_chat(row: Mapping[Any, Any], selection: Selection) -> bool:
    roles = selection.fields.keys() & ChatColumns._fields
    cells = {role: find(selection.fields[role].name, row)[1] for role in roles}
    given = {role: cell for role, cell in cells.items() if isinstance(cell, str | list | dict)}
    return shape_of(ChatColumns(**given))[0] is not None


class Intake:
    """What it opens stays open until `stack` ends."""

    def __init__(self, request: Request, reporter: Reporter, stack: ExitStack) -> None:
        self._request, self._reporter = request, reporter
        options = request.options
        groups = units_of(request.files, options.reading, options.shard_bytes, reporter.say, stack)
        if not groups:
            raise ValueError("the input gives no samples: it has no rows")
        self.units = Unit.all_of(groups)
        self.size = sum(unit.size for unit in self.units)
        with errors_printable():
            self._choose_columns()
            self.tokenizer = self._resolve_tokenizer()

    @contextmanager
    def sample_maker(self, fast: bool) -> Iterator[SampleMaker]:
        options, tokenizer, reporter = self.options, self.tokenizer, self._reporter
        if tokenizer is None or options.columns.tokens is not None:
            yield SampleMaker(options, None)
            return
        with ExitStack() as stack:
            encoder = Encoder(tokenizer, options.parse_special_tokens, fast, reporter.say)
            render_all = None
            if options.columns.is_chat:
                work = self.size // (_PLAIN_CHAT_SPEEDUP if self._has_plain_chats else 1)
                workers = min(usable_cores(), work // _CHAT_BYTES_A_WORKER)
                renderer = ChatRenderer(tokenizer, encoder, options.chat_template_kwargs or {})
                self.tokenizer = tokenizer.with_turn_ends(renderer.turn_end_token_ids())
                render_all = stack.enter_context(rendering(renderer, workers))
                encoder.load_on(stack.enter_context(ThreadPoolExecutor(2)), self.size)
            maker = SequenceMaker(options, tokenizer, encoder, render_all)
            if options.separator and maker.makes_pairs:
                reporter.say(
                    f"This tokenizer marks where a choice begins, so {option('separator')} is "
                    "not used"
                )
            yield SampleMaker(options, maker)

    def _complete(self, first: Mapping[Any, Any], source: str) -> tuple[Columns, bool]:
        """The columns to read, and whether they are a guess."""
        given = self._request.options.columns
        if not given.named() and (roles := self._request.training_format.roles_in(first)):
            given = replace(given, **roles)
        return guessing.complete(given, first, source), not given.named()

    def _flags(self, columns: Columns) -> str:
        return str(columns)

    def _choose_columns(self) -> None:
        asked = self._request.options
        given = asked.columns
        parts = (part for unit in self.units for part in unit.parts)
        found = next(((part, rows) for part in parts if (rows := part.first_rows())), None)
        # With no readable row at all, reading any column brings out the cause.
        chosen, is_guess = given if given.named() else Columns(text="text"), not given.named()
        first = {} if found is None else guessing.merged(found[1])
        if found is not None:
            chosen, is_guess = self._complete(first, found[0].name)
        if (
            chosen.kind == "preference"
            and chosen.system
            and not (chosen.is_chat or chosen.joins_texts)
        ):
            raise ValueError(f"{option('system')} goes with a prompt, or with chats")
        if asked.chat_template_kwargs and not chosen.is_chat:
            raise ValueError(f"{option('chat_template_kwargs')} goes with chats")
        if found is not None and chosen.named() != given.named():
            separator = asked.separator or self._request.training_format.options.get("separator")
            # Joined to its answer with nothing between them, an input would run into it.
            if chosen.context is not None and chosen.joins_texts and not separator:
                asked = replace(asked, separator=PARAGRAPH)
            added = asked.separator != self._request.options.separator
            flag = f" {option('separator', repr(asked.separator))}" if added else ""
            self._reporter.say(f"Reading {self._flags(chosen)}{flag}")
        self.options = self._request.training_format.fill(asked, chosen, first)
        self.selection = Selection(self.options, first, is_guess)
        self._has_plain_chats = _is_plain_chat(first, self.selection)
        self.has_masks = chosen.tokens is not None and any(name in first for name in MASKS)

    def _resolve_tokenizer(self) -> ResolvedTokenizer | None:
        given, template = self._request.tokenizer, self._request.chat_template
        if given is None:
            if self.options.columns.tokens is None:
                raise ValueError(
                    f"a tokenizer is needed: pass {option('tokenizer')} with a name on the "
                    'Hugging Face hub, a folder, a tokenizer.json, or "bytes"'
                )
            return None
        tokenizer = resolve(given, self._reporter.say)
        return tokenizer.with_template(template) if template else tokenizer
