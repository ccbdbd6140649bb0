"""The real oneDNN, called through its C API on torch tensors: the tests' oracle, and a peer.

It is the library at DNNL_LIBRARY, or else the one that Intel's `onednn-cpu-gomp` wheel installs.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

from torch_dnnl_norm import Flags, PropKind

_ARGUMENTS = {
    **{"src": 1, "src_1": 2, "dst": 17, "mean": 49, "variance": 50, "scale": 51, "shift": 52},
    **{"workspace": 64, "diff_src": 129, "diff_src_1": 130, "diff_dst": 145},
    **{"diff_scale": 255, "diff_shift": 256},
}
_DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3, torch.int8: 5}
_BLOCKED_TAGS = {8: 102, 16: 78}  # nChw8c and nChw16c
_QUERY_KIND, _QUERY_WEIGHTS, _QUERY_WORKSPACE = 2, 131, 135
_UNIMPLEMENTED, _ELTWISE_RELU = 3, 0x20
PATH = Path(os.environ.get("DNNL_LIBRARY") or Path(sys.prefix, "lib", "libdnnl.so"))
MISSING = None if PATH.exists() else "oneDNN is absent: install onednn-cpu-gomp or set DNNL_LIBRARY"


class Unsupported(Exception):
    """oneDNN has no implementation of this problem on this CPU."""


class _Argument(ctypes.Structure):
    _fields_ = [("name", ctypes.c_int), ("memory", c_void_p)]


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(PATH))
    library.dnnl_primitive_desc_query_md.restype = c_void_p
    library.dnnl_memory_desc_get_size.restype = c_size_t
    library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    return library


def version() -> str:
    return ".".join(map(str, _library().dnnl_version().contents))


def _call(name: str, *args: object) -> None:
    status = getattr(_library(), f"dnnl_{name}")(*args)
    if status:
        raise (Unsupported if status == _UNIMPLEMENTED else RuntimeError)(f"{name}: {status}")


def _create(name: str, *args: object) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *args)
    return handle


@functools.cache
def _engine() -> c_void_p:
    return _create("engine_create", 1, c_size_t(0))


@functools.cache
def _stream() -> c_void_p:
    return _create("stream_create", _engine(), 1)


def blocked(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that oneDNN reads as its own blocked layout. Only for timing: it is not reordered."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    copy.lanes = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    return copy


def _describe(tensor: torch.Tensor) -> c_void_p:
    dims = c_int64 * 12
    common = tensor.dim(), dims(*tensor.shape), _DTYPES[tensor.dtype]
    if hasattr(tensor, "lanes"):
        return _create("memory_desc_create_with_tag", *common, _BLOCKED_TAGS[tensor.lanes])
    return _create("memory_desc_create_with_strides", *common, dims(*tensor.stride()))


def _size(memory_descriptor: c_void_p) -> int:
    return _library().dnnl_memory_desc_get_size(memory_descriptor) if memory_descriptor else 0


class Primitive:
    def __init__(self, kind: str, *args: object) -> None:
        self.descriptor = _create(f"{kind}_primitive_desc_create", _engine(), *args)
        self._handle = _create("primitive_create", self.descriptor)
        self._workspace = self._memory_descriptor(_QUERY_WORKSPACE)

    def _memory_descriptor(self, query: int) -> c_void_p:
        return c_void_p(_library().dnnl_primitive_desc_query_md(self.descriptor, query, 0))

    @property
    def kind(self) -> int:
        kind = ctypes.c_int()
        _call("primitive_desc_query", self.descriptor, _QUERY_KIND, 0, byref(kind))
        return kind.value

    @property
    def weights_bytes(self) -> int:
        return _size(self._memory_descriptor(_QUERY_WEIGHTS))

    def new_workspace(self) -> torch.Tensor | None:
        size = _size(self._workspace)
        return torch.zeros(size, dtype=torch.uint8) if size else None

    def bind(self, **tensors: torch.Tensor | None) -> Callable[[], None]:
        """A call that runs the primitive on these buffers, with no set-up left in it."""
        given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        arguments = (_Argument * len(given))()
        for argument, (name, tensor) in zip(arguments, given.items(), strict=True):
            layout = self._workspace if name == "workspace" else _describe(tensor)
            argument.name = _ARGUMENTS[name]
            argument.memory = _create(
                "memory_create", layout, _engine(), c_void_p(tensor.data_ptr())
            )

        def run(_keep_alive: object = given) -> None:
            _call("primitive_execute", self._handle, _stream(), len(arguments), arguments)
            _call("stream_wait", _stream())

        return run


def _relu_attribute(slope: float) -> c_void_p:
    post_ops, attribute = _create("post_ops_create"), _create("primitive_attr_create")
    _call("post_ops_append_eltwise", post_ops, _ELTWISE_RELU, c_float(slope), c_float(0))
    _call("primitive_attr_set_post_ops", attribute, post_ops)
    return attribute


def _hint(primitive: Primitive | None) -> c_void_p | None:
    return None if primitive is None else primitive.descriptor


def batch_norm_forward(
    kind: PropKind, x: torch.Tensor, eps: float, flags: int, relu_slope: float | None = None
) -> Primitive:
    attribute = None if relu_slope is None else _relu_attribute(relu_slope)
    arguments = int(kind), *[_describe(x)] * 2, c_float(eps), int(flags), attribute
    return Primitive("batch_normalization_forward", *arguments)


def batch_norm_backward(
    kind: PropKind, x: torch.Tensor, eps: float, flags: int, hint: Primitive | None
) -> Primitive:
    arguments = int(kind), *[_describe(x)] * 3, c_float(eps), int(flags), _hint(hint), None
    return Primitive("batch_normalization_backward", *arguments)


def has_group_norm() -> bool:
    """Releases from 3.3 on do."""
    name = "dnnl_group_normalization_forward_primitive_desc_create"
    return MISSING is None and hasattr(_library(), name)


def group_norm(x: torch.Tensor, groups: int, eps: float) -> tuple[Primitive, Primitive]:
    """Forward and backward, for training with a scale and a shift."""
    if not has_group_norm():
        raise Unsupported
    settings = c_int64(groups), c_float(eps), int(Flags.USE_SCALESHIFT)
    arguments = int(PropKind.FORWARD_TRAINING), *[_describe(x)] * 2, *settings, None
    forward = Primitive("group_normalization_forward", *arguments)
    arguments = int(PropKind.BACKWARD), *[_describe(x)] * 3, *settings, _hint(forward), None
    return forward, Primitive("group_normalization_backward", *arguments)


def lrn_forward(
    kind: PropKind, algorithm: int, x: torch.Tensor, size: int, *rest: float
) -> Primitive:
    """`rest` is alpha, beta and k."""
    window = c_int64(size), *map(c_float, rest)
    return Primitive("lrn_forward", int(kind), int(algorithm), *[_describe(x)] * 2, *window, None)


def lrn_backward(
    algorithm: int, x: torch.Tensor, size: int, *rest: float, hint: Primitive | None
) -> Primitive:
    window = c_int64(size), *map(c_float, rest)
    return Primitive(
        "lrn_backward", int(algorithm), *[_describe(x)] * 3, *window, _hint(hint), None
    )
