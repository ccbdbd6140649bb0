"""Makes us known to Dynamo and Inductor without importing them, which takes seconds."""

from collections.abc import Callable
from types import ModuleType

from .._core import torch_private
from .._core.imports import when_imported


def register(name: str, backend: Callable[..., object]) -> None:
    """Names `backend` to Dynamo, for a checkout, which has no entry point."""

    def add_to(registry: ModuleType) -> None:
        # If Dynamo already lists the name, it may be loading the entry point right now.
        if not torch_private.lists_backend(registry, name):
            registry.register_backend(backend, name=name)

    when_imported(torch_private.BACKEND_REGISTRY, add_to)


def add_to_cache_keys(name: str, version: str) -> None:
    """For every graph, whichever backend compiles it, in whichever thread."""
    when_imported(
        torch_private.INDUCTOR_EXTENSIONS,
        lambda extensions: torch_private.add_to_cache_keys(extensions, name, version),
    )
