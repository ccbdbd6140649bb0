"""The books of one eager block: it takes the watcher's offers, and decides on each saved tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from .._core import pool, watcher
from .._core.stock_operators import aten
from .._core.stock_operators.aten import Cheap, Read
from .._core.torch_private import never_compiled_alone
from . import backend_flags, packed, policy, slots
from .kept import Kept, Reader
from .offers import Grace, Known, Offer, Operand
from .operators import Facts, describe
from .products import is_worth_rebuilding
from .signs import Signs
from .slots import Delegated, Hooks, Shared, Slot, Stored, Substituted, Watched

# Offers refer to their operands' offers, and a residual stream would make that chain endless.
_LONGEST_CHAIN = 24
# A copy of an operand that is so many times smaller than the result lives as long as its offer.
_TINY = 32


class Ledger:
    """The pack hook of one block. Making it starts the watcher, and `close` stops that."""

    def __init__(self, convolutions: bool, outer_hooks: Hooks | None, smallest: int) -> None:
        self.outer_hooks = outer_hooks
        self._convolutions, self._smallest = convolutions, smallest
        self._known: dict[watcher.Values, Known] = {}  # Operands come before their results.
        self._prune_at = 0
        self._copies, self._grace = watcher.Copies(), Grace()
        self._signs = Signs()
        self._watcher = watcher.Watcher(self, slots.unpack, describe, smallest)

    def close(self) -> None:
        try:
            self._signs.settle_all()
            self._grace = Grace()
            for known in self._known.values():
                known.offer = None
            # Under outer hooks, each operand is already theirs or a copy.
            for known in self._known.values() if self.outer_hooks is None else ():
                if (kept := known.kept) is not None:
                    kept.secure()
        finally:
            self._known.clear()
            self._watcher.stop()

    def _know(self, values: watcher.Values, view: watcher.View) -> Known:
        if (known := self._known.get(values)) is None:
            known = self._known[values] = Known(values, view)
        return known

    def _after_event(self, size: int, holds: Sequence[watcher.Hold] = ()) -> None:
        self._grace.add(size, holds)
        self._signs.settle_recent()
        if len(self._known) > self._prune_at:
            self._known = {key: each for key, each in self._known.items() if key.is_current}
            self._prune_at = 2 * len(self._known) + 16

    # What the watcher reports.

    @never_compiled_alone
    def meet_parameter(self, storage: UntypedStorage) -> None:
        """Ties the pool's memory to a model that is not converted, through its first parameter.

        A weak reference to the parameter itself would make `torch.utils.swap_tensors` raise.
        """
        if not pool.is_in_call():
            pool.release_with(storage)

    @never_compiled_alone
    def offer(self, call: watcher.Offered[Facts], view: watcher.View) -> None:
        holds: list[watcher.Hold] = []
        if call.recorded is not None:
            offer = self._offer_of(call, view, holds)
        else:  # A random mask cannot be drawn again, so its bits are kept at once.
            mask = watcher.Hold(call.result, strong=True).read(view)
            offer = None if mask is None else _offer_to_unpack(packed.as_bits(mask))
        if offer is not None:
            self._know(call.result, view).offer = offer
        self._after_event(call.result.size, holds)

    def _offer_of(
        self, call: watcher.Offered[Facts], result: watcher.View, holds: list[watcher.Hold]
    ) -> Offer | None:
        """Adds to `holds` the operands that are worth keeping alive for a while."""
        facts, given, size, recorded = call.facts, call.operands, call.result.size, call.recorded
        assert recorded is not None
        joins = facts.cheap is Cheap.CONCATENATION
        if sum(view.span for values, view in given if values is None) >= size + joins:
            return None
        if facts.is_product:
            if not (self._convolutions and _is_cheap_product(call, result)):
                return None
            recorded = backend_flags.under_present_flags(recorded, result.device)
        tiny_copies: list[watcher.Hold] = []
        operands, length = [], 0
        for index, (values, view) in enumerate(given):
            if values is None:  # A parameter, say, which may change or be resharded in any way.
                copy, view = self._copies.of(call, index)
                known = self._know(copy.values, view)
                known.is_copy = True
                (tiny_copies if known.size * _TINY <= size else holds).append(copy)
            else:
                known = self._know(values, view)
                if Grace.is_deserved(known.size, size):
                    holds.append(watcher.Hold(values, strong=True))
            if known.offer is not None and known.offer.length == _LONGEST_CHAIN:
                known.offer = None
            length = max(length, 0 if known.offer is None else known.offer.length)
            operands.append(Operand(known, view))
        return Offer(recorded, operands, joins, length + 1, tiny_copies)

    # What autograd saves.

    @never_compiled_alone
    def __call__(self, tensor: Tensor) -> Slot:
        saving = self._watcher.saving(tensor)
        if saving.values is None:
            if self.outer_hooks is None:
                return Stored(saving.as_autograd_keeps_it())
            return Delegated(saving.pack_with(self.outer_hooks.pack), self.outer_hooks)
        view = watcher.View(tensor)
        slot = self._save(tensor, saving, self._know(saving.values, view), view)
        self._after_event(saving.values.size)
        return slot

    def _save(
        self, tensor: Tensor, saving: watcher.Saving[Facts], known: Known, view: watcher.View
    ) -> Slot:
        is_large = known.size >= self._smallest
        read = packed.what_backward_reads(saving) if is_large else None
        if read is Read.SHAPE:
            return self._substituted(tensor, saving, view.blank)
        is_whole = is_large and view.fills(known.size)
        if read in (Read.NOT_BLOCKED, Read.POSITIVE) and is_whole and self.outer_hooks is None:
            slot = Watched(tensor, saving.hold(True))
            self._signs.add(slot, known, read)
            return slot
        plan = policy.plan(known)
        can_be_packed = read is Read.PLACE_IN_WINDOW or view.dtype is torch.bool
        if can_be_packed and is_whole and plan.new_bytes:
            unpack = packed.as_places(tensor, saving) if read else packed.as_bits(tensor)
            known.offer, known.view = _offer_to_unpack(unpack), view
            plan = policy.plan(known)
        kept = self._carry_out(plan) if plan.burden.depth else None
        if (kept := kept or known.kept) is not None and kept.can_do_without_storage:
            return self._substituted(tensor, saving, Reader(kept, view))
        return self._stored(tensor, saving, known, view)

    def _substituted(
        self, tensor: Tensor, saving: watcher.Saving[Facts], substitute: Callable[[], Tensor]
    ) -> Slot:
        if self.outer_hooks is not None:
            return Substituted(substitute)
        slot = Watched(tensor, saving.hold(False))
        slot.let_go_for(substitute)
        return slot

    def _stored(
        self, tensor: Tensor, saving: watcher.Saving[Facts], known: Known, view: watcher.View
    ) -> Slot:
        if self.outer_hooks is None:
            slot = Watched(tensor, saving.hold(True))
            slot.kept = known.kept or known.keep()
            return slot
        delegated = Delegated(saving.pack_with(self.outer_hooks.pack), self.outer_hooks)
        if (kept := known.kept) is None and view.fills(known.size):
            known.view = view
            kept = known.keep()
            kept.source = delegated
        return Shared(delegated, kept)

    def _carry_out(self, plan: policy.Plan) -> Kept | None:
        """Returns the last of what it made. That keeps the rest alive."""
        made: list[Kept] = []
        for known, burden in plan.steps.values():
            assert isinstance(known, Known)
            if burden is None:
                made.append(self._store_operand(known))
                continue
            assert known.offer is not None
            call, operands = known.offer.call, known.offer.operands
            readers = [Reader(_kept_of(each.known), each.view) for each in operands]
            made.append(known.keep())
            made[-1].rebuild_by(call, readers, burden)
        return made[-1] if made else None

    def _store_operand(self, known: Known) -> Kept:
        kept, hooks = known.keep(), self.outer_hooks
        # Vectors stay with us, since hooks that lose precision would ruin a norm's statistics.
        if hooks is not None and len(known.view.shape) > 1 and known.view.fills(known.size):
            tensor = watcher.Hold(known.values, strong=True).read(known.view)
            assert tensor is not None
            # The hooks may keep the very tensor that they get, which the program may write later.
            copy = tensor if known.is_copy else watcher.call_unwatched(Tensor.clone, tensor)
            kept.source = Delegated(hooks.pack(copy), hooks)
        kept.protect()
        # Stock does not save it, so the program may even free its storage, which trips no wire.
        if kept.source is None and known.values.is_reachable:
            kept.copy_now()
        return kept


def _kept_of(known: Known) -> Kept:
    assert known.kept is not None
    return known.kept


def _offer_to_unpack(unpack: packed.Unpack | None) -> Offer | None:
    return None if unpack is None else Offer(lambda _: unpack())


def _is_cheap_product(call: watcher.Offered[Facts], result: watcher.View) -> bool:
    overload, names = call.facts.overload, call.facts.arguments
    input, weight = (call.argument(names[place]).shape for place in aten.factors_of(overload))
    is_transposed = call.argument("transposed")
    return is_worth_rebuilding(overload, input, weight, result.shape, is_transposed, result.device)
