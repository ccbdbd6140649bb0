"""Chooses between storing a tensor for backward and rebuilding it, in eager and compiled code.

Rebuilding one tensor may rebuild others. One that backward needs too stays until its last reader
has had it. Long chains therefore hold less between the passes, but peak higher and take longer.
"""

import abc
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# As multiples of the tensor that is wanted: what a rebuild may leave alive, and compute in all.
_ROOM, _WORK = 5, 8
_DEEPEST = 8
# A convolution is cheap if it enlarges its input so much, at so many multiply-adds per output.
_LEAST_GROWTH, _MOST_WORK = 2, 256


def is_cheap_convolution(inputs: int, outputs: int, multiply_adds: int) -> bool:
    return outputs >= _LEAST_GROWTH * inputs and multiply_adds <= _MOST_WORK * outputs


class Burden(NamedTuple):
    """What it takes to read a kept tensor."""

    size: int = 0  # The bytes that are alive once it has been rebuilt, its own among them.
    depth: int = 0
    work: int = 0  # The bytes that are rebuilt, with those that are freed on the way.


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
    found = _plan(wanted, Burden(_ROOM * wanted.size, _DEEPEST, _WORK * wanted.size), {})
    assert found is not None
    return found


def _plan(candidate: Candidate, room: Burden, earlier: dict[Hashable, Step]) -> Plan | None:
    if candidate.key in earlier:
        return Plan(0, earlier[candidate.key].rebuilt or Burden(), {})
    stored = None
    if candidate.can_be_stored():
        stored = Plan(candidate.size, Burden(), {candidate.key: Step(candidate, None)})
    if (burden := candidate.burden()) is not None:
        fits = all(needed <= limit for needed, limit in zip(burden, room, strict=True))
        return Plan(0, burden, {}) if fits else stored
    is_too_much = candidate.size > min(room.size, room.work) or room.depth == 0
    if is_too_much or (operands := candidate.operands()) is None:
        return stored
    new_bytes, size, depth, work, passing = 0, candidate.size, 0, candidate.size, 0
    steps: dict[Hashable, Step] = {}
    for operand in operands:
        left = Burden(room.size - size, room.depth - 1, room.work - work)
        if (part := _plan(operand, left, earlier | steps)) is None:
            return stored
        new_bytes, size = new_bytes + part.new_bytes, size + part.burden.size
        depth, work = max(depth, part.burden.depth), work + part.burden.work
        if part.steps and part.burden.depth:  # It is rebuilt only for this, and then freed.
            passing += operand.size
        steps |= part.steps
    if stored is not None and new_bytes >= candidate.size + candidate.joins():
        return stored
    burden = Burden(size - passing, depth + 1, work)
    return Plan(new_bytes, burden, steps | {candidate.key: Step(candidate, burden)})
