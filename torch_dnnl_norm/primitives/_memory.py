"""Memory descriptors, and the checks of tensors against them."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from .._core.checks import FLOAT_DTYPES, check_tensor
from .._core.devices import serves

Buffers = Mapping[str, Tensor | None]
# The results that may be written over an input.
_IN_PLACE = {"dst": "src", "diff_src": "diff_dst"}


def describe(name: str, tensor: Tensor, least_rank: int, *, int8: bool = False) -> Tensor:
    """A dense meta tensor with `tensor`'s shape, dtype and order of axes."""
    check_tensor(name, tensor)
    if tensor.dim() < least_rank:
        raise ValueError(
            f"expected {name} to have at least {least_rank} dimensions, "
            f"but got shape {list(tensor.shape)}"
        )
    if tensor.layout is not torch.strided:
        raise NotImplementedError(f"expected {name} to be strided, but got {tensor.layout}")
    if tensor.dtype not in FLOAT_DTYPES and not (int8 and tensor.dtype == torch.int8):
        raise NotImplementedError(
            f"expected {name} to be float32, float64, bfloat16 or float16, but got {tensor.dtype} "
            "(int8 is for BatchNorm forward with USE_GLOBAL_STATS)"
        )
    return torch.empty_like(tensor, device="meta")


def describe_like(name: str, tensor: Tensor | None, src: Tensor) -> Tensor:
    """The descriptor of a tensor that goes with `src`, and has its layout by default."""
    if tensor is None:
        return src
    check_tensor(name, tensor)
    if tensor.shape != src.shape:
        raise ValueError(
            f"expected {name} to have src's shape {list(src.shape)}, but got {list(tensor.shape)}"
        )
    if tensor.dtype != src.dtype:
        raise NotImplementedError(
            f"expected {name} to have src's dtype {src.dtype}, but got {tensor.dtype}"
        )
    return describe(name, tensor, 0, int8=True)


def allocate(descriptor: Tensor, device: torch.device | str) -> Tensor:
    shape, strides = descriptor.shape, descriptor.stride()
    return torch.empty_strided(shape, strides, dtype=descriptor.dtype, device=device)


def same_layout(a: Tensor, b: Tensor) -> bool:
    return a.stride() == b.stride() or all(
        size == 1 or i == j for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def arranged(tensor: Tensor, descriptor: Tensor) -> Tensor:
    """`tensor` in the descriptor's layout."""
    if same_layout(tensor, descriptor):
        return tensor
    return allocate(descriptor, tensor.device).copy_(tensor)


def deliver(result: Tensor, given: Tensor | None, descriptor: Tensor) -> Tensor:
    """Puts `result` in the caller's tensor, or else in the descriptor's layout."""
    return arranged(result, descriptor) if given is None else given.copy_(result)


def check_argument(
    name: str,
    tensor: Tensor | None,
    wanted: bool,
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
    src: Tensor,
) -> None:
    """Checks that `tensor` is there exactly if it is `wanted`, and that it fits."""
    check_tensor(name, tensor, optional=True)
    if tensor is None:
        if wanted:
            raise ValueError(f"expected {name}, which this primitive needs, but got None")
    elif not wanted:
        raise ValueError(f"got {name}, which this primitive's flags do not call for")
    elif tensor.shape != shape or tensor.dtype not in dtypes or tensor.layout is not torch.strided:
        raise ValueError(
            f"expected {name} to match its descriptor, a strided {dtypes[0]} tensor of shape "
            f"{list(shape)}, but got a {tensor.layout} {tensor.dtype} of shape {list(tensor.shape)}"
        )
    elif tensor.device != src.device:
        raise ValueError(f"expected {name} on src's device {src.device}, but got {tensor.device}")


def check_full_size(
    name: str, tensor: Tensor | None, desc: Tensor, src: Tensor, wanted: bool = True
) -> None:
    check_argument(name, tensor, wanted, desc.shape, (desc.dtype,), src)
    if tensor is not None and not tensor.is_meta and not serves(tensor.device):
        raise NotImplementedError(f"torch_dnnl_norm has no working kernels for {tensor.device}")


@functools.lru_cache(maxsize=256)
def _repeats_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    axes = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1)
    reach = 0
    for stride, size in axes:
        if stride <= reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    if axes[0][0] == 0:
        return True
    offsets = functools.reduce(np.add.outer, (stride * np.arange(size) for stride, size in axes))
    return np.unique(offsets).size < offsets.size


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array that lies where `tensor` does, for numpy to reason about. It is never read."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * width for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlap(a: Tensor, b: Tensor) -> bool:
    first, second = a.untyped_storage(), b.untyped_storage()
    distance = first.data_ptr() - second.data_ptr()
    if not -first.nbytes() < distance < second.nbytes() or b.numel() == 0:
        return False
    return bool(np.shares_memory(_addresses(a), _addresses(b)))


def _check_own_memory(
    name: str, output: Tensor, others: Mapping[str, Tensor | None], in_place_of: str | None
) -> None:
    """An output may be the input `in_place_of`, and may overlap nothing else."""
    if output.numel() == 0 or output.is_meta:
        return
    if _repeats_elements(output.shape, output.stride()):
        raise ValueError(
            f"expected {name} to have memory for each element, but with strides "
            f"{output.stride()} it overlaps itself"
        )
    for other, tensor in others.items():
        if tensor is None or (other == in_place_of and _same_elements(output, tensor)):
            continue
        if _overlap(output, tensor):
            itself = f"be {in_place_of} itself or" if in_place_of else "be"
            raise ValueError(
                f"expected {name} to {itself} memory of its own, but it overlaps {other}"
            )


def _same_elements(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and same_layout(a, b)


def fitted(workspace: Tensor | None, size: int) -> Tensor | None:
    """The part of a workspace that is used: a longer buffer will do."""
    is_vector = isinstance(workspace, Tensor) and workspace.dim() == 1
    return workspace[:size] if workspace is not None and is_vector else workspace


def given_buffers(out: Buffers | None, name: str, keyword: Tensor | None) -> dict[str, Tensor]:
    """The caller's buffers by name: those in `out`, and the one that has a `keyword` of its own."""
    buffers = {} if keyword is None else {name: keyword}
    if out is None:
        return buffers
    if not isinstance(out, Mapping):
        raise TypeError(f"expected out to map names to tensors, but got {type(out).__name__}")
    for key, buffer in out.items():
        if buffer is not None and buffers.setdefault(key, buffer) is not buffer:
            raise ValueError(f"expected one buffer for {name}, but got {name}= and another in out")
    return buffers


def check_buffers(
    buffers: Mapping[str, Tensor],
    results: Mapping[str, Tensor | None],
    inputs: Mapping[str, Tensor | None],
    src: Tensor,
) -> None:
    """Checks the caller's buffers against the descriptors of the `results`, and for overlaps."""
    others = dict(inputs)
    for name, buffer in buffers.items():
        if (descriptor := results.get(name)) is None:
            names = [key for key, value in results.items() if value is not None]
            raise ValueError(
                f"expected out to name results of this call, {names}, but got {name!r}"
            )
        used = fitted(buffer, len(descriptor)) if name == "workspace" else buffer
        check_full_size(name, used, descriptor, src)
        if (
            name not in _IN_PLACE
            and buffer.is_inference()
            and not torch.is_inference_mode_enabled()
        ):
            # Torch would refuse it too, but only after the kernel has written its own output.
            raise ValueError(f"expected {name} to be writable, but got an inference tensor")
        _check_own_memory(name, buffer, others, _IN_PLACE.get(name))
        others[name] = buffer


def fill(buffers: Mapping[str, Tensor], name: str, result: Tensor | None) -> Tensor | None:
    """`result`, or the caller's buffer for it, filled in."""
    if result is None or (buffer := buffers.get(name)) is None:
        return result
    (buffer[: len(result)] if name == "workspace" else buffer).copy_(result)
    return buffer
