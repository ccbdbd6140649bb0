"""What all primitives share: `allow_empty`, hints, post-ops and the queries."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NoReturn, TypeVar, cast

from torch import Tensor

from .._core.checks import real
from .._core.enums import Algorithm, Flags, PrimitiveKind, PropKind
from .._core.library import info
from ._memory import allocate

T = TypeVar("T")

FORWARD_KINDS = (PropKind.FORWARD_TRAINING, PropKind.FORWARD_INFERENCE)
BACKWARD_KINDS = (PropKind.BACKWARD, PropKind.BACKWARD_DATA)


def checked_kind(prop_kind: int, allowed: tuple[PropKind, PropKind]) -> PropKind:
    if prop_kind not in allowed:
        names = " or ".join(kind.name for kind in allowed)
        raise ValueError(f"expected prop_kind to be {names}, but got {prop_kind!r}")
    return PropKind(prop_kind)


@dataclass(frozen=True)
class Relu:
    """The ReLU post-op. With a slope it is a leaky ReLU, for inference only."""

    negative_slope: float = 0.0

    def __post_init__(self) -> None:
        real("negative_slope", self.negative_slope)


class Query(Generic[T]):
    """A read-only attribute of a primitive. It is None where it does not apply."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, primitive: "Primitive | None", owner: type | None = None) -> T:
        if primitive is None:
            return cast(T, self)
        primitive._check_not_empty()
        value = primitive._queries.get(self.name)
        # A copy, so that the caller cannot change the primitive through it.
        return cast(T, allocate(value, "meta") if isinstance(value, Tensor) else value)

    def __set__(self, primitive: "Primitive", value: T) -> NoReturn:
        raise AttributeError(f"a primitive's {self.name} is fixed when it is created")


class Primitive:
    prop_kind = Query[PropKind]("prop_kind")
    epsilon = Query[float | None]("epsilon")
    flags = Query[Flags | None]("flags")
    algorithm = Query[Algorithm | None]("algorithm")
    local_size = Query[int | None]("local_size")
    alpha = Query[float | None]("alpha")
    beta = Query[float | None]("beta")
    k = Query[float | None]("k")
    src_desc = Query[Tensor]("src")
    dst_desc = Query[Tensor | None]("dst")
    weights_desc = Query[Tensor | None]("weights")
    mean_desc = Query[Tensor | None]("mean")
    variance_desc = Query[Tensor | None]("variance")
    workspace_desc = Query[Tensor | None]("workspace")
    diff_src_desc = Query[Tensor | None]("diff_src")
    diff_dst_desc = Query[Tensor | None]("diff_dst")
    diff_weights_desc = Query[Tensor | None]("diff_weights")

    _kind: ClassVar[PrimitiveKind]
    _queries: dict[str, Any]  # Each Query states the type of its entry.
    _failure: str | None
    _device_type = "cpu"  # Pickles of 0.1.0 have none of their own.

    @property
    def kind(self) -> PrimitiveKind:
        self._check_not_empty()
        return self._kind

    @property
    def post_ops(self) -> tuple[Relu, ...]:
        self._check_not_empty()
        return self._queries.get("post_ops", ())

    @property
    def impl_info(self) -> str:
        """Names the kernels for the `src` descriptor's device. A meta tensor counts as the CPU."""
        self._check_not_empty()
        if self._device_type in ("cpu", "meta"):
            return f"dnnl_norm:cpu:{info().cpu_isa}"
        if self._device_type == "cuda" and info().cuda:
            return "dnnl_norm:cuda"
        return f"unimplemented:{self._device_type}"

    @property
    def scale_shift_desc(self) -> Tensor | None:
        """Scale and shift as one (2, C) tensor, if the flags have both."""
        return self._packed(self.weights_desc)

    @property
    def diff_scale_shift_desc(self) -> Tensor | None:
        return self._packed(self.diff_weights_desc)

    def _packed(self, vector: Tensor | None) -> Tensor | None:
        if vector is None or Flags.USE_SCALESHIFT not in self._queries["flags"]:
            return None
        return vector.new_empty(2, len(vector))

    def __bool__(self) -> bool:
        return self._failure is None

    def __repr__(self) -> str:
        if not self:
            return f"{type(self).__name__}(empty: {self._failure})"
        src = self._queries["src"]
        settings = (f"{k}={v!r}" for k, v in self._queries.items() if isinstance(v, int | float))
        return f"{type(self).__name__}({src.dtype}{list(src.shape)}, {', '.join(settings)})"

    @contextlib.contextmanager
    def _creating(self, allow_empty: bool) -> Iterator[dict[str, Any]]:
        """Yields the queries to fill in. With `allow_empty`, an error leaves it empty."""
        self._queries, self._failure = {}, None
        try:
            yield self._queries
        except (ValueError, NotImplementedError) as error:
            if not allow_empty:
                raise
            self._failure = str(error)

    def _check_not_empty(self) -> None:
        if not self:
            raise ValueError(f"this {type(self).__name__} is empty: {self._failure}")

    def _check_hint(self, hint: "Primitive | None", kind: type["Primitive"], *shared: str) -> None:
        """A `hint` must be a forward of this problem, with the same `shared` queries."""
        if hint is None:
            return
        if not isinstance(hint, kind) or not hint:
            raise ValueError(f"expected hint to be a {kind.__name__} or None, but got {hint!r}")
        ours, theirs = self._queries, hint._queries
        pairs = {name: (ours[name], theirs[name]) for name in shared}
        pairs["shape"] = ours["src"].shape, theirs["src"].shape
        pairs["dtype"] = ours["src"].dtype, theirs["src"].dtype
        for name, (expected, got) in pairs.items():
            if expected != got:
                raise ValueError(
                    f"hint is for another problem: expected its {name} to be {expected!r}, "
                    f"but got {got!r}"
                )
