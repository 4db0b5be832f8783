"""How full each way of batching would be, for `varlen inspect`."""

from typing import Any

from varlen.data.loader.mixture import Mixture
from varlen.data.loader.options import Options
from varlen.data.loader.planner import Planner, measure
from varlen.data.store import Store

__all__: list[str] = []

_WAYS: dict[str, dict[str, Any]] = {
    "flat": {"layout": "flat"},
    "padded, bucketed": {"layout": "padded"},
    "padded, random order": {"layout": "padded", "bucket": False},
}


def batching_fills(store: Store, max_tokens: int) -> dict[str, float]:
    """Real tokens / slots, from the real planner on the first few windows, overlong samples split.

    A padded batch's slots are its rows × width. A flat batch has no padding, so there the slots are
    `max_tokens`, also in the last batch.
    """
    if not store.num_tokens:
        return {}
    fills = {}
    for name, way in _WAYS.items():
        multiple = min(8, max_tokens)
        options = Options(
            max_tokens=max_tokens, overlong="split", pad_to_multiple_of=multiple, **way
        )
        totals = measure(Planner(Mixture(store, options), options).plan(1), 0, most_windows=4)
        slots = totals.slots if options.padded else totals.batches * max_tokens
        fills[name] = totals.tokens / slots
    return fills
