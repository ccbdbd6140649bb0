"""Names a backend to Dynamo without importing it, for a checkout, which has no entry point."""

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


def register(name: str, backend: Callable[..., object]) -> None:
    """Registers `backend` now if Dynamo is loaded, and otherwise when it is."""

    def add_to(registry: ModuleType) -> None:
        # If Dynamo already lists the name, it may be loading the entry point right now.
        if not torch_private.lists_backend(registry, name):
            registry.register_backend(backend, name=name)

    if (registry := sys.modules.get(torch_private.BACKEND_REGISTRY)) is not None:
        add_to(registry)
    else:
        sys.meta_path.insert(0, _AfterImport(torch_private.BACKEND_REGISTRY, add_to))
