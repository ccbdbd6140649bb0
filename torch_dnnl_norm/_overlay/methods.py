"""A method that one module has in place of its class's, and that looks just like that one."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from .._core.interpreter_tricks import keep_whole
from .._core.torch_private import never_compiled_alone

_Function = Callable[..., Any]


class _OfFunction(str):
    """A class's `__module__` or `__doc__`. Read from a Method, it gives the original function's."""

    def __set_name__(self, cls: type, name: str) -> None:
        self.name = name

    def __get__(self, method: Any, cls: type) -> Any:
        return self if method is None else getattr(method._written(), self.name)


class Method(functools.partial[Any]):
    """Calls `function` with the module as its first argument, as a bound method would.

    Its name, signature and source are those of the method that it stands in for. It has no
    `__wrapped__`, since tools follow that to remove what they take for a wrapper. It is a partial
    because Dynamo looks into one: any other callable would be compiled anew for each module.
    """

    __slots__ = ("name", "owner")
    __module__, __doc__ = _OfFunction(__module__), _OfFunction(__doc__)
    __class__ = property(lambda self: MethodType)  # type: ignore[assignment]

    def __new__(cls, function: _Function, owner: Any, name: str | None = None) -> Any:
        if name is None:  # WeakMethod binds a method again with ``type(method)(function, self)``.
            return MethodType(function, owner)
        self: Any = super().__new__(cls, function)
        self.owner, self.name = owner, name
        keep_whole(self)
        return self

    @property
    @never_compiled_alone
    def args(self) -> tuple[nn.Module]:  # type: ignore[override]
        return (self.owner.module(),)

    @functools.partial(never_compiled_alone, nor_callees=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(self.owner.module(), *args, **kwargs)

    @property
    @never_compiled_alone
    def __self__(self) -> nn.Module:
        return self.owner.module()

    @property
    @never_compiled_alone
    def __func__(self) -> _Function:
        written = self._written()
        if type(written) is not FunctionType:
            return self.func
        relays = _RELAYS.setdefault(written, {})
        if self.func not in relays:
            relays[self.func] = _relay(self.func, written)
        return relays[self.func]

    def _written(self) -> Any:
        """The method that the module's class has now."""
        return getattr(type(self.owner.module()), self.name, self.func)

    @never_compiled_alone
    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            raise AttributeError(name)
        return getattr(self._written(), name)

    def __repr__(self) -> str:
        return repr(MethodType(self.__func__, self.__self__))

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> MethodType:
        return MethodType(self.__func__, copy.deepcopy(self.__self__, memo))


_RELAYS: weakref.WeakKeyDictionary[FunctionType, dict[_Function, _Function]]
_RELAYS = weakref.WeakKeyDictionary()
# By the id of a relay's code. Holding the code keeps its id unique.
_RELAYED: dict[int, tuple[CodeType, _Function]] = {}


def _relay(function: _Function, written: FunctionType) -> FunctionType:
    """A function that calls `function`, with the name, signature and source of `written`."""
    # A lambda fits on one line, so a traceback through it shows the `def` line of `written`.
    plain: Any = lambda self, /, *args, **kwargs: function(self, *args, **kwargs)  # noqa: E731
    source = getattr(inspect.unwrap(written), "__code__", written.__code__)
    place = {name: getattr(source, name) for name in ("co_name", "co_filename", "co_firstlineno")}
    code = plain.__code__.replace(**place)
    relay: Any = FunctionType(code, written.__globals__, None, None, plain.__closure__)
    functools.update_wrapper(relay, written)
    del relay.__wrapped__
    relay.__signature__ = inspect.signature(written)
    _RELAYED[id(code)] = code, function
    return relay


def relayed(function: FunctionType) -> _Function:
    """The function that `function` calls, if it is a Method's `__func__`. Otherwise itself."""
    return _RELAYED.get(id(function.__code__), (None, function))[1]
