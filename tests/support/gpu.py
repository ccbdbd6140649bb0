"""What a process needs before it runs tests on a real GPU."""

import os
import warnings

import torch

from torch_dnnl_norm import _self_check
from torch_dnnl_norm._core import devices


def prepare_gpu():
    # A wrong kernel has to fail its tests, and not pass them by falling back to stock.
    os.environ[_self_check.SWITCH] = "0"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_dnnl_norm")
        assert devices.serves(torch.device("cuda", torch.cuda.current_device()))
    # Tests compare whole models closely, some of them bit for bit.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
