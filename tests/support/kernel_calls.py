"""Calls the kernels on the caller's buffers."""

import torch

from torch_dnnl_norm import Algorithm
from torch_dnnl_norm.functional import batch_norm, group_norm, instance_norm, local_response_norm

ops = torch.ops.dnnl_norm

# On the edges of how the CUDA kernels divide their work.
EDGE_SHAPES = {
    "one cut pack": (3, 1),
    "three channels": (1001, 3),
    "uneven strips": (70, 136),
    "odd channels": (35, 131),
    "short planes, many rows": (33, 5, 7, 7),
    "short planes, few rows": (3, 5, 3, 3),
    "planes of whole octets": (9, 3, 8, 8),
    "planes of half octets": (45, 3, 14, 14),
    "long odd planes": (2, 3, 9001),
}
# The same for GroupNorm, with its number of groups. InstanceNorm has None.
GROUP_SHAPES = {
    "rows in several batches": ((150, 36), 3),
    "small planes, a team of several warps": ((2, 14, 7, 7), 1),
    "small planes, a cut octet": ((3, 5, 3), None),
    "large planes, a team of several warps": ((1, 70, 65), 1),
    "large planes of one channel": ((2, 4, 10, 10), None),
}


def forward_into(output, x, stats=(None, None), residual=None, activation="relu"):
    layer = None, None, residual, 1e-5, activation, 0.0
    return ops._norm_forward_into(output, x, *stats, None, None, False, True, *layer)[1:]


def backward_into(grad_input, grad, x, stats, workspace, frozen=False):
    layer = None, None, None, 1e-5, "relu", 0.0
    wanted = [True, *[not frozen] * 3, False, False]
    saved = x, stats, workspace
    grads = ops._norm_backward_into(grad_input, grad, *saved, frozen, wanted, *layer)
    return [each for each in grads if each is not None]


def lrn_into(result, grad, x, size, within):
    algorithm = Algorithm.LRN_WITHIN_CHANNEL if within else Algorithm.LRN_ACROSS_CHANNELS
    ops._lrn_into(result, grad, x, size, 0.7, 0.75, 2.0, int(algorithm))
    return result


def launch_every_kernel(x):
    """Runs each kernel on a float32 batch of 24 planes, and returns all results. Nothing waits."""
    x = x.detach().requires_grad_()
    weight = torch.full((24,), 0.5, device=x.device, requires_grad=True)
    running, small = torch.ones(2, 24, device=x.device), x[:, :, :3, :3]
    prelu = {"activation": "prelu", "negative_slope": weight}
    within = {"algorithm": Algorithm.LRN_WITHIN_CHANNEL}
    outputs = [
        batch_norm(x, *running, weight, None, True, activation="relu"),
        batch_norm(x[:, :, 0, 0], None, None, weight, None, True),
        batch_norm(x, None, None, weight, None, True, mask=x[:, 0] > 0, **prelu),
        group_norm(x, 4, weight, activation="silu", sample_scale=x[:, :, 0, 0]),
        group_norm(small, 4, weight, activation="relu"),
        instance_norm(x, **prelu),
        instance_norm(small, **prelu),
        local_response_norm(x, 5, 0.5),
        local_response_norm(x, 3, 0.5, **within),
        local_response_norm(x[:1, :2, :8, :4].reshape(1, 2, *[2] * 5), 2, 0.5, **within),
    ]
    values = [y.detach() for y in outputs]
    row = ops._norm_stats(x.detach())
    merged = ops._norm_merge(torch.stack([row, row]), None, None, 0.1)
    return *values, running, *merged, *torch.autograd.grad(outputs, (x, weight), values)
