"""A module's `__dict__`, with items that only attribute lookup finds. See NOTE [Overlays]."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .._core.interpreter_tricks import (
    UNSHARED_REFERENCES,
    called_modules_with_dict,
    modules_with_dict,
    references_to_dict,
)
from .._core.torch_private import never_compiled_alone

_ABSENT = object()


class Attributes(dict[str, Any]):
    """A dictionary that leaves its `hidden` items out when it is listed or copied."""

    __slots__ = ("__weakref__", "hidden", "owner")

    def __init__(self, module: nn.Module) -> None:
        super().__init__(vars(module))
        self.hidden: dict[str, Any] = {}
        self.owner = Owner(module, self)

    def hides(self, name: str) -> bool:
        """Whether `name` is a hidden item, to which the program has assigned nothing else."""
        return name in self.hidden and self.get(name, _ABSENT) is self.hidden[name]

    def hidden_values(self) -> dict[str, Any]:
        """The hidden items other than methods."""
        return {name: value for name, value in self.hidden.items() if not callable(value)}

    def copy(self) -> dict[str, Any]:
        hidden = self.hidden
        return {k: v for k, v in super().items() if hidden.get(k, _ABSENT) is not v}

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __repr__(self) -> str:
        return repr(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def clear(self) -> None:
        for name in self.copy():
            del self[name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())

    @never_compiled_alone
    def __del__(self) -> None:
        self.owner.remains = self.copy() | self.hidden_values()


class Owner:
    """Finds the module that some `Attributes` belong to, without keeping it alive."""

    remains: dict[str, Any]  # The module's attributes, once it has been freed.

    def __init__(self, module: nn.Module, attributes: Attributes) -> None:
        self._module: Callable[[], nn.Module | None] = weakref.ref(module)
        self._attributes, self._class = weakref.ref(attributes), type(module)
        self._harmless_counts: set[int] = set()  # Of references, none of which was a module's.

    @never_compiled_alone
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            return self._successor()
        references = references_to_dict(module)
        if references > UNSHARED_REFERENCES and vars(module) is self._attributes():
            # The program may only be holding ``vars(module)``, so do not search on every call.
            _only_holder(vars(module), [module], search=references not in self._harmless_counts)
            self._harmless_counts.add(references)
        return module

    def _successor(self) -> nn.Module:
        """For a method that has outlived its module, as in ``convert(Net()).forward(x)``."""
        if (attributes := self._attributes()) is None:
            return self._revive(self.remains)
        if (heir := _only_holder(attributes, [], search=True)) is None:
            return self._revive(attributes.copy() | attributes.hidden_values())
        self._module = weakref.ref(heir)
        return heir

    def _revive(self, attributes: dict[str, Any]) -> nn.Module:
        module = object.__new__(self._class)
        vars(module).update(attributes)
        self._module = lambda: module
        return module


def _only_holder(attributes: object, known: list[nn.Module], search: bool) -> nn.Module | None:
    """The module whose `__dict__` is `attributes`. Raises if there are several."""
    found = known + called_modules_with_dict(attributes)
    if search:
        found += modules_with_dict(attributes)
    holders = list({id(module): module for module in found}.values())
    if len(holders) > 1:
        raise RuntimeError(
            f"a {' and a '.join(type(each).__name__ for each in holders)} share one __dict__, "
            "so torch_dnnl_norm cannot tell which was called: convert after wrapping"
        )
    return holders[0] if holders else None
