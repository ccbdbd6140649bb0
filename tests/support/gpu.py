"""What a process needs before it runs tests on a real GPU."""

import torch


def prepare_gpu():
    # Tests compare whole models closely, some of them bit for bit.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
