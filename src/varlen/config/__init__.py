"""Building blocks for typed configs: dataclasses from dicts, registries and dtype names."""

from varlen.config.dtypes import get_dtype
from varlen.config.params import allow_extra_fields, create_nested_dataclass, instantiate_dataclass
from varlen.config.printing import print_rank
from varlen.config.register import Register
from varlen.config.singleton import Singleton

__all__ = [
    "Register",
    "Singleton",
    "allow_extra_fields",
    "create_nested_dataclass",
    "get_dtype",
    "instantiate_dataclass",
    "print_rank",
]
