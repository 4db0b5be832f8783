"""Cuts any input into units of work, and reads a unit as blocks of rows."""
