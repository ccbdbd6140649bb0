"""Makes us known to Dynamo and Inductor without importing them, which takes seconds."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from .._core import torch_private


class _AfterImport:
    """An import hook that calls `action` with one module, once that has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.name else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self.action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def _when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if (module := sys.modules.get(name)) is not None:
        action(module)
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def register(name: str, backend: Callable[..., object]) -> None:
    """Names `backend` to Dynamo, for a checkout, which has no entry point."""

    def add_to(registry: ModuleType) -> None:
        # If Dynamo already lists the name, it may be loading the entry point right now.
        if not torch_private.lists_backend(registry, name):
            registry.register_backend(backend, name=name)

    _when_imported(torch_private.BACKEND_REGISTRY, add_to)


def add_to_cache_keys(name: str, version: str) -> None:
    """For every graph, whichever backend compiles it, in whichever thread."""
    _when_imported(
        torch_private.INDUCTOR_EXTENSIONS,
        lambda extensions: torch_private.add_to_cache_keys(extensions, name, version),
    )
