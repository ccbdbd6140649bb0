"""The adds that a norm takes in, and how programs spell them.

What fuses is a norm, any number of these, and at most one activation. `convert` and the compile
backend both read that from here and from `activations`, and each proves for itself that it is safe.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

# Functions, and the names of tensor methods.
_OUT_OF_PLACE, _IN_PLACE = (operator.add, torch.add, "add"), (operator.iadd, "add_")
ADDS = (*_OUT_OF_PLACE, *_IN_PLACE)


class Addition(NamedTuple):
    left: Any
    right: Any
    in_place: bool  # It writes to `left`.


def addition(callee: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Addition | None:
    """The terms, if this call is a plain sum of two."""
    if callee not in ADDS or len(args) + len(kwargs) != 2:
        return None
    terms = [*args, *(kwargs[name] for name in ("input", "other")[len(args) :] if name in kwargs)]
    return Addition(terms[0], terms[1], callee in _IN_PLACE) if len(terms) == 2 else None
