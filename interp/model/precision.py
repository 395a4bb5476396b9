"""Arithmetic in another dtype than the one in which the weights are held.

The stream takes the arithmetic's dtype at the embedding, and each module widens its own weights as it uses them.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from interp.errors import InterpError, check_choice
from interp.model.attach import replaced, unwrapped, wrap
from interp.model.kernels import linear, widened_linear
from interp.model.projections import dequantised, is_adapted, is_quantised

DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
Forward = Callable[..., Any]

_KEY = "_interp_precision"
_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # kept apart, since a lock cannot be copied
_unrounded = threading.local()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_dtype(name: str, value: str | torch.dtype | None) -> torch.dtype | None:
    if value is None:
        return None
    given = dtype_name(value) if isinstance(value, torch.dtype) else value
    check_choice(name, given, DTYPES)
    return DTYPES[given]


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def check_compute(held: torch.dtype, compute: torch.dtype) -> None:
    if torch.promote_types(held, compute) != compute:
        raise InterpError(
            f"Weights held in {dtype_name(held)} do not fit arithmetic in {dtype_name(compute)}: "
            f"load with dtype='{dtype_name(compute)}' too, or use compute='{dtype_name(at_least_float32(held))}'."
        )


@contextmanager
def without_autocast() -> Iterator[None]:
    """For examining a model, where the rounding of a user's `torch.autocast` would pass for a fault."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


class Precision:
    """The arithmetic of one transformers model, which every `Model` around it shares."""

    def __init__(self) -> None:
        self.asked: torch.dtype | None = None
        self.held = self.compute = torch.float32
        self._examined = False

    @staticmethod
    def of(hf: nn.Module) -> "Precision":
        return vars(hf).setdefault(_KEY, Precision())

    @property
    def lock(self) -> Any:
        return _LOCKS.setdefault(self, threading.RLock())

    def apply(self, hf: Any, modules: Iterable[nn.Module], held: torch.dtype, compute: torch.dtype) -> None:
        """Make `modules`, which are those of `hf` and of its bridge, work in `compute`."""
        self.held, self.compute = held, compute
        plain = held == compute and held.itemsize >= 4
        unembedding = unwrapped(hf.get_output_embeddings())
        for module in modules:
            if _KEY not in vars(module) and (not plain or is_quantised(module)):
                vars(module)[_KEY] = self
                self._adapt(module, module is unembedding)
        if not plain and not self._examined:
            self._examined = True
            if any(map(_is_recurrent, hf.modules())):
                wrap(hf, self._with_wide_parameters)

    @contextmanager
    def surviving_patches(self, hf: nn.Module) -> Iterator[None]:
        """Have the next `apply` adapt again each module that is given another `forward` meanwhile, as Falcon's are."""
        forwards = {module: vars(module)["forward"] for module in hf.modules() if "forward" in vars(module)}
        yield
        for module, forward in forwards.items():
            if vars(module).get("forward") is not forward and module is not hf:
                vars(module).pop(_KEY, None)

    def _adapt(self, module: nn.Module, is_unembedding: bool) -> None:
        kind, kinds = type(module), {base.__name__ for base in type(module).__mro__}
        if kind in (nn.Linear, Conv1D) or kind.__name__ == "FalconLinear":
            wrap(module, self._linear, module, is_unembedding)
        elif is_quantised(module):
            wrap(module, self._quantised, module)
        elif is_adapted(module):
            wrap(module, self._with_wide_parameters)
        elif "AttentionBridge" in kinds:
            wrap(module, self._attention)
            if hasattr(kind, "_pre_output_projection") and (projection := module._modules.get("o")) is not None:
                wrap(module, _keep_unrounded, method="_pre_output_projection")
                wrap(projection, _take_unrounded)
        elif "EmbeddingBridge" in kinds:
            wrap(module, _without_cast, module)
        elif hasattr(kind, "_apply_weight_and_bias"):
            wrap(module, self._widening, module, method="_apply_weight_and_bias")
        elif _uses_weights_directly(module):
            wrap(module, self._widening, module)

    def _linear(self, module: Any, is_unembedding: bool, forward: Forward, x: Tensor) -> Tensor:
        weight = module.weight.T if type(module) is Conv1D else module.weight[:]  # a view: see `_WideParameters`
        return linear(x.to(at_least_float32(x.dtype)) if is_unembedding else x, weight, module.bias)

    def _quantised(self, module: Any, forward: Forward, x: Tensor) -> Tensor:
        if x.itemsize < 4:
            return forward(x)
        # The 8-bit kernel also rounds activations, in a way that depends on the rest of the batch.
        return widened_linear(x, lambda: dequantised(module), module.bias)

    def _attention(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.compute.itemsize >= 4:
            return forward(*args, **kwargs)
        with _Float32Scores():
            return forward(*args, **kwargs)

    def _with_wide_parameters(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.compute == self.held:
            return forward(*args, **kwargs)
        with _WideParameters(self.compute):
            return forward(*args, **kwargs)

    def _widening(self, module: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.compute == self.held:
            return forward(*args, **kwargs)
        has_experts = any(weight is not None and weight.ndim == 3 for weight in module._parameters.values())
        with ExitStack() as stack:
            if has_experts and hasattr(module, "config"):  # the grouped kernels want every expert in one dtype
                stack.enter_context(replaced(module.config, "_experts_implementation_internal", "eager"))
            if "scalar_embed_scale" in vars(module):  # Gemma's √d, whose buffer was rounded with the weights
                scale = torch.tensor(module.scalar_embed_scale, dtype=self.compute)
                stack.enter_context(replaced(module, "embed_scale", scale))
            stack.enter_context(_Widening(self.compute, by_slabs=has_experts))
            return forward(*args, **kwargs)


def _uses_weights_directly(module: nn.Module) -> bool:
    """True of norms, embeddings, routers, experts and recurrent mixers, the last of which a bridge may reimplement."""
    inner = unwrapped(module)
    if _is_recurrent(inner):
        return True
    return inner is module and any(weight is not None for weight in inner._parameters.values())


def _is_recurrent(module: nn.Module) -> bool:
    """Whether this mixes tokens by a convolution, as the layers of Mamba, LFM2 and Qwen3.5 do."""
    return any(isinstance(unwrapped(child), nn.Conv1d) for child in module._modules.values())


def _without_cast(bridge: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """TransformerLens casts embeddings to the dtype of their first parameter, if it finds one."""
    with replaced(bridge.original_component, "parameters", lambda recurse=True: iter(())):
        return forward(*args, **kwargs)


def _keep_unrounded(forward: Forward, z: Tensor) -> Tensor:
    """TransformerLens rounds the heads' outputs to the dtype of `W_O` between this call and the projection's."""
    _unrounded.z = out = forward(z)
    return out


def _take_unrounded(forward: Forward, z: Tensor) -> Tensor:
    kept = vars(_unrounded).pop("z", None)
    return forward(kept if kept is not None and kept.shape == z.shape and kept.dtype != z.dtype else z)


class _Widening(TorchFunctionMode):
    """Inside a norm, an embedding, a router or a set of experts, every narrow tensor behaves as a wide one."""

    def __init__(self, dtype: torch.dtype, *, by_slabs: bool) -> None:
        super().__init__()
        self.dtype, self.by_slabs = dtype, by_slabs

    def _is_narrow(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.itemsize < self.dtype.itemsize

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self.dtype if _asks_dtype(func) and self._is_narrow(args[0]) else func(*args)
        if name in ("__getitem__", "transpose", "size", "dim"):
            return func(*args, **kwargs)
        if name == "embedding":
            return func(*args, **kwargs).to(self.dtype)
        if self.by_slabs and name == "linear":
            return linear(*args, **kwargs)
        if self.by_slabs and name in ("matmul", "__matmul__") and args[1].ndim == 2:
            return linear(args[0], args[1].T)
        if self.by_slabs and name == "bmm":
            return torch.stack([linear(x, weight.T) for x, weight in zip(*args, strict=True)])
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(self.dtype) if self._is_narrow(x) else x, (args, kwargs))
        return func(*args, **kwargs)


class _WideParameters(TorchFunctionMode):
    """Mamba and PEFT cast an input to the dtype of the weight that it meets, so parameters claim the arithmetic's.

    A view of a parameter still gives its true dtype.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _asks_dtype(func) and isinstance(args[0], nn.Parameter) and args[0].is_floating_point():
            return self.dtype
        return func(*args, **(kwargs or {}))


def _asks_dtype(func: Any) -> bool:
    return getattr(func, "__name__", "") == "__get__" and getattr(func.__self__, "__name__", "") == "dtype"


class _Float32Scores(TorchFunctionMode):
    """Inside attention, q·k is taken in float32: half precision rounds it coarsely, and float16 overflows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and not kwargs and args[0].ndim == args[1].ndim == 4:
            left, right = args
            is_transposed_keys = right.stride(-2) == 1
            return func(left.float(), right.float()) if is_transposed_keys else func(left.to(right.dtype), right)
        return func(*args, **(kwargs or {}))


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """While a model is cast, keep the buffers that are no weights, such as rotary frequencies, from being rounded."""
    kept = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set and buffer is not None and buffer.dtype == torch.float32
    ]
    yield
    for module, name, buffer in kept:
        if (cast := module._buffers[name]) is not None and cast.itemsize < 4:
            module._buffers[name] = buffer.to(cast.device)
