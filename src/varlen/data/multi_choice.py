"""Questions with several candidate answers, one row of tokens for each."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Set
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from varlen.data.loader.options import integer

__all__ = ["MultiChoiceDataset"]

_COLUMNS = ("question", "choices", "label")


class MultiChoiceDataset(Dataset[dict[str, Tensor]]):
    """Tokenizes a DataFrame's `question` with each of its `choices`; `label` is the right one.

        dataset = MultiChoiceDataset(df, AutoTokenizer.from_pretrained(name), max_length=128)

    An item has `input_ids` and `attention_mask`, int64 `[C, max_length]`, and `labels`, int64 `[]`.

    A Hugging Face tokenizer encodes question and choice as a pair, and only the question is
    truncated, as long as there is any of it left. Any other callable gets the two as one string,
    with the keywords `truncation`, `padding`, `max_length` and `return_tensors`.
    """

    def __init__(self, df: Any, tokenizer: Callable[..., Any], max_length: int = 512) -> None:
        columns = list(getattr(df, "columns", df))
        if missing := [name for name in _COLUMNS if name not in columns]:
            raise ValueError(
                f"df must contain the columns {list(_COLUMNS)}; it has {columns}, so it is "
                f"missing {missing}"
            )
        self.tokenizer = tokenizer
        self.max_length = integer("max_length", max_length)
        self._rows = list(zip(*(df[name] for name in _COLUMNS), strict=True))
        for index, row in enumerate(self._rows):
            _check_row(index, *row)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        question, choices, label = self._rows[index]
        takes_pairs = hasattr(type(self.tokenizer), "num_special_tokens_to_add")
        encode = self._encode_pair if takes_pairs else self._encode_joined
        ids, masks = zip(*(encode(str(question), str(choice)) for choice in choices), strict=True)
        return {
            "input_ids": torch.stack(ids),
            "attention_mask": torch.stack(masks),
            "labels": torch.tensor(int(label)),
        }

    def _encode_joined(self, question: str, choice: str) -> tuple[Tensor, Tensor]:
        encoded = self.tokenizer(
            f"{question} {choice}",
            truncation=True,
            padding="max_length",
            max_length=self.max_length,
            return_tensors="pt",
        )
        return self._fit(encoded["input_ids"][0], 0), self._fit(encoded["attention_mask"][0], 0)

    def _encode_pair(self, question: str, choice: str) -> tuple[Tensor, Tensor]:
        tokenizer: Any = self.tokenizer
        marks = tokenizer.num_special_tokens_to_add(pair=True)
        if not marks:
            choice = f" {choice}"  # Nothing else would part it from the question.
        truncation = "only_first"
        if len(tokenizer.tokenize(choice)) + marks >= self.max_length:
            question, truncation = "", "only_second"
        ids = tokenizer(question, choice, truncation=truncation, max_length=self.max_length)
        ids = torch.tensor(ids["input_ids"])
        # GPT-2's tokenizer and many like it have no pad token, and would refuse to pad.
        pad_id = (
            tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        )
        left = tokenizer.padding_side == "left"
        return self._fit(ids, pad_id or 0, left), self._fit(torch.ones_like(ids), 0, left)

    def _fit(self, values: Any, fill: int, left: bool = False) -> Tensor:
        row = torch.as_tensor(values)[: self.max_length].long()
        padding = self.max_length - len(row)
        return torch.nn.functional.pad(row, (padding, 0) if left else (0, padding), value=fill)


def _check_row(index: int, question: Any, choices: Any, label: Any) -> None:
    if not _is_text(question):
        raise ValueError(f'row {index}: "question" must be a text, got {question!r}')
    # Some datasets hold {"text": [...], "label": [...]}, whose keys would pass for two choices.
    is_list = isinstance(choices, Collection) and not isinstance(
        choices, str | bytes | Mapping | Set
    )
    if not (is_list and len(choices) and all(map(_is_text, choices))):
        raise ValueError(f'row {index}: "choices" must be a list of texts, got {choices!r}')
    is_whole = isinstance(label, numbers.Real) and float(label).is_integer()
    if not is_whole or label >= len(choices):
        raise ValueError(
            f'row {index}: "label" must be the index of one of the {len(choices)} choices, counted '
            f"from 0; got {label!r}"
        )


def _is_text(value: Any) -> bool:
    """A number will do, but not the NaN that stands for a missing value."""
    return isinstance(value, str) or (isinstance(value, numbers.Real) and not math.isnan(value))
