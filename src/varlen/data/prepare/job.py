"""One call of `prepare`: finds out what is left to do, has it done, and publishes the store."""

import gc
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from varlen.data.prepare import account
from varlen.data.prepare.destination import Folder
from varlen.data.prepare.intake import Intake, Request, errors_printable
from varlen.data.prepare.options import PrepareOptions, recipe_of
from varlen.data.prepare.publish import Draft
from varlen.data.prepare.remote_destination import RemoteFolder
from varlen.data.prepare.reporter import Reporter
from varlen.data.prepare.shards import Record
from varlen.data.prepare.tokenizer.encoder import BackendMismatch
from varlen.data.prepare.training_format import format_of
from varlen.data.prepare.units import UnitRunner
from varlen.data.remote import Remote
from varlen.data.spelling import option
from varlen.data.store import Store, manifest
from varlen.data.store.manifest import Manifest, Provenance, hash_of

# Part of every store's recipe: raising it would make all stores look outdated. A correction that
# changes some samples is found by making those stores again, as in `_may_be_misread`.
_REVISION = 3


class PrepareJob:
    def __init__(
        self, request: Request, out: Path | Remote, overwrite: bool, reporter: Reporter
    ) -> None:
        self._request, self._given_out = request, out
        if isinstance(out, Remote) and out.scheme == "file":  # A disk has renames and locks.
            out = Path(out.url.partition("://")[2])
        self._out = RemoteFolder(out) if isinstance(out, Remote) else Folder(out)
        self._overwrite, self._reporter = overwrite, reporter
        self._work = self._out.work

    def run(self) -> Store:
        self._out.holds_store()
        with ExitStack() as stack:
            # Vocabularies and chats are many small objects. Each full collection that they set off
            # would walk all of torch and transformers, which takes longer than reading them.
            if not gc.get_freeze_count():
                gc.freeze()
                stack.callback(gc.unfreeze)
            self._intake = Intake(self._request, self._reporter, stack)
            self._options, self._units = self._intake.options, self._intake.units
            with errors_printable():
                was_current = self._bring_up_to_date()
        if isinstance(self._out, Folder) and not (was_current or self._reporter.reused_shards):
            self._store._checks.vouch()
        self._reporter.summary(self._store, str(self._given_out), was_current)
        return self._store

    def _recipe(self, options: PrepareOptions, tokenizer_hash: str | None = None) -> str:
        packed = self._intake.tokenizer.packed if self._intake.tokenizer else b""
        tokenizer_hash = tokenizer_hash or hashlib.sha256(packed).hexdigest()
        return hash_of(_REVISION, recipe_of(options), tokenizer_hash)

    def _was_made_with(self, old: Manifest, options: PrepareOptions) -> bool:
        """The first stores have the same tokenizer packed in another way, and so hashed."""
        recipe, stored = old["source"]["options"], old["tokenizer"]
        if recipe == self._recipe(options):
            return True
        if not stored or not self._intake.tokenizer:
            return False
        if recipe != self._recipe(options, stored["file"]["sha256"]):
            return False
        try:
            files = self._store._tokenizer_files()
        except (ValueError, FileNotFoundError):
            return False
        return self._intake.tokenizer.has_files(files)

    def _source(self, digests: Sequence[str | None]) -> Provenance:
        stamps = [unit.stamp for unit in self._units]
        return Provenance(
            options=self._recipe(self._options),
            contents=None if None in digests else hash_of(digests),
            stamp=None if None in stamps else hash_of(stamps),
        )

    def _bring_up_to_date(self) -> bool:
        """Returns whether there was nothing to do."""
        seen = self._out.manifest_stamp()
        # Replacing a store may be meant to repair it.
        if self._is_current(verify=self._overwrite):
            if self._work.exists():
                with self._work.entered(), self._publishing():
                    self._out.remove_leftovers(manifest.read(self._out.path))
            return True
        with self._work.entered():
            if self._out.manifest_stamp() != seen and self._is_current():
                return True
            records = self._tokenize()
            source = self._source([record.digest for record in records])
            source["account"] = account.added_up(*(record.account for record in records))
            source["reading"] = format_of(self._request.options)
            with self._publishing(), self._work.dropped_if_refused():
                if self._out.manifest_stamp() != seen and self._is_current(source=source):
                    return False
                draft = Draft(self._out, records)
                described = draft.write(
                    self._options, self._intake.tokenizer, source, self._input_name()
                )
                if self._out.holds_store() and not self._overwrite:
                    return self._require_same(described)
                self._out.publish(described)
                self._store = self._out.store()  # Under the lock, so that it is the one we wrote.
        if draft.examples.keys() - {"integer"} == {"whole"} and not self._options.labels.type:
            self._reporter.say(
                f"Labels such as {draft.examples['whole'][0]} are read as floats, for regression; "
                f"if they are classes, pass {option('label_type', 'integer')}"
            )
        if draft.lowest_label < 0 and self._store.label_type == "integer":
            self._reporter.say(
                f"The label {draft.lowest_label} is no class's number, since those begin at 0; "
                f"pass {option('label_type', 'class')} to number the labels afresh, or float for "
                "regression"
            )
        return False

    def _publishing(self) -> Any:
        return self._work.lock("publish", wait=True)

    def _input_name(self) -> str:
        names = {part.name for unit in self._units for part in unit.parts}
        return names.pop() if len(names) == 1 else "the input"

    def _is_current(self, verify: bool = False, source: Provenance | None = None) -> bool:
        """Whether `out` is the store that we would write. Raises if another is in the way."""
        if not self._out.holds_store():
            return False
        try:
            store = self._store = self._out.store()
        except (ValueError, FileNotFoundError) as error:
            return self._in_the_way(f"cannot be opened ({error})")
        assert store._manifest is not None
        old, ours = store._manifest["source"], source or self._source([None])
        doubtful = self._may_be_misread(store._manifest)
        if not doubtful and not self._was_made_with(store._manifest, self._options):
            return self._in_the_way("was made with other options or another tokenizer")
        if ours["stamp"] is None or ours["stamp"] != old["stamp"]:
            if source is None:
                with ThreadPoolExecutor(8) as pool:
                    ours = self._source(list(pool.map(lambda unit: unit.digest, self._units)))
            if ours["contents"] is None:
                return False  # Only reading an iterable to its end can tell.
            if ours["contents"] != old["contents"]:
                return self._in_the_way("was made from other input")
        if doubtful:
            return False
        try:
            # At a URL that would download it all, to find what object stores guard against.
            if verify and isinstance(self._out, Folder):
                store.verify()
        except ValueError:
            return False
        return True

    def _may_be_misread(self, old: Manifest) -> bool:
        """Whether a store has our options, but is from before chats and masks were read as now.

        Most such stores are right, and only making one again can tell.
        """
        options = self._options
        then = replace(options, columns=replace(options.columns, system=None))
        if "account" in old["source"] or not self._was_made_with(old, then):
            return False
        is_chat = options.columns.kind == "chat"
        return is_chat or self._intake.has_masks or options.parse_special_tokens or then != options

    def _in_the_way(self, cause: str) -> bool:
        if self._overwrite:
            return False
        raise ValueError(
            f"{self._given_out} holds a store that {cause}; "
            f"pass {option('overwrite', True)} to replace it"
        )

    def _require_same(self, described: Manifest) -> bool:
        old = manifest.read(self._out.path)
        if old["fingerprint"] == described["fingerprint"]:
            return True
        if described["source"]["contents"] and self._may_be_misread(old):
            return self._in_the_way("an earlier varlen made, which read this input wrongly")
        return self._in_the_way("was made from other input")

    def _tokenize(self) -> list[Record]:
        fast = os.environ.get("VARLEN_GIGATOKEN") != "0"
        try:
            return self._run_units(fast)
        except BackendMismatch:
            if any(unit.is_stream for unit in self._units):
                raise
            self._reporter.say(
                "gigatoken disagrees with Hugging Face's tokenizer on some of this text, so the "
                "work starts again with Hugging Face's, which is slower"
            )
            return self._run_units(fast=False)

    def _run_units(self, fast: bool) -> list[Record]:
        options, intake, reporter = self._options, self._intake, self._reporter
        # Work done before a bad row stopped the run is as good with --on-error skip.
        recipe = hash_of(
            self._recipe(replace(options, on_error="stop")), fast, repr(intake.selection.fields)
        )
        with intake.sample_maker(fast) as maker, reporter.progress(intake.size):
            runner = UnitRunner(options, intake.selection, recipe, maker, self._work, reporter)
            return runner.run(self._units)
