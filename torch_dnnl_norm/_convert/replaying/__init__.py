"""Applies the rules to a block once, and replays what they decided behind one check.

NOTE [Replay]

Derived code finds out on every call what each layer is, whether it has a hook, and which rule
applies to it. On a small input that costs more than fusing saves, and the answers hardly ever
change. Take ``nn.Sequential(conv, bn, relu)``:

1. Before its first call runs, `evaluation.py` steps through the derived code, and into every
   function and child module that it calls. Modules, numbers and functions are known, so each loop
   and branch is resolved. A tensor is only a `Variable`. The rules are those of a real `Run`, but
   its executor, the `Recorder`, writes each operation down in a `Script`, in effect::

       y = F.conv2d(x, weight, None, (1, 1), (0, 0), (1, 1), 1)
       z = batch_norm_at_once(y, mean, var, gamma, beta, activation="relu")
       if z is None:
           z = ...  # The norm and the activation, step by step, as derived code calls them.

2. Whatever the rules learn about the model, they read through a `Check`. That becomes a function
   which tests the same facts: these classes, no hook, no patch, this stride, this mode. It also
   fetches the present layers and parameters. A replay holds none of them, so it keeps no tensor
   alive, and it serves the copies of a model too.
3. A call runs the check, and then the script. If the check fails, the call is recorded anew or runs
   the derived code. So any change takes effect on the very next call.
4. The recording assumes that every tensor suits the kernels, and that every residual fits. The
   script tests that on the real tensors, and otherwise hands the same steps to the real Run. So one
   replay serves any shape, dtype and layout. `late_norms.py` writes those steps.

A replay never runs code that the recording has not followed, since that could change the model
after the check. Where a block has a hook or calls an unknown function, or where its norms depend on
a branch on a tensor, the recording gives up. That block runs its derived code, and its children are
replayed by themselves.
"""

from .replays import ReplayingExecutor

__all__ = ["ReplayingExecutor"]
