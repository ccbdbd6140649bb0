"""Moves an existing model onto our kernels, and fuses each norm with what follows it.

NOTE [The converter]

A fused kernel needs to know the add and the activation that follow a norm, but an eager model only
shows them after the norm has returned. So we make the norm wait. No program can tell, because at
most one norm waits, and only while code runs that is known to change nothing. Take this block::

    def forward(self, x):
        y = self.bn(self.conv(x))
        y += x
        return self.relu(y)

1. `convert` (planning.py) finds the methods that call a norm, by a dry run (analysis/) that touches
   no tensor. It gives each module an *entry* (entries.py) in place of each such method. The class
   stays as it is: see NOTE [Overlays].

2. On a call, the entry starts a `Run`, and calls the method's *derived code*. That is the method's
   own source, rewritten (deriving/) so that every step goes through the Run::

       y = run.prepare(run.method(self, "conv"), run.share(x))()
       y = run.prepare(run.method(self, "bn"), y)()
       y = run.add(y, x, True)
       return run.prepare(run.method(self, "relu"), y)()

3. The Run's *rules* (running/run.py and waiting.py) look at the objects that are really there.
   - The convolution runs. Its result is wrapped in a `Value`: a tensor that only derived code has
     seen. A Value that no second variable holds (it is not *shared*) and whose tensor nobody has
     been given (it is not *exposed*) is *owned*. Only such a tensor may be overwritten.
   - The norm checks its arguments and becomes a pending `Norm`. Its Value has no tensor yet.
   - The add hands that Norm `x` as its residual.
   - The activation runs the fused kernel, which gives the Value its tensor.

4. Anything that the rules do not know, such as a hook, a patched function or a `print`, is called
   *as written*. Before that, the waiting norm is *flushed*: it runs without an activation.

5. The rules only decide. An *executor* acts. Besides the ordinary one, there are executors for
   Dynamo, for a checkpoint's rerun, for `report`, for the dry run, and for recording.

6. Applying the rules on every call would cost more than fusing saves on a small input. So most
   calls replay what the rules decided before: see NOTE [Replay].
"""

from .conversions import rebuild
from .planning import convert, revert
from .reports import report

__all__ = ["convert", "rebuild", "report", "revert"]
