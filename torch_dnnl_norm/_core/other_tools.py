"""Recognizes the functions of other libraries that rebuild or reset every BatchNorm they find."""

from collections.abc import Collection
from types import FrameType

from .interpreter_tricks import caller, callers, package_of

# Of torch, timm, apex and mmcv. Each makes a layer that shares the old one's tensors.
SYNCHRONIZERS = frozenset(
    {"convert_sync_batchnorm", "convert_syncbn_model", "revert_sync_batchnorm"}
)
# Of timm and detectron2.
FREEZERS = frozenset({"freeze_batch_norm_2d", "convert_frozen_batchnorm"})
# Of torch and Ultralytics. Each folds the layer into the one before it.
FOLDERS = frozenset({"fuse_conv_bn_eval", "fuse_linear_bn_eval", "fuse_conv_and_bn"})
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def calling_tool(names: Collection[str], depth: int = 1) -> FrameType | None:
    """The frame `depth` calls above the function that asks, if it runs a tool of these names.

    Projects often paste such a tool into their own code, so its package proves nothing. Nor does
    its name alone: it must also read the running statistics, and know nothing of an activation.
    """
    frame = caller(depth + 1)
    if frame is None or frame.f_code.co_name not in names:
        return None
    used = frame.f_code.co_names
    return frame if "running_var" in used and "activation" not in used else None


def is_lightnings_base(cls: type) -> bool:
    """Whether it is LightningModule, or one of that class's bases.

    Lightning decides which of their methods a user has overridden by comparing code, and looks
    inside a partial to do so. It would take any that we had replaced for the user's.
    """
    package, *path = cls.__module__.split(".")
    return package in _LIGHTNING and "demos" not in path


def is_resetting() -> bool:
    """Whether Lightning's weight averaging is assigning zeros and ones to a layer's statistics."""
    # An assignment reaches `register_buffer` by way of the frame of `Module.__setattr__`.
    return any(
        frame.f_code.co_name == "reset_batch_norm_and_save_state"
        and package_of(frame) in _LIGHTNING
        for frame in callers(2)
    )
