"""Chooses between storing a tensor for backward and rebuilding it, in eager and compiled code.

Rebuilding one tensor may rebuild others, and each stays until its last reader has had it. Long
chains therefore hold less between the passes, and peak higher.
"""

import abc
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# What a rebuild may bring to life at once, as a multiple of the tensor that is wanted.
_ROOM = 5
_DEEPEST = 8
# A convolution is cheap if it enlarges its input so much, at so many multiply-adds per output.
_LEAST_GROWTH, _MOST_WORK = 2, 256


def is_cheap_convolution(inputs: int, outputs: int, multiply_adds: int) -> bool:
    return outputs >= _LEAST_GROWTH * inputs and multiply_adds <= _MOST_WORK * outputs


class Burden(NamedTuple):
    """What it takes to read a kept tensor."""

    size: int = 0  # The bytes that are rebuilt.
    depth: int = 0


class Candidate(abc.ABC):
    """A tensor that backward needs, or that one could be rebuilt from."""

    key: Hashable  # Equal for all views of the same values.
    size: int

    @abc.abstractmethod
    def burden(self) -> Burden | None:
        """None unless it is kept already."""

    @abc.abstractmethod
    def operands(self) -> Sequence["Candidate"] | None:
        """None unless a cheap operator made it."""

    @abc.abstractmethod
    def joins(self) -> bool:
        """Whether that was a concatenation, whose parts the next one is likely to share."""

    def can_be_stored(self) -> bool:
        return True


class Step(NamedTuple):
    candidate: Candidate
    rebuilt: Burden | None  # None to store it.


class Plan(NamedTuple):
    new_bytes: int
    burden: Burden
    steps: dict[Hashable, Step]  # Operands come first.


def plan(wanted: Candidate) -> Plan:
    """The way to keep `wanted` that stores least."""
    if (burden := wanted.burden()) is not None:
        return Plan(0, burden, {})
    found = _plan(wanted, Burden(_ROOM * wanted.size, _DEEPEST), {})
    assert found is not None
    return found


def _plan(candidate: Candidate, room: Burden, earlier: dict[Hashable, Step]) -> Plan | None:
    if candidate.key in earlier:
        return Plan(0, earlier[candidate.key].rebuilt or Burden(), {})
    stored = None
    if candidate.can_be_stored():
        stored = Plan(candidate.size, Burden(), {candidate.key: Step(candidate, None)})
    if (burden := candidate.burden()) is not None:
        fits = burden.size <= room.size and burden.depth <= room.depth
        return Plan(0, burden, {}) if fits else stored
    if candidate.size > room.size or room.depth == 0 or (operands := candidate.operands()) is None:
        return stored
    new_bytes, size, depth = 0, candidate.size, 0
    steps: dict[Hashable, Step] = {}
    for operand in operands:
        left = Burden(room.size - size, room.depth - 1)
        if (part := _plan(operand, left, earlier | steps)) is None:
            return stored
        new_bytes, size = new_bytes + part.new_bytes, size + part.burden.size
        depth = max(depth, part.burden.depth)
        steps |= part.steps
    if stored is not None and new_bytes >= candidate.size + candidate.joins():
        return stored
    burden = Burden(size, depth + 1)
    return Plan(new_bytes, burden, steps | {candidate.key: Step(candidate, burden)})
