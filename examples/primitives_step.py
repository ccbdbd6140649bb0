"""A training step of BatchNorm + ReLU + LRN with the primitives alone, checked against autograd."""

import torch
import torch.nn.functional as F

from torch_dnnl_norm import Algorithm, Flags, PropKind
from torch_dnnl_norm.primitives import BatchNormBackward, BatchNormForward, LRNBackward, LRNForward

torch.manual_seed(0)
src, target = torch.randn(2, 8, 16, 14, 14)
scale, shift, rate = torch.rand(16) + 0.5, torch.zeros(16), 0.1

# Describe the problem once.
flags = Flags.USE_SCALE | Flags.USE_SHIFT | Flags.FUSE_NORM_RELU
window = Algorithm.LRN_ACROSS_CHANNELS, src, 5, 0.1, 0.75
norm = BatchNormForward(PropKind.FORWARD_TRAINING, src, 1e-5, flags)
norm_backward = BatchNormBackward(PropKind.BACKWARD, src, 1e-5, flags, hint=norm)
lrn = LRNForward(PropKind.FORWARD_TRAINING, *window)
lrn_backward = LRNBackward(*window, hint=lrn)

# Forward, then the gradient of the mean squared error, then backward in that one buffer.
hidden, mean, variance, workspace = norm.execute(src, scale=scale, shift=shift)
diff = lrn.execute(hidden).dst.sub_(target).mul_(2 / src.numel())
lrn_backward.execute(hidden, diff, diff_src=diff)
grads = norm_backward.execute(
    src, mean, variance, diff, scale=scale, workspace=workspace, diff_src=diff
)
updated = scale - rate * grads.diff_scale, shift - rate * grads.diff_shift

# The same step through autograd on stock PyTorch, in float64.
x, weight, bias = (t.double().requires_grad_() for t in (src, scale, shift))
y = F.local_response_norm(F.batch_norm(x, None, None, weight, bias, True).relu(), 5, 0.1, 0.75)
F.mse_loss(y, target.double()).backward()
torch.optim.SGD([weight, bias], rate).step()

pairs = {"diff_src": (diff, x.grad), "scale": (updated[0], weight), "shift": (updated[1], bias)}
for name, (ours, expected) in pairs.items():
    error = ((ours - expected).abs().max() / expected.abs().max()).item()
    print(f"{name}: relative error {error:.1e}")
    assert error < 1e-5
