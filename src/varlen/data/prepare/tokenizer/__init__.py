"""Finds a tokenizer, and turns texts and conversations into ids with it."""
