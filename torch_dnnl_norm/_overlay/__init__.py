"""Gives one module settings and methods of its own, and leaves its class alone.

They live in the module's `__dict__`, where Python finds them before the class's methods.
"""

from .methods import Method, relayed
from .settings import (
    IN_PORTABLE_PICKLES,
    Reduced,
    Setting,
    change_setting,
    copy_settings,
    has_foreign,
    settings_of,
)

__all__ = [
    "IN_PORTABLE_PICKLES",
    "Method",
    "Reduced",
    "Setting",
    "change_setting",
    "copy_settings",
    "has_foreign",
    "relayed",
    "settings_of",
]
