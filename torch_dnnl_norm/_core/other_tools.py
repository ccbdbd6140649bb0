"""Recognizes the functions of other libraries that rebuild or reset every BatchNorm they find.

They copy stock's attributes and offer no hook, so a layer can only notice who is asking.
"""

import sys
from collections.abc import Collection
from types import FrameType

from torch.compiler import is_dynamo_compiling

# Of torch, timm, apex and mmcv. Each makes a layer that shares the old one's tensors.
SYNCHRONIZERS = frozenset(
    {"convert_sync_batchnorm", "convert_syncbn_model", "revert_sync_batchnorm"}
)
# Of timm and detectron2.
FREEZERS = frozenset({"freeze_batch_norm_2d", "convert_frozen_batchnorm"})
# Of torch and Ultralytics. Each folds the layer into the one before it.
FOLDERS = frozenset({"fuse_conv_bn_eval", "fuse_linear_bn_eval", "fuse_conv_and_bn"})
# Lightning's weight averaging, which assigns zeros and ones.
_RESETTERS = frozenset({"reset_batch_norm_and_save_state"})


def calling_tool(names: Collection[str], depth: int = 1) -> FrameType | None:
    """Of the `depth` frames above our caller's, the one that runs a function of these names."""
    if is_dynamo_compiling():
        return None
    frame: FrameType | None = sys._getframe(1)
    while depth and frame is not None and (frame := frame.f_back) is not None:
        if frame.f_code.co_name in names:
            return frame
        depth -= 1
    return None


def is_resetting() -> bool:
    """For `register_buffer`, which an assignment reaches through `__setattr__`."""
    return calling_tool(_RESETTERS, 4) is not None
