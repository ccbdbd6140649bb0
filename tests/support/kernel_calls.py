"""Calls the kernels on the caller's buffers."""

import torch

from torch_dnnl_norm import Algorithm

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


def forward_into(output, x, stats=(None, None), residual=None, activation="relu"):
    layer = None, None, residual, 1e-5, activation, 0.0
    return ops._batch_norm_forward_into(output, x, *stats, None, None, False, True, *layer)[1:]


def backward_into(grad_input, grad, x, stats, workspace, frozen=False):
    layer = None, None, None, 1e-5, "relu", 0.0
    wanted = [True, *[not frozen] * 3, False, False]
    saved = x, stats, workspace
    grads = ops._batch_norm_backward_into(grad_input, grad, *saved, frozen, wanted, *layer)
    return [each for each in grads if each is not None]


def lrn_into(result, grad, x, size, within):
    algorithm = Algorithm.LRN_WITHIN_CHANNEL if within else Algorithm.LRN_ACROSS_CHANNELS
    ops._lrn_into(result, grad, x, size, 0.7, 0.75, 2.0, int(algorithm))
    return result
