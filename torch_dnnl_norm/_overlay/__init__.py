"""Gives one module settings and methods of its own, and leaves its class alone.

NOTE [Overlays]

`convert`, `freeze` and `guard_statistics` change what some methods of one module do. A subclass
would show to `type`, to metaclasses and to every tool that looks a module up by its class. So we
put the new methods in the module's `__dict__`, where Python finds them before the class's.
Take ``dn.freeze(layer)``:

1. It calls ``change_setting(layer, Freezing, Freezing())``. A `Setting` is an immutable value that
   says which attributes the module gets. This one gives it a `train` that stays in eval mode.
2. The layer's `__dict__` is replaced by an `Attributes`, with the same contents plus the new ones.
   ``layer.train`` finds ours, but ``list(vars(layer))`` and ``vars(layer).copy()`` leave it out. So
   a tool that copies one module's attributes to another does not copy a method bound to the first.
3. Each new function is wrapped in a `Method`, which `inspect` and TorchScript take for the bound
   method of the class. It finds its module through an `Owner`, which holds a weak reference. A
   strong one would form a cycle, and ``del model`` would then free nothing.
4. The layer also gets methods for `copy.deepcopy`, pickle and DataParallel. They apply the same
   settings to the copy, which so gets Methods of its own.
5. ``change_setting(layer, Freezing, None)`` removes the setting. With the last one gone, the layer
   has a plain `dict` again.

If the program assigns one of those attributes itself, as in ``layer.train = f``, its value wins.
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
