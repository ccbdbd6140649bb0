"""The C++ watcher of `recompute`, from csrc/python/recompute. watcher.pyi describes it."""

from collections.abc import Callable

from .library import load_extension

_extension = load_extension("watcher")
IS_BUILT = _extension is not None

if _extension is not None:
    globals().update({name: each for name, each in vars(_extension).items() if name[0] != "_"})
else:

    def is_watching() -> bool:
        return False

    def call_as_ours(function: Callable[..., object], *arguments: object) -> object:
        return function(*arguments)
