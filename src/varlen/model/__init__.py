"""Hugging Face models on flat batches. Only `varlen.patch` is public."""

from varlen.model.patching import patch

__all__ = ["patch"]
