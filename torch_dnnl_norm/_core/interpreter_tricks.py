"""Everything that relies on how CPython works, and not on what the language promises.

Each trick says why nothing plainer will do. tests/convert/test_interpreter_tricks.py tests the
assumption behind each, and CI runs it on the oldest and the newest Python that we support.
"""

import gc
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType, FrameType

from torch import nn
from torch.compiler import is_dynamo_compiling

from .torch_private import CALL

# Who is calling.
#
# Other libraries rebuild or reset every BatchNorm that they find, and `Module.train` sets the mode
# of every child. Neither offers a hook, and each makes the same calls as a user would. So a layer
# can only tell them from the user by looking at the stack.


def caller(depth: int) -> FrameType | None:
    """The frame `depth` calls above the function that asks. Dynamo has no frames to show."""
    if is_dynamo_compiling():
        return None
    try:
        return sys._getframe(depth + 1)
    except ValueError:
        return None


def callers(count: int) -> Iterator[FrameType]:
    """The `count` innermost frames outside this package."""
    frame = caller(0)
    while frame is not None and count > 0:
        if package_of(frame) != _OUR_PACKAGE:
            count -= 1
            yield frame
        frame = frame.f_back


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


_OUR_PACKAGE = __name__.partition(".")[0]


def is_called_by(code: CodeType) -> bool:
    """Whether it was this very code that called into this package."""
    return any(frame.f_code is code for frame in callers(1))


def modules_in(frame: FrameType) -> list[nn.Module]:
    """The modules in a frame's local variables, such as a layer that it has yet to return."""
    return [each for each in frame.f_locals.values() if isinstance(each, nn.Module)]


# Who has a `__dict__`.
#
# Some wrappers take over a module with ``self.__dict__ = module.__dict__``. Python announces that
# to nobody, and a method that is found in a `__dict__` is not told on which object it was looked
# up. It would silently run the wrong module. Counting references is quick enough for every call,
# and the search that may follow is not.


def references_to_dict(module: nn.Module) -> int:
    return sys.getrefcount(module.__dict__)


UNSHARED_REFERENCES = references_to_dict(nn.Module())
_MODULE_CALL = getattr(nn.Module, CALL).__code__


def modules_with_dict(attributes: object) -> list[nn.Module]:
    """Searches the whole heap, except for the objects that `gc.freeze` has set aside."""
    modules = (each for each in gc.get_referrers(attributes) if isinstance(each, nn.Module))
    return [module for module in modules if vars(module) is attributes]


def called_modules_with_dict(attributes: object) -> list[nn.Module]:
    """Looks only at the call of a module that led here, so `gc.freeze` hides nothing from it."""
    frames = (frame for frame in callers(2) if frame.f_code is _MODULE_CALL)
    modules = (frame.f_locals["self"] for frame in frames)
    return [module for module in modules if vars(module) is attributes]


def keep_whole(function: partial[object]) -> None:
    """Stops ``partial(function)`` from taking `function` apart, which would bypass its `__call__`.

    Since Python 3.13, partial does so to an instance of any subclass that has no `__dict__` yet.
    """
    vars(function)
