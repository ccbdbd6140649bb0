"""Every private name of torch's that the package uses.

Each is looked up on first use, so a torch that lacks one loses only the feature that needs it.
"""

import contextlib
import functools
import inspect
import pkgutil
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., Any])

Overload: TypeAlias = torch._ops.OpOverload[..., Any]  # Such as `torch.ops.aten.add.Tensor`.

DYNAMO = "torch._dynamo"

# Our name for each, where it lives, and the feature that needs it.
_NAMES = {
    "are_transforms_active": ("torch._C:_are_functorch_transforms_active", "choosing the kernels"),
    "tracing_state": ("torch._C:_get_tracing_state", "choosing the kernels"),
    "StopRecomputation": ("torch.utils.checkpoint:_StopRecomputationError", "checkpointing"),
    "suggest_memory_format": ("torch._prims_common:suggest_memory_format", "convert"),
    "without_dispatch_modes": ("torch.utils._python_dispatch:_disable_current_modes", "convert"),
    "nn_builtins": ("torch._C:_nn", "convert"),
    "dispatch_modes": ("torch._C:_len_torch_dispatch_stack", "convert"),
    "without_function_modes": ("torch._C:DisableTorchFunction", "convert"),
    "calls_subclasses": ("torch._C:_is_torch_function_enabled", "convert"),
    "function_modes": ("torch.overrides:_get_current_function_mode_stack", "convert"),
    "DefaultDeviceMode": ("torch.utils._device:DeviceContext", "convert"),
    "innermost_saved_hooks": ("torch._C:_autograd._top_saved_tensors_default_hooks", "recompute"),
    "allows_saved_hooks": ("torch._C:_autograd._saved_tensors_hooks_is_enabled", "recompute"),
    "current_backward_pass": ("torch._C:_current_graph_task_id", "recompute and guards"),
    "after_backward": ("torch.autograd:Variable._execution_engine.queue_callback", "recompute"),
    "keeps_graph": ("torch._C:_autograd._get_current_graph_task_keep_graph", "SyncBatchNorm"),
    "is_dense": ("torch:ops.aten.is_non_overlapping_and_dense.default", "recompute"),
    "aot_config": ("torch._functorch.config", "recompute"),
    "tracing_context": ("torch._guards:TracingContext.try_get", "recompute"),
    "is_profiling": ("torch._C:_autograd._profiler_enabled", "benchmark"),
    "traceable_assert": ("torch:_assert", "torch.fx"),
    "assert_async": ("torch:_assert_async", "SyncBatchNorm"),
    "distributed_world": ("torch.distributed.distributed_c10d:_world", "SyncBatchNorm"),
    "process_group_named": (
        "torch.distributed.distributed_c10d:_resolve_process_group",
        "SyncBatchNorm",
    ),
    "functional_collectives": ("torch:ops._c10d_functional", "SyncBatchNorm"),
    "FakeTensor": ("torch._subclasses:FakeTensor", "the compile backend"),
    "Inductor": ("torch:_TorchCompileInductorWrapper", "the compile backend"),
    "inductor_config": ("torch._inductor.config", "the compile backend"),
}
OUTPUT_GRAPH = "torch._dynamo.output_graph"
BACKEND_REGISTRY = "torch._dynamo.backends.registry"
INDUCTOR_EXTENSIONS = "torch._inductor.codegen.common"


def _missing(name: str, feature: str) -> RuntimeError:
    return RuntimeError(
        f"torch_dnnl_norm needs {name} for {feature}, but torch {torch.__version__} lacks it"
    )


def _find(path: str, feature: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _missing(path.replace(":", "."), feature) from error


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    globals()[name] = found = _find(*_NAMES[name])
    return found


if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
    from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNormBase
else:
    BatchNormBase, InstanceNormBase = nn.BatchNorm1d.__base__, nn.InstanceNorm1d.__base__


def never_compiled_alone(function: _Function, nor_callees: bool = True) -> _Function:
    """Dynamo starts no graph in `function`. It may still trace into it."""
    frames = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if nor_callees else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def constant_when_traced(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return never_compiled_alone(function)  # After a graph break, it has nothing to compile.


def check_input_rank(layer: BatchNormBase | InstanceNormBase, input: Tensor) -> None:
    layer._check_input_dim(input)


CHECK_RANK = "_check_input_dim"
# The module of the wrappers through which F.max_pool2d and its like pick a function by a flag.
DISPATCHED_ON_A_FLAG = "torch._jit_internal"


def unbatched_rank(layer: InstanceNormBase) -> int:
    return layer._get_no_batch_dim()


# What stock InstanceNorm's forward calls, and a subclass may override.
INSTANCE_NORM_STEPS = "_apply_instance_norm", "_handle_no_batch_input"


CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"
COMPILED_CALL = "_compiled_call_impl"
_EVERYWHERE = nn.modules.module
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
GLOBAL_HOOKS = tuple(getattr(_EVERYWHERE, f"_global{name}") for name in HOOKS)


def is_hooked(module: nn.Module) -> bool:
    """Whether stock's call of `module` does more than run its forward."""
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or module._compiled_call_impl is not None
            or _EVERYWHERE._global_forward_hooks
            or _EVERYWHERE._global_forward_pre_hooks
            or _EVERYWHERE._global_backward_hooks
            or _EVERYWHERE._global_backward_pre_hooks
        )
    except AttributeError as error:
        raise _missing(str(error.name), "convert") from error


@never_compiled_alone
def has_old_style_hooks(module: nn.Module) -> bool:
    """Whether `register_backward_hook` has put one on it. That sees its last autograd node."""
    is_hooked = module._backward_hooks or _EVERYWHERE._global_backward_hooks
    return bool(is_hooked and module._get_backward_hooks()[1])


def call_methods(cls: type[nn.Module]) -> tuple[object, object]:
    """What calling an instance goes through."""
    return cls.__call__, cls._call_impl


BUFFERS, CHILDREN = "_buffers", "_modules"
TABLES = "_parameters", BUFFERS, CHILDREN  # Where `__getattr__` looks, in order.
CONVOLVE = "_conv_forward"


def checkpoint_of(pack: Any) -> tuple[Any, bool] | None:
    """If `pack` is the hook of a checkpoint: that checkpoint, and whether this is its rerun."""
    pack = inspect.unwrap(pack)
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, False
    return (cells["target_frame_ref"].cell_contents(), True) if "gid" in cells else None


def compile_backend_of(module: nn.Module) -> object:
    """The backend of ``torch.compile(module)``, or of ``module.compile()``, or None."""
    found: Any = vars(module).get("dynamo_ctx")
    if found is None and (call := module._compiled_call_impl) is not None:
        found = inspect.getclosurevars(call).nonlocals.get("self")
    found = getattr(found, "callback", None)
    while hasattr(found, "_torchdynamo_orig_backend"):
        found = found._torchdynamo_orig_backend
    return getattr(found, "compiler_name", None)


def unversioned(tensor: Tensor) -> Tensor:
    """An alias through which autograd sees no write. Unlike `.data`, any tracer takes it."""
    return torch.ops.aten._unsafe_view.default(tensor, list(tensor.shape))


def replace_buffers(module: nn.Module, replace: Callable[[Any], Any]) -> None:
    """Gives `module` a new dictionary of buffers, and leaves the old one as it was."""
    vars(module)[BUFFERS] = {name: replace(each) for name, each in vars(module)[BUFFERS].items()}


def shares_memory(tensor: Tensor, buffer: Tensor) -> bool:
    """True, too, for a tensor whose memory cannot be told, such as a sparse one."""
    if tensor.layout is not torch.strided:
        return True
    if torch.compiler.is_dynamo_compiling():  # It cannot trace storages.
        return tensor is buffer or tensor._base is buffer
    return torch._C._is_alias_of(tensor, buffer)  # type: ignore[attr-defined]


def base_of(tensor: Tensor) -> Tensor:
    """What `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


# The calls in Dynamo's graph that give a tensor other memory. All but the first are `x.data = y`.
STORAGE_SETTERS = "set_", "set_data", "_set_data", "shallow_copy_data_"


def argument_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def only_calls_other_operators(overload: Overload) -> bool:
    """Whether autograd, on the CPU and on CUDA, sees only the operators that it is written in."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    return has_kernel("CompositeImplicitAutograd") and not (has_kernel("CPU") or has_kernel("CUDA"))


def declared_writes(overload: Overload) -> list[str]:
    """The names of the arguments that its schema says it writes to."""
    arguments = overload._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def around_each_backend_call(
    output_graph: types.ModuleType,
    context: Callable[[], contextlib.AbstractContextManager[object]],
    guarded: Callable[[], object],
) -> None:
    """Has Dynamo compile each graph that records gradients within `context()`.

    Dynamo then reuses that graph only while `guarded()` gives the same constant. `guarded` must be
    a global of its module. Dynamo has no hook that can add a guard, so this wraps its method.
    """
    call_backend = getattr(output_graph.OutputGraph, "call_user_compiler", None)
    if call_backend is None:
        return  # Compiled code then keeps what stock keeps.

    @functools.wraps(call_backend)
    def call_within_context(output: Any, *args: Any, **kwargs: Any) -> Any:
        if output.export or not torch.is_grad_enabled():
            return call_backend(output, *args, **kwargs)
        sources, guards = torch._dynamo.source, torch._dynamo.guards
        module = output.root_tx.import_source(guarded.__module__)
        result = sources.CallFunctionNoArgsSource(sources.AttrSource(module, guarded.__name__))
        guards.install_guard(result.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
        with context():
            return call_backend(output, *args, **kwargs)

    output_graph.OutputGraph.call_user_compiler = call_within_context


class ProfiledCall(NamedTuple):
    name: str
    shapes: list[list[int]]  # Of its tensor arguments.


class Allocation(NamedTuple):
    time: int  # In nanoseconds, as the profiler counts them.
    address: int
    size: int  # Negative for a release.
    callers: list[ProfiledCall]  # From the outermost one in.


def profiled_allocations(profile: Any) -> list[Allocation]:
    """What a finished profiler saw the allocators do, in order."""
    kinds, found = torch._C._profiler._EventType, []
    pending: list[tuple[Any, list[ProfiledCall]]]
    pending = [(event, []) for event in profile.kineto_results.experimental_event_tree()]
    while pending:
        event, callers = pending.pop()
        if event.tag == kinds.Allocation:
            fields = event.extra_fields
            found.append(Allocation(event.start_time_ns, fields.ptr, fields.alloc_size, callers))
        elif event.tag == kinds.TorchOp:
            shapes = [each.sizes for each in event.extra_fields.inputs if hasattr(each, "sizes")]
            callers = [*callers, ProfiledCall(event.name, shapes)]
        pending += [(child, callers) for child in event.children]
    return sorted(found, key=lambda allocation: allocation.time)


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


def lists_backend(registry: object, name: str) -> bool:
    """Unlike ``list_backends()``, it imports nothing, so it may run while Dynamo is loading."""
    return name in getattr(registry, "_BACKENDS", ())


def add_to_cache_keys(extensions: object, name: str, version: str) -> None:
    """AOTAutograd and Inductor hash each extension's settings. Their own are kept per thread."""
    settings = types.SimpleNamespace(save_config_portable=lambda **_: {"version": version})
    getattr(extensions, "custom_backend_codegen_configs", {})[name] = settings


def never_traced(function: _Function) -> _Function:
    """``torch.compiler.disable``, but it imports Dynamo only when `function` is called."""
    if hasattr(torch, "_disable_dynamo"):
        return torch._disable_dynamo(function)  # type: ignore[return-value]
    missing = functools.wraps(function)(lambda *_: _find("torch:_disable_dynamo", "recompute"))
    return missing  # type: ignore[return-value]
