"""Turns options and stores into a native collator, and says where the two do not fit."""

import warnings

from varlen import _core
from varlen.data.loader.columns import BatchColumns
from varlen.data.loader.mixture import Mixture, overlong_advice
from varlen.data.loader.options import Options
from varlen.data.loader.planner import Planner
from varlen.data.spelling import argument
from varlen.data.store import Store
from varlen.data.store.kinds import KINDS

_Rule = _core.TargetRule
_RULES = {kind: getattr(_Rule, facts.target_rule) for kind, facts in KINDS.items()}


def _own_rule(store: Store) -> _core.TargetRule:
    return _Rule.label if store.label_type else _RULES.get(store.kind, _Rule.next_token)


def make_collator(
    mixture: Mixture,
    options: Options,
    planner: Planner,
    columns: BatchColumns,
    loss_positions: bool,
) -> _core.Collator:
    store = mixture.stores[0]
    rule = _own_rule(store) if options.mlm_probability is None else _Rule.masked
    pad_ids = (options.pad_token_id, *map(mixture.first_known, ("pad_token_id", "eos_token_id")), 0)
    return _core.Collator(
        [store._native for store in mixture.stores],
        seed=options.seed % 2**64,
        padded=options.padded,
        pad_left=options.padding_side == "left",
        multiple=options.multiple,
        pad_id=next(pad_id for pad_id in pad_ids if pad_id is not None),
        max_length=planner.longest,
        fixed_shape=planner.fixed_shape,
        keeps_closing=options.overlong == "truncate" and _own_rule(store) != _Rule.next_token,
        shares=options.share_prefixes,
        loss_positions=loss_positions,
        rule=rule,
        target_column=columns.target,
        classes=max(store.num_labels or 0 for store in mixture.stores),
        columns=columns.gathered,
        special_ids=sorted({id for store in mixture.stores for id in store.special_token_ids}),
        masking=_masking(mixture, options),
    )


def _masking(mixture: Mixture, options: Options) -> tuple[float, int, int] | None:
    if options.mlm_probability is None:
        return None
    for store in mixture.stores:
        if store.mask_token_id is not None and store.vocab_size is not None:
            return options.mlm_probability, store.mask_token_id, store.vocab_size
    store = mixture.stores[0]
    has = f"{store.tokenizer_name}, which has none" if store.tokenizer_name else "no tokenizer"
    raise ValueError(f"mlm_probability needs a mask token, but {store.path} was made with {has}")


def warn_of_padding_rows(mixture: Mixture, options: Options) -> None:
    store = mixture.stores[0]
    loss = "a squared error" if store.label_type == "float" else "binary cross-entropy"
    has_floats = store.label_type == "float" or store.kind == "multi_label"
    is_filled = options.padded and options.fixed_shapes and not options.drop_last
    if has_floats and is_filled and options.mlm_probability is None:
        warnings.warn(
            f"{argument('fixed_shapes', True)} fills a short batch with rows labelled -100, which "
            f"{loss} does not ignore. Take the loss over the first len(batch.sample_ids) rows, or "
            f"set {argument('drop_last', True)}",
            stacklevel=3,
        )


def warn_of_truncation(mixture: Mixture, options: Options) -> None:
    if options.overlong != "truncate":
        return
    limit, first_target = options.length_limit, int(options.mlm_probability is None)
    for part in mixture.parts:
        store = part.store
        if part.overlong and store.kind == "pair" and not store._native.token_types(0).any():
            warnings.warn(
                f"the pairs in {store.path} have no token types, so truncation cuts the second "
                "text first, and may leave nothing of it",
                stacklevel=3,
            )
        has_prompts = (
            _own_rule(store) == _Rule.next_token and store.num_loss_tokens < store.num_tokens
        )
        if not part.overlong or not (has_prompts or store._is_grouped):
            continue
        found = _core.survey_truncation(store._native, options.limits, limit, first_target)
        cut = f"truncating to {limit:,} tokens"
        advice = overlong_advice("drop", "split")
        if store._is_grouped:
            cut = "truncation"
            advice = overlong_advice("drop")
        no_loss = "a sequence that has no loss token" if store._is_grouped else "no loss token"
        for count, what in (
            (found.without_loss, f"{no_loss}: their prompt alone fills max_length"),
            (found.made_equal, "sequences that are all equal"),
        ):
            if count:
                share = (
                    f"{count:,}" if found.seen == len(store) else f"about {count / found.seen:.2%}"
                )
                warnings.warn(
                    f"{cut} leaves {share} of the {len(store):,} samples in {store.path} with "
                    f"{what}. {advice}",
                    stacklevel=3,
                )
