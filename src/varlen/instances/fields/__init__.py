"""The kinds of value that an instance can hold."""
