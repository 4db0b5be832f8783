"""Turns options and stores into a native collator, and says where the two do not fit."""

import warnings

from varlen import _core
from varlen.data.loader.mixture import Mixture
from varlen.data.loader.options import Options
from varlen.data.loader.planner import Planner

__all__: list[str] = []


def make_collator(
    mixture: Mixture, options: Options, planner: Planner, loss_positions: bool
) -> _core.Collator:
    store = mixture.stores[0]
    if store.label_type and not options.padded and options.mlm_probability is None:
        raise ValueError(
            f'{store.path} has one label a sample, which needs layout="padded": a classifier '
            "reads one sample from each row"
        )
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
        truncates=options.overlong == "truncate",
        loss_positions=loss_positions,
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
    is_regression = mixture.stores[0].label_type == "float" and options.mlm_probability is None
    if is_regression and options.fixed_shapes and not options.drop_last:
        warnings.warn(
            "fixed_shapes=True fills a short batch with rows labelled -100, which a squared error "
            "does not ignore. Take the loss over the first len(batch.sample_ids) rows, or set "
            "drop_last=True",
            stacklevel=3,
        )


def warn_of_lost_targets(mixture: Mixture, options: Options) -> None:
    if options.overlong != "truncate":
        return
    limit, first_target = options.length_limit, int(options.mlm_probability is None)
    for part in mixture.parts:
        store = part.store
        if not part.overlong or store.label_type or store.num_loss_tokens == store.num_tokens:
            continue
        silenced, seen = _core.count_silenced(store._native, limit, first_target)
        if silenced:
            count = f"{silenced:,}" if seen == len(store) else f"about {silenced / seen:.2%}"
            warnings.warn(
                f"truncating to {limit:,} tokens leaves {count} of the {len(store):,} samples in "
                f"{store.path} with no loss token: their prompt alone fills max_length. Raise "
                'max_length, or choose overlong="drop" or "split"',
                stacklevel=3,
            )
