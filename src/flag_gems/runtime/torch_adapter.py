"""Every private name of torch's that flag_gems uses. Dynamo's tracer has its own adapter, fusion/dynamo.py.

Each is bound once, so using it costs no more than using torch's. Where a release lacks one, the feature that
needs it is listed in `unavailable`, and `enable()` turns that off with one warning.
"""

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.utils import checkpoint

# PyTorch documents these as the way to extend it, so they have no stand-ins.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

DispatchKey = torch._C.DispatchKey
OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")

# Features, as they complete the sentence "flag_gems turns off ...".
KERNELS = "all of its kernels"
OVERRIDES = "its ATen overrides"
FUSION = "layer fusion"
BETWEEN_STEPS = "tuning and unregistering between steps"
TENSOR_GUARDS = "its fast path for repeated calls"

needed_by: dict[str, str] = {}
"""From each private name to its feature."""
unavailable: dict[str, str] = {}
"""From each feature that lacks a name to the cause."""


def why_unavailable(feature: str) -> str | None:
    return unavailable.get(KERNELS) or unavailable.get(feature)


def _optional(path: str, default: Any = None) -> Any:
    """For a name that we can do without. A path is `module:attribute.attribute`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return default


def _needed(path: str, feature: str, stand_in: Any = None) -> Any:
    """A `stand_in` is for a name that is used even while its feature is off. The default one raises."""
    needed_by[path] = feature
    if (found := _optional(path)) is not None:
        return found
    cause = f"torch {torch.__version__} has no {path.replace(':', '.')}"
    unavailable.setdefault(feature, cause)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"flag_gems cannot do this, because {cause}")

    return refuse if stand_in is None else stand_in


def _false(*args: Any) -> bool:
    return False


class _NoInstances:
    """Stands in for a class."""


# Which of PyTorch's subsystems are watching a call.

dispatch_mode_count = _needed("torch._C:_len_torch_dispatch_stack", KERNELS, _false)
is_jit_tracing = _needed("torch._C:_is_tracing", KERNELS, _false)
jit_tracing_state = _needed("torch._C:_get_tracing_state", KERNELS, _false)
is_forward_grad_enabled = _needed("torch._C:_is_fwd_grad_enabled", KERNELS, _false)
is_any_autocast_enabled = _optional("torch._C:_is_any_autocast_enabled", lambda: True)
any_requires_grad = _optional("torch._C:_any_requires_grad")
disable_autocast = _needed("torch._C:_DisableAutocast", KERNELS)
FakeTensor = _needed("torch._subclasses.fake_tensor:FakeTensor", KERNELS, _NoInstances)
FunctionalTensor = _needed("torch._subclasses.functional_tensor:FunctionalTensor", KERNELS, _NoInstances)
is_fake = _needed("torch._subclasses.fake_tensor:is_fake", KERNELS, _false)
is_legacy_batched = _needed("torch._C:_functorch.is_legacy_batchedtensor", KERNELS, _false)
_has_func_transforms = _needed("torch._C:_are_functorch_transforms_active", KERNELS)
_needed("torch.autograd.forward_ad:_current_level", KERNELS)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is active, or this torch does not let us tell."""
    return _is_blind or _has_func_transforms() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """`is_transformed`, or under a dispatch mode or `torch.jit.trace`. One call, since every op asks."""
    return (
        _is_blind
        or dispatch_mode_count()
        or _has_func_transforms()
        or is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def is_exporting() -> bool:
    # Older releases keep this flag, and their Dynamo takes the function to be true whenever it traces.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return (torch.compiler.is_exporting() if flag is None else flag) or bool(jit_tracing_state())


# Settings that a plan depends on. The public getters give the same, more slowly.

is_deterministic = _optional(
    "torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
is_flash_sdp_enabled = _optional("torch._C:_get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
is_efficient_sdp_enabled = _optional(
    "torch._C:_get_mem_efficient_sdp_enabled", torch.backends.cuda.mem_efficient_sdp_enabled
)

if _fp32_precision := _optional("torch._C:_get_fp32_precision_getter"):
    # The older getter raises once a script has used the newer setter.
    def uses_tf32() -> bool:
        return _fp32_precision("cuda", "matmul") == "tf32"
else:
    uses_tf32 = _optional("torch._C:_get_cublas_allow_tf32", lambda: torch.backends.cuda.matmul.allow_tf32)

# As in the code that torch.compile generates: these skip argument parsing and the dispatcher.

cuda_current_device = _optional("torch._C:_cuda_getDevice")
cuda_empty_strided = _optional("torch._C:_dynamo.guards._empty_strided_cuda")
storage_id = _optional("torch._C:_storage_id", torch.Tensor.untyped_storage)
"""Equal for tensors that share a storage. It spares making a Python object of each."""
TensorGuards = _needed("torch._C:_dynamo.guards.TensorGuards", TENSOR_GUARDS)

# ATen's conventions.

suggest_memory_format = _needed("torch._prims_common:suggest_memory_format", KERNELS)
warn_if_resized = _needed("torch._prims_common.wrappers:_resize_output_check", KERNELS)

# The dispatcher. Ops are named "aten::mm.out" here, and keys "CUDA".

all_op_names = _needed("torch._C:_dispatch_get_all_op_names", OVERRIDES, list)
schemas_named = _needed("torch._C:_jit_get_schemas_for_operator", KERNELS, lambda name: [])
has_kernel = _needed("torch._C:_dispatch_has_kernel", KERNELS, lambda name: True)
has_kernel_for_key = _needed("torch._C:_dispatch_has_kernel_for_dispatch_key", OVERRIDES, _false)
has_computed_kernel = _needed("torch._C:_dispatch_has_computed_kernel_for_dispatch_key", OVERRIDES)
parse_dispatch_key = _needed("torch._C:_parse_dispatch_key", OVERRIDES, lambda key: None)
DispatchKeySet = _needed("torch._C:DispatchKeySet", OVERRIDES)
dispatch_library = _needed("torch._C:_dispatch_library", OVERRIDES)
disable_torch_function = _needed("torch._C:DisableTorchFunction", OVERRIDES)
python_kernels = _needed("torch.library:_impls", OVERRIDES, frozenset())
"""What `torch.library` has registered, as "aten/mm/CUDA"."""
_needed("torch:ops.aten.mm.default._op_dk", KERNELS)
_needed("torch:ops.aten.mm.default._dispatch_cache", OVERRIDES)


def kernel_at(overload: Any, key: Any) -> Callable[..., Any]:
    """Calls the overload's kernel for one `DispatchKey`."""
    return functools.partial(overload._op_dk, key)


def clear_dispatch_cache(overload: Any) -> None:
    """The Python dispatcher's, which torch.compile uses."""
    overload._dispatch_cache.clear()


# Autograd and optimizers.

current_graph_task = _needed("torch._C:_current_graph_task_id", KERNELS)
"""-1 outside a backward pass."""
optimizer_post_hooks = _needed("torch.optim.optimizer:_global_optimizer_post_hooks", BETWEEN_STEPS, {})
CHECKPOINTED_FUNCTIONS = (
    (
        _needed("torch.utils.checkpoint:CheckpointFunction._backward_cls", KERNELS, _NoInstances),
        "run_function",
    ),
    (_needed("torch.utils.checkpoint:_CheckpointFrame", KERNELS, _NoInstances), "recompute_fn"),
)
"""For each kind of checkpoint, the class and the attribute that keep the function to run again."""

# Modes.

dispatch_modes = _needed("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", FUSION, list)
FakeTensorMode = _needed("torch._subclasses.fake_tensor:FakeTensorMode", FUSION)
disable_dispatch_modes = _needed(
    "torch.utils._python_dispatch:_disable_current_modes", KERNELS, contextlib.nullcontext
)

function_modes = _needed("torch.overrides:_get_current_function_mode_stack", FUSION, list)
function_mode_count = _needed("torch._C:_len_torch_function_stack", FUSION, _false)

# Modules, tensor subclasses, and what a captured graph may call.

module_call = _needed("torch.nn:Module._wrapped_call_impl", FUSION)
module_registration_hooks = _needed("torch.nn.modules.module:_global_module_registration_hooks", FUSION, {})
make_wrapper_subclass = _needed("torch:Tensor._make_wrapper_subclass", FUSION)
return_and_correct_aliasing = _needed("torch.utils._python_dispatch:return_and_correct_aliasing", FUSION)
disabled_torch_function = _needed("torch._C:_disabled_torch_function_impl", FUSION)
disable_subclass_torch_function = _needed("torch._C:DisableTorchFunctionSubclass", FUSION)
HigherOrderOperator = _needed("torch._ops:HigherOrderOperator", FUSION, _NoInstances)
set_grad_enabled = _needed("torch._C:_set_grad_enabled", FUSION)
enter_autocast = _needed("torch.amp.autocast_mode:_enter_autocast", FUSION)
exit_autocast = _needed("torch.amp.autocast_mode:_exit_autocast", FUSION)
native_gelu = _needed("torch._C:_nn.gelu", FUSION)
_storage_use_count = _optional("torch._C:_storage_Use_Count")


def is_only_user_of_its_storage(x: torch.Tensor) -> bool:
    """False too if this torch cannot say. The storage's Python object counts as one user."""
    return _storage_use_count is not None and _storage_use_count(x.untyped_storage()._cdata) == 2


def schemas_of(op: Any) -> list[Any]:
    """Of an overload, or of all those in a packet."""
    return [op._schema] if isinstance(op, OpOverload) else list(op._schemas.values())


def checkpoint_hook() -> Any:
    """The class of the scope around a non-reentrant checkpoint's forward pass."""
    return checkpoint._checkpoint_hook


def set_checkpoint_hook(hook: type) -> None:
    checkpoint._checkpoint_hook = hook  # type: ignore[misc, assignment]


# For code that runs only once Dynamo is imported.


def graph_break() -> None:
    torch._dynamo.graph_break()


def mark_dynamic(x: torch.Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(x, dim)


# Dynamo's frame evaluation, which can be reached without the seconds that importing Dynamo takes.

_FrameAction = _needed("torch._C:_dynamo.eval_frame._FrameAction", KERNELS)
_FrameStrategy = _needed("torch._C:_dynamo.eval_frame._FrameExecStrategy", KERNELS)
_set_strategy = _needed("torch._C:_dynamo.eval_frame.set_code_exec_strategy", KERNELS)
frame_hook = _needed("torch._C:_dynamo.eval_frame.get_eval_frame_callback", FUSION, _false)
"""None unless the script's own `torch.compile` is running."""


def skip_in_dynamo(code: Any, recursively: bool) -> None:
    if not _is_blind:
        callees = _FrameAction.SKIP if recursively else _FrameAction.DEFAULT
        _set_strategy(code, _FrameStrategy(_FrameAction.SKIP, callees))


def mark_constant(function: Callable[..., Any]) -> None:
    """As `torch.compiler.assume_constant_result`."""
    vars(function)["_dynamo_marked_constant"] = True


_is_blind = KERNELS in unavailable

# Replay, which only a CUDA build can do. It asks `missing_for_replay` when it is turned on.

missing_for_replay: list[str] = []


def _for_replay(name: str, module: str = "torch._C") -> Any:
    if (found := _optional(f"{module}:{name}")) is None:
        missing_for_replay.append(f"{module}.{name}")
    return found


storage_at = _for_replay("_construct_storage_from_data_pointer")
backward_keeps_graph = _for_replay("_autograd._get_current_graph_task_keep_graph")
top_saved_tensors_hooks = _for_replay("_autograd._top_saved_tensors_default_hooks")
_excluding_keys = _for_replay("_ExcludeDispatchKeyGuard")
_without_transforms = _for_replay("temporarily_clear_interpreter_stack", "torch._functorch.pyfunctorch")
cuda_watch_out_of_memory = _for_replay("_cuda_attach_out_of_memory_observer")
cuda_stop_allocating_to_pool = _for_replay("_cuda_endAllocateToPool")
cuda_raw_stream = _for_replay("_cuda_getCurrentRawStream")
version_of: Callable[[Any], int] = operator.attrgetter("_version")


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """Of either kind. Both forbid random draws."""
    with _excluding_keys(DispatchKeySet(parse_dispatch_key("VmapMode"))), _without_transforms():
        yield
