"""A module's `__dict__` with entries that only attribute lookup finds."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .._core.torch_private import never_compiled_alone

_ABSENT = object()


class Attributes(dict[str, Any]):
    """Whoever lists or copies it gets none of the `hidden` entries.

    Tools copy a module's attributes to another, where a method of ours would run the first one.
    """

    __slots__ = ("__weakref__", "hidden", "owner")

    def __init__(self, module: nn.Module) -> None:
        super().__init__(vars(module))
        self.hidden: dict[str, Any] = {}
        self.owner = Owner(module, self)

    def hides(self, name: str) -> bool:
        """False once the program has assigned something else to `name`."""
        return name in self.hidden and self.get(name, _ABSENT) is self.hidden[name]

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
        self.owner.remains = self.copy() | {
            name: value for name, value in self.hidden.items() if not callable(value)
        }


def _references(module: Any) -> int:
    return sys.getrefcount(module.__dict__)


class Owner:
    """Finds the module that some `Attributes` belong to, without keeping it alive.

    A reference cycle would leave a deleted model's memory to the next full garbage collection.
    """

    remains: dict[str, Any]  # The module's attributes, once it has gone.
    _usual_references = _references(nn.Module())

    def __init__(self, module: nn.Module, attributes: Attributes) -> None:
        self._module: Callable[[], nn.Module | None] = weakref.ref(module)
        self._attributes, self._class = weakref.ref(attributes), type(module)

    @never_compiled_alone
    def module(self) -> nn.Module:
        module = self._module()
        if module is not None and _references(module) <= self._usual_references:
            return module
        if (attributes := self._attributes()) is None:
            return module if module is not None else self._revive(self.remains)
        holders = [each for each in gc.get_referrers(attributes) if isinstance(each, nn.Module)]
        if len(holders) > 1:
            raise RuntimeError(
                f"a {' and a '.join(type(each).__name__ for each in holders)} share one __dict__, "
                "so torch_dnnl_norm cannot tell which was called: convert after wrapping"
            )
        if not holders:
            return self._revive(attributes.copy())
        del attributes
        self._module, self._usual_references = weakref.ref(holders[0]), _references(holders[0])
        return holders[0]

    def _revive(self, attributes: dict[str, Any]) -> nn.Module:
        """For a method that has outlived its module, as in ``convert(Net()).forward(x)``."""
        module = object.__new__(self._class)
        vars(module).update(attributes)
        self._module = lambda: module
        return module
