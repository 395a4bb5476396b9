"""TransformerLens's switches that project each head on its own, such as `use_attn_result`.

With one on, it multiplies by a projection's `.weight` and no longer calls the projection. That would leave out an
adapter, and round the activations to the dtype of the weights.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from interp.model.attach import replaced, unwrapped, wrap
from interp.model.precision import Precision
from interp.model.projections import is_measured, is_quantised, weight_and_bias

_PROJECTIONS = {"use_attn_result": "o", "use_split_qkv_input": "qkv", "use_attn_in": "qkv"}
_KEY = "_interp_by_head"


def follow_switches(tl: Any, precision: Precision) -> None:
    """From now on, while a switch is on, attention finds the matrices that its projections really apply."""
    for block in tl.blocks:
        attention = getattr(block, "attn", None)
        if attention is None or not hasattr(type(attention), "_compute_per_head_result") or _KEY in vars(attention):
            continue
        projections = [unwrapped(attention._modules[name]) for name in "qkvo" if name in attention._modules]
        if precision.held.itemsize < 4 or any(map(_hides_its_matrix, projections)):
            vars(attention)[_KEY] = True
            wrap(attention, _with_plain_projections, attention, precision)


def _hides_its_matrix(projection: Any) -> bool:
    is_offloaded = any(weight.is_meta for weight in projection.parameters())
    return is_offloaded or is_measured(projection) or is_quantised(projection)


def _with_plain_projections(
    attention: Any, precision: Precision, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    names = {name for switch, names in _PROJECTIONS.items() if getattr(attention.config, switch, 0) for name in names}
    if not names:
        return forward(*args, **kwargs)
    with ExitStack() as stack:
        for name in names & attention._modules.keys():
            bridge = attention._modules[name]
            if precision.compute == precision.held and not _hides_its_matrix(unwrapped(bridge)):
                continue  # its own weight will do, and gets its gradient
            weight, bias = weight_and_bias(bridge, precision.compute)
            plain = _Plain(weight.to(precision.compute), None if bias is None else bias.to(precision.compute))
            stack.enter_context(replaced(bridge, "_modules", bridge._modules | {"_original_component": plain}))
        return forward(*args, **kwargs)


class _Plain(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)
