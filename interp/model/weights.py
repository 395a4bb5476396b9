"""Weights in one layout for every architecture, a layer at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from transformers.activations import ACT2FN

from interp.errors import UnsupportedError
from interp.model.attach import unwrapped
from interp.model.precision import Precision
from interp.model.projections import is_measured, is_quantised, weight_and_bias
from interp.model.sites import hook_name

Norm = Literal["before_attention", "after_attention", "before_mlp", "after_mlp"]
_NORMS = {"before_attention": "ln1", "after_attention": "ln1_post", "before_mlp": "ln2", "after_mlp": "ln2_post"}


@dataclass(frozen=True)
class HeadWeights:
    """One layer's attention weights, all indexed by query head. No norm is folded in, and a missing bias is zeros.

    `kv_head` maps each head to the key-value head that it shares. `in_gain` is the gain of the norm before attention,
    and `out_gain` that of the norm after it (Gemma 2 and 3); each is ones where there is no such norm.
    """

    W_Q: Float[Tensor, "head d_model d_head"]
    W_K: Float[Tensor, "head d_model d_head"]
    W_V: Float[Tensor, "head d_model d_head"]
    W_O: Float[Tensor, "head d_head d_model"]
    b_Q: Float[Tensor, "head d_head"]
    b_K: Float[Tensor, "head d_head"]
    b_V: Float[Tensor, "head d_head"]
    b_O: Float[Tensor, " d_model"]
    kv_head: Int[Tensor, " head"]
    in_gain: Float[Tensor, " d_model"]
    out_gain: Float[Tensor, " d_model"]


class Weights:
    """Reads weights off the blocks of a TransformerLens model, which `tl.W_V` and its kin would copy whole."""

    def __init__(self, tl: Any, points: Mapping[str, Any], precision: Precision) -> None:
        self.tl, self.points, self.precision = tl, points, precision

    @property
    def eps(self) -> float:
        return float(self.tl.cfg.eps)

    @property
    def is_raw(self) -> bool:
        """Whether the transformers model's own modules hold the weights, and none has been folded."""
        return hasattr(self.tl, "original_model") and not getattr(self.tl, "compatibility_mode", False)

    def embeddings(self, ids: Int[Tensor, "..."]) -> Float[Tensor, "... d_model"]:
        """What the embedding module gives, with any adapter or scale of its own, and past any hooks on it."""
        if not self.is_raw:
            table = self.tl.W_E.detach()
            return table[ids.to(table.device)]
        with self.precision.lock, torch.no_grad():
            module = unwrapped(self.tl.original_model.get_input_embeddings())
            return module.forward(ids).to(self.precision.compute)

    def unembedding(self) -> tuple[Float[Tensor, "vocab d_model"], Float[Tensor, " vocab"] | None]:
        """The weight and the bias, in the dtype in which they are held."""
        if not self.is_raw:
            return self.tl.W_U.detach().T, self.tl.b_U.detach()
        with self.precision.lock:
            return weight_and_bias(self.tl.original_model.get_output_embeddings(), self.precision.compute)

    def heads(self, layer: int) -> HeadWeights:
        w_o, b_o = self.output_projection(layer)
        found = {"W_O": w_o, "b_O": b_o}
        for name in "QKV":
            weight, bias = self.projection(layer, name)
            shared = torch.arange(len(w_o), device=weight.device) // (len(w_o) // len(weight))
            bias = weight.new_zeros(len(weight), weight.shape[-1]) if bias is None else bias.reshape(len(weight), -1)
            found |= {f"W_{name}": weight[shared], f"b_{name}": bias[shared]}
        kv_heads = getattr(self.tl.cfg, "n_key_value_heads", None) or len(w_o)
        found["kv_head"] = torch.arange(len(w_o)) // (len(w_o) // kv_heads)
        before, after = self.gain(layer, "before_attention"), self.gain(layer, "after_attention")
        return HeadWeights(
            **found,
            in_gain=torch.ones_like(b_o) if before is None else before.to(b_o),
            out_gain=torch.ones_like(b_o) if after is None else after.to(b_o),
        )

    def output_projection(self, layer: int) -> tuple[Float[Tensor, "head d_head d_model"], Float[Tensor, " d_model"]]:
        weight, bias = self.projection(layer, "O")
        return weight, weight.new_zeros(weight.shape[-1]) if bias is None else bias

    def gain(self, layer: int, which: Norm) -> Float[Tensor, " d_model"] | None:
        """The gain of a norm, or None without that norm. It is measured, since Gemma stores it less 1."""
        norm = getattr(self.tl.blocks[layer], _NORMS[which], None)
        if norm is None:
            return None
        return self.gain_of(norm)

    def gain_of(self, norm: Any) -> Float[Tensor, " d_model"]:
        norm = getattr(norm, "original_component", norm)
        with self.precision.lock, torch.no_grad(), align_module_device(norm):
            like = next(norm.parameters(), self.tl.W_E)
            # Alternating signs have mean 0 and constant size, so any norm returns ± its gain, plus its bias.
            signs = (1 - 2 * (torch.arange(self.tl.cfg.d_model) % 2)).to(like.device, self.precision.compute)[
                None, None
            ]
            return ((norm.forward(100 * signs).float() - norm.forward(-100 * signs).float()) / 2 * signs)[0, 0]

    def normed(self, layer: int, which: Norm, x: Float[Tensor, "token n d_model"]) -> Float[Tensor, "token n d_model"]:
        """`x` through one of a block's norms, past any hooks on it."""
        norm = getattr(self.tl.blocks[layer], _NORMS[which], None)
        if norm is None:
            raise UnsupportedError(f"it has no norm {which.replace('_', ' ')} of its own")
        return getattr(norm, "original_component", norm).forward(x)

    def down_projection(self, layer: int) -> tuple[Float[Tensor, "d_model d_mlp"], Float[Tensor, " d_model"] | None]:
        """The weight and the bias that turn an MLP's neurons into its output."""
        block = self.tl.blocks[layer]
        if not hasattr(self.tl, "original_model"):
            return block.mlp.W_out.detach().T, block.mlp.b_out.detach()
        point = self.points[hook_name("neuron", layer)]
        readers = (module for module in block.modules() if module._modules.get("hook_in") is point)
        return weight_and_bias(next(readers, block), self.precision.compute)

    def is_gated(self, layer: int) -> bool:
        linear = self.points.get(hook_name("mlp_linear", layer))
        return linear is not None and linear is not self.points.get(hook_name("mlp_pre", layer))

    def activation(self, layer: int) -> Callable[[Tensor], Tensor]:
        """The activation function of an MLP."""
        mlp = self.tl.blocks[layer].mlp
        for name in ("act_fn", "activation_fn", "act", "gelu_impl"):
            if callable(function := getattr(mlp, name, None)):
                return function
        if self.tl.cfg.act_fn in ACT2FN:
            return ACT2FN[self.tl.cfg.act_fn]
        raise UnsupportedError("its MLP has no activation function that interp can find")

    def mlp(self, layer: int, stream: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        block = self.tl.blocks[layer]
        before = getattr(block, "ln2", getattr(block, "ln1", None))  # an MLP beside attention may share its norm
        out = block.mlp(stream[None] if before is None else before(stream[None]))
        out = out[0] if isinstance(out, tuple) else out
        out = out if (after := getattr(block, "ln2_post", None)) is None else after(out)
        return out.reshape(stream.shape) * getattr(block, "residual_multiplier", 1)

    def projection(self, layer: int, name: str) -> tuple[Tensor, Tensor | None]:
        try:
            attention = self.tl.blocks[layer].attn
            module = getattr(getattr(attention, name.lower(), None), "original_component", attention)
            if is_measured(unwrapped(module)) or is_quantised(unwrapped(module)):
                with self.precision.lock:
                    weight, bias = weight_and_bias(module, self.precision.compute)
                layout = "model (head d) -> head d model" if name == "O" else "(head d) model -> head model d"
                weight = rearrange(weight, layout, d=self.tl.cfg.d_head)
            else:
                with (
                    self.precision.lock,
                    align_module_device(module),
                ):  # an offloaded module's weights are not in memory otherwise
                    weight, bias = getattr(attention, f"W_{name}"), getattr(attention, f"b_{name}", None)
        except AttributeError:
            weight = None
        if weight is None or weight.ndim != 3 or not weight.is_floating_point():
            raise UnsupportedError(f"Layer {layer} has no W_{name} for each head: it is absent, fused or quantised.")
        dtype = self.precision.compute
        return weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
