"""The hook through which autograd saves tensors within a block."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.torch_private import never_compiled_alone
from .._norm.observer import Observer
from .._norm.ops import Transform
from . import policy
from .kept import Form, Geometry, Kept, Reader, Recipe, fills_its_storage, is_dense
from .offers import Known, Offer, Operand
from .recipes import Call, call_of_norm
from .saved import Delegated, Hooks, Saved, Stored, Watch, is_plain

_LONGEST_OFFER = 4  # Each step keeps a tensor alive that autograd may never want.
_NEGLIGIBLE = 256  # A copy that is so many times smaller than the result is not accounted for.


class Slot:
    """What an autograd node holds in place of a tensor."""

    source: Saved | Reader
    kept: Kept | None = None  # Tells others that they may rebuild from these values for nothing.
    watch: Watch | None = None

    @never_compiled_alone
    def unpack(self) -> Tensor:
        if self.watch is not None and self.watch.changed():
            raise self.watch.error()
        return self.source.unpack() if isinstance(self.source, Saved) else self.source.read()


class Packer(Observer):
    """The pack hook of one block.

    A recipe's stored operands may be written later, where stock would not mind. So each is copied
    before a write that the block sees, and at its end if the program can still reach it.
    """

    def __init__(self, outer: Hooks | None) -> None:
        super().__init__()
        torch_private.hide_from_checkpointing(self, outer)
        self.outer = outer
        self.known: weakref.WeakKeyDictionary[Any, Known] = weakref.WeakKeyDictionary()
        self.is_busy = False  # With calls of its own, which the block need not watch.
        # While a cheap operator runs. It may save its result before that has been offered.
        self.unsettled: list[tuple[Slot, Tensor]] | None = None

    @never_compiled_alone
    def __call__(self, tensor: Tensor) -> Slot:
        slot = Slot()
        if self.unsettled is not None:
            self.unsettled.append((slot, tensor))
            return slot
        was_busy, self.is_busy = self.is_busy, True
        try:
            self.settle(slot, tensor)
        finally:
            self.is_busy = was_busy
        return slot

    def settle(self, slot: Slot, tensor: Tensor) -> None:
        if (known := self._known(tensor)) is None:
            slot.source = self._save(tensor)
            return
        wanted = Operand(known, tensor)
        if known.offer is not None and (plan := policy.plan(wanted)).burden.depth:
            slot.kept = self._carry_out(plan)
        kept = known.kept
        if kept is not None and isinstance(kept.source, Recipe):
            slot.source, kept.is_saved = Reader(kept, wanted.geometry), True
            slot.watch = known.watch if self.outer is None else None  # As autograd checks.
            kept.slots.append(weakref.ref(slot))
            return
        slot.source = saved = self._save(tensor)
        if kept is None and (self.outer is None or fills_its_storage(tensor)):
            kept = known.kept = Kept()
            kept.take(saved, Form.of(tensor))
            known.offer = None
        if kept is not None:
            slot.kept, kept.is_saved = kept, True
            kept.aliases.append(weakref.ref(saved))

    def _save(self, tensor: Tensor) -> Saved:
        return Stored(tensor) if self.outer is None else Delegated(tensor, self.outer)

    def _known(self, tensor: Tensor) -> Known | None:
        """None for anything but an activation."""
        if not is_plain(tensor) or isinstance(torch_private.base_of(tensor), torch.nn.Parameter):
            return None
        storage = tensor.untyped_storage()
        if (known := self.known.get(storage)) is not None and known.describes(tensor):
            return known if known.dtype == tensor.dtype and not tensor.is_conj() else None
        # Memory that cannot be resized is shared with NumPy, say, or with another process.
        if not (tensor.requires_grad and storage.resizable()) or tensor.is_complex():
            return None
        known = self.known[storage] = Known(tensor)
        return known

    def _carry_out(self, plan: policy.Plan) -> Kept:
        made = []
        for operand, burden in plan.steps.values():
            assert isinstance(operand, Operand)
            known = operand.known
            made.append(kept := known.kept or Kept())
            if burden is None:
                self._store(kept, operand)
            else:
                assert known.offer is not None
                call, operands, form, *_ = known.offer
                kept.take(Recipe(call, list(map(_reader_of, operands))), form, burden)
            known.kept, known.offer = kept, None
        return made[-1]

    def _store(self, kept: Kept, operand: Operand) -> None:
        assert operand.tensor is not None
        values = operand.tensor if fills_its_storage(operand.tensor) else _whole(operand.tensor)
        if self.outer is not None and not operand.is_copy:  # We cannot tell what the hooks keep.
            values = values.clone()
        kept.take(saved := self._save(values), Form.of(values))
        kept.aliases.append(weakref.ref(saved))

    @never_compiled_alone
    def offer(self, output: Tensor, input: Tensor, stats: Tensor, transform: Transform) -> None:
        tensors: list[Tensor] = []
        with torch_private.without_function_modes():
            self.note(output, call_of_norm(input, stats, transform, tensors), tensors)

    def note(
        self,
        output: Tensor,
        call: Call,
        tensors: list[Tensor],
        *,
        joins: bool = False,
        overwritten: Operand | None = None,
    ) -> None:
        """Notes that `call` gives `output` from `tensors`. It may have written over the first."""
        if not (output.requires_grad and all(map(is_plain, (output, *tensors)))):
            return
        if any(tensor.device != output.device for tensor in tensors):
            return
        storage, others = output.untyped_storage(), tensors[overwritten is not None :]
        if not fills_its_storage(output) or any(t.untyped_storage() is storage for t in others):
            return
        aliased = [self.operand(t) if t.dim() > 1 else None for t in others]
        copied = (t for t, alias in zip(others, aliased, strict=True) if alias is None)
        if sum(map(_size_of_copy, copied)) >= output.nbytes + joins:
            return
        operands = [alias or _copy_of(t, output) for t, alias in zip(others, aliased, strict=True)]
        if overwritten is not None:
            overwritten.tensor, operands = None, [overwritten, *operands]
        depth = 0
        for each in filter(None, (overwritten, *aliased)):
            if (earlier := each.known.offer) is not None and earlier.depth == _LONGEST_OFFER:
                each.known.offer = None
            elif earlier is not None:
                depth = max(depth, earlier.depth)
        if (known := self._known(output)) is not None:
            known.offer = Offer(call, operands, Form.of(output), joins, depth + 1)

    def operand(self, tensor: Tensor) -> Operand | None:
        known = self._known(tensor)
        return None if known is None else Operand(known, tensor)

    def before_write(self, tensor: Tensor) -> None:
        if (
            not is_plain(tensor)
            or (known := self.known.pop(tensor.untyped_storage(), None)) is None
        ):
            return
        known.is_overwritten, storage = True, tensor.untyped_storage()
        if (kept := known.kept) is None:
            return
        if self.outer is None:  # Autograd's nodes see the write, or raise, as they would have.
            for slot in _alive(kept.slots):
                slot.source = Stored(_view(storage, known.dtype).as_strided(*slot.source.geometry))
            kept.slots.clear()
        if isinstance(kept.source, Recipe):
            return
        if kept.is_operand:
            self._copy(kept, known, storage)
        else:
            known.kept = None

    def before_exposure(self, tensor: Tensor) -> None:
        """What autograd has saved, a program must not write anyway."""
        known = self.known.get(tensor.untyped_storage()) if is_plain(tensor) else None
        kept = None if known is None else known.kept
        if kept is not None and kept.is_operand and not kept.is_saved:
            self.before_write(tensor)

    def end(self) -> None:
        """From now on nobody watches."""
        entries = list(self.known.items())
        self.known.clear()
        for _, known in entries:
            known.offer = None
        for storage, known in entries:
            kept = known.kept
            if kept is None or not (kept.is_operand and isinstance(kept.source, Stored)):
                continue
            is_reachable = torch_private.tensors_on(storage) > len(_alive(kept.aliases))
            if is_reachable and not kept.source.changed():
                self._copy(kept, known, storage)

    def _copy(self, kept: Kept, known: Known, storage: Any) -> None:
        values = _view(storage, known.dtype).clone()
        kept.take(self._save(values), Form.of(values))


def _alive(references: list[Any]) -> list[Any]:
    return [each for reference in references if (each := reference()) is not None]


def _reader_of(operand: Operand | Tensor) -> Reader | Tensor:
    if not isinstance(operand, Operand):
        return operand
    kept = operand.known.kept
    assert kept is not None
    kept.is_operand = True
    return Reader(kept, operand.geometry)


def _view(storage: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _whole(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((count,), (1,), 0)


def _size_of_copy(tensor: Tensor) -> int:
    return tensor.nbytes if is_dense(tensor) else tensor.untyped_storage().nbytes()


def _copy_of(tensor: Tensor, output: Tensor) -> Operand | Tensor:
    """For a parameter, a buffer or data, which may change or be resharded in any way."""
    tensor = tensor.detach()
    if is_dense(tensor):
        copy = tensor.clone()
    else:
        copy = _whole(tensor).clone().as_strided(*Geometry.of(tensor))
    is_small = tensor.dim() < 2 or _size_of_copy(tensor) * _NEGLIGIBLE <= output.nbytes
    return copy if is_small else Operand(Known(copy), copy, is_copy=True)
