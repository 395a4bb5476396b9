"""Faster float32 matrix products on CPUs with AVX-512.

torch multiplies through MKL, which leaves AVX-512 unused on AMD processors. The oneDNN library that also ships with
torch uses it on any processor; with AVX2 alone it gains nothing. Both round in float32, so results differ only as they
do between batch sizes. `torch.backends.mkldnn.enabled = False` turns this off.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from interp.model.attach import replaced


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, through oneDNN where that applies."""
    if _applies(weight) and x.dtype == weight.dtype and not torch.is_grad_enabled() and x.numel():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def linear_modules(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if type(module) in (nn.Linear, Conv1D)]


@contextmanager
def fast_products(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Send these `linear_modules` through `linear`."""

    def forward_of(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return lambda x: linear(x, weight, bias)

    with ExitStack() as stack:
        for module in modules:
            if "forward" not in vars(module):
                weight, bias = module.get_parameter("weight"), getattr(module, "bias", None)
                if _applies(weight):
                    forward = forward_of(weight.T if type(module) is Conv1D else weight, bias)
                    stack.enter_context(replaced(module, "forward", forward))
        yield


_AVAILABLE = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _applies(weight: Tensor) -> bool:
    # For a slice of a larger matrix, such as GPT-2's split QKV, oneDNN has only a loop that is 1,000 times slower.
    dense = weight.is_contiguous() or weight.T.is_contiguous()
    return (
        dense and _AVAILABLE and weight.is_cpu and weight.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)
    )
