"""What a call knows of the saved-tensor hooks that are in force."""

from torch.compiler import is_dynamo_compiling

from .._core import torch_private

# Where the hooks live that only move, recompute or count: checkpointing, save_on_cpu, and ours.
_EXACT = ("torch.utils.checkpoint", "torch.autograd.graph", "torch_dnnl_norm.")


def are_hooks_exact() -> bool | None:
    """Whether a tensor saved now is known to come back with its values. None without hooks."""
    hooks = None if is_dynamo_compiling() else torch_private.innermost_saved_hooks(False)
    if hooks is None:
        return None
    # The pack hook of `recompute` hands what it stores on to the hooks around its block.
    pack, _ = getattr(hooks[0], "outer_hooks", None) or hooks
    return str(getattr(pack, "__module__", None)).startswith(_EXACT)
