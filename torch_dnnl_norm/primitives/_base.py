"""What all primitives share: `allow_empty`, hints, and the descriptor queries."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._core.enums import PropKind
from ._memory import allocate

FORWARD_KINDS = (PropKind.FORWARD_TRAINING, PropKind.FORWARD_INFERENCE)
BACKWARD_KINDS = (PropKind.BACKWARD, PropKind.BACKWARD_DATA)


def checked_kind(prop_kind: int, allowed: tuple[PropKind, PropKind]) -> PropKind:
    if prop_kind not in allowed:
        names = " or ".join(kind.name for kind in allowed)
        raise ValueError(f"expected prop_kind to be {names}, but got {prop_kind!r}")
    return PropKind(prop_kind)


def query(name: str) -> Any:
    """A read-only property. It is None where it does not apply."""

    def get(self: "Primitive") -> Any:
        self._check_not_empty()
        value = self._queries.get(name)
        # A copy, so that the caller cannot change the primitive through it.
        return allocate(value, "meta") if isinstance(value, Tensor) else value

    return property(get)


class Primitive:
    prop_kind = query("prop_kind")
    epsilon = query("epsilon")
    flags = query("flags")
    algorithm = query("algorithm")
    local_size = query("local_size")
    alpha = query("alpha")
    beta = query("beta")
    k = query("k")
    src_desc = query("src")
    dst_desc = query("dst")
    weights_desc = query("weights")
    mean_desc = query("mean")
    variance_desc = query("variance")
    workspace_desc = query("workspace")
    diff_src_desc = query("diff_src")
    diff_dst_desc = query("diff_dst")
    diff_weights_desc = query("diff_weights")

    _queries: dict[str, Any]
    _failure: str | None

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

    def _check_hint(self, hint: Any, kind: type["Primitive"], *shared: str) -> None:
        """`hint` must be the training forward of this problem, with the same `shared` queries."""
        if not isinstance(hint, kind) or not hint or hint.prop_kind != PropKind.FORWARD_TRAINING:
            raise ValueError(
                f"expected hint to be a {kind.__name__} for FORWARD_TRAINING, but got {hint!r}"
            )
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
