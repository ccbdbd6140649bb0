"""Training in less memory: the results of cheap operators are rebuilt in backward.

NOTE [A tensor's life under recompute]

Take this eager code. Stock's autograd keeps both `h` and `a` for backward. We keep only `h`.

    with recompute():
        h = first_linear(x)
        a = F.gelu(h)             # Autograd saves h.
        y = second_linear(a)      # Autograd saves a.

1. The watcher (csrc/python/recompute) sees each ATen operator of the block's thread, through the
   callback that the profiler also uses. There is no function mode or dispatch mode, and our
   saved-tensor hooks are in force only while an operator runs. So the program cannot tell.

2. A storage that one of ATen's operators or ours has just made is *watched*, as those of `h` and
   `a` are. Its contents until the next write are its `Values`. They end when an operator writes to
   the storage, when anybody else's operator gets it, or when anyone on any thread asks for a
   pointer that can write, which trips a wire on the storage. Only watched values are ever rebuilt.

3. When a cheap operator gives a large result, the ledger (ledger.py) notes an *offer* (offers.py):
   "`a` is `gelu` of `h`". An operand that is not watched, such as a weight, is copied. An offer
   does not keep `h` alive, and most offers are dropped unused.

4. When autograd saves `a`, the policy (policy.py) looks for the way to have it again that stores
   least. Here `h` is stored already, so `a` costs nothing. The offer becomes a *recipe*, and the
   values are *kept* (kept.py). The node gets a *slot* (slots.py) in place of the tensor, and the
   memory of `a` is freed when the program drops it. If backward reads only a shape, a sign, a mask
   or a place in a pooling window, the slot gets just that (packed.py).

5. Just before watched values end, whatever depends on them is rescued. A recipe that reads `h` gets
   a copy. A slot that stands for `a` takes the storage back, and so sees the write, or raises, just
   as stock's node does.

6. At the block's end the wires come off. If the program can still reach `h`, it may write to it
   unseen. So `h` is copied, or `a` is stored after all, whichever takes less.

7. In backward, the slot gives the original `a` if that is still alive. Otherwise the recipe makes
   the recorded call again, with the same operands and settings, and so gets the same bits. The
   result is shared by all its readers, and is freed after the last.

Compiled code has no watcher, since its whole graph is known. The same policy rewrites that graph:
see NOTE [A recompute block and torch.compile] in compiling.py.
"""

from .block import is_active, recompute
from .compiling import request_for_this_graph

__all__ = ["is_active", "recompute", "request_for_this_graph"]
