"""Preparing, storing and loading tokens."""
