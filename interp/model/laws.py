"""The law of each site: an equation that its activations must obey, token by token, to deserve its name."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from einops import einsum
from torch import Tensor

from interp.errors import UnsupportedError
from interp.model.attach import unwrapped
from interp.model.experts import has_experts, router_of
from interp.model.kernels import linear
from interp.model.numerics import token_error, tolerance
from interp.model.projections import is_adapted, stored, weight_and_bias
from interp.model.sites import ATTENTION_SITES, HEAD_INPUTS, HEAD_SITES, SCORES, hook_name
from interp.model.taps import head_outputs, into_heads
from interp.model.weights import Weights


class Laws:
    """Checks the sites of one layer against what its hook points saw in one pass."""

    def __init__(self, weights: Weights, layer: int, seen: Mapping[str, Tensor], batch: tuple[int, ...]) -> None:
        self.weights, self.layer, self.seen, self.batch = weights, layer, seen, batch
        self.block, self.dtype = weights.tl.blocks[layer], weights.precision.compute
        self.errors: dict[str, float] = {}

    def shape(self, site: str) -> tuple[int, ...]:
        """The shape of one token's activations at `site`, or an `UnsupportedError` if they break its law."""
        if site in ("resid_pre", "resid_post"):
            return self._stream(site)
        if site in ("attn_out", "mlp_out", "resid_mid"):
            return self._sum(site)
        if site in ("q", "k", "v"):
            return self._projected(site)
        if site in HEAD_INPUTS:
            return self._head_input(site)
        if site == "mlp_input":
            return self._mlp_input(site)
        if site == SCORES:
            return (self._at(site).shape[2], 0)  # the number of keys is the prompt's
        laws = {"head": self._head, "head_out": self._head_out, "pattern": self._pattern}
        return (laws | {"neuron": self._neuron, "gate": self._gate, "router": self._router})[site](site)

    def _at(self, point: str) -> Tensor:
        name = hook_name(point, self.layer)
        if point not in self.seen:
            raise UnsupportedError(f"TransformerLens has no working {name} on this architecture")
        by_token = self.seen[point].transpose(1, 2) if point in ATTENTION_SITES else self.seen[point]
        if by_token.ndim != (4 if point in (*HEAD_SITES, SCORES) else 3) or by_token.shape[:2] != self.batch:
            raise UnsupportedError(f"{name} has the unfamiliar shape {tuple(self.seen[point].shape)}")
        return by_token

    def _require(self, site: str, error: float, broken: str) -> None:
        self.errors[site] = error
        if not error <= tolerance(self.dtype):
            raise UnsupportedError(broken)

    def _equal(self, site: str, found: Tensor, expected: Tensor, broken: str) -> None:
        self._require(site, token_error(found, expected), broken)

    def _stream(self, site: str) -> tuple[int, ...]:
        found = self._at(site)
        passed = self.seen.get(f"block_{site}", found)
        self._equal(site, found, passed, "its hook is not on what the block receives and returns")
        return tuple(found.shape[2:])

    def _sum(self, site: str) -> tuple[int, ...]:
        pre, attn, mlp, post = (self._at(point) for point in ("resid_pre", "attn_out", "mlp_out", "resid_post"))
        broken = "its block does not simply add attention and MLP outputs to the stream"
        self._require(site, addition_error(pre, [attn, mlp], post), broken)
        if site == "resid_mid":
            parallel = "attention and MLP run in parallel, so no stream lies between them"
            middle = self.seen.get("resid_mid", pre)
            self._require(
                site, 1.0 if torch.equal(middle.cpu(), pre.cpu()) else addition_error(pre, [attn], middle), parallel
            )
        return tuple(post.shape[2:])

    def _projected(self, site: str) -> tuple[int, ...]:
        found, (weight, bias) = self._at(site), self.weights.projection(self.layer, site.upper())
        x = self._at("attn_in") if "attn_in" in self.seen else self.block.ln1(self._at("resid_pre"))
        expected = einsum(x.to(weight), weight, "batch pos model, head model d -> batch pos head d")
        if bias is not None:
            expected = expected + bias.reshape(len(weight), -1)
        repeats = max(1, len(weight) // found.shape[2])  # a HookedTransformer repeats W_K and W_V for each query head
        self._equal(site, found, expected[:, :, ::repeats], f"it is not the attention's input times W_{site.upper()}")
        return tuple(found.shape[2:])

    def _head_input(self, site: str) -> tuple[int, ...]:
        name, stream = HEAD_INPUTS[site], self._at("resid_pre")
        found, bias = self._at(name), self.weights.projection(self.layer, name.upper())[1]
        heads = found.shape[2]
        copies = stream.flatten(0, 1)[:, None].repeat(1, heads, 1).to(found.device)
        expected = into_heads(
            self.weights.normed(self.layer, "before_attention", copies), self.weights, self.layer, site
        )
        if bias is not None:
            expected = expected + bias.reshape(heads, -1, found.shape[3])[:, 0].to(expected.device)
        self._equal(site, found, expected.unflatten(0, self.batch), f"{name} is not made from the normed stream")
        return (heads, stream.shape[2])

    def _mlp_input(self, site: str) -> tuple[int, ...]:
        self._sum(site)
        found, pre = self._at(site), self._at("resid_pre")
        in_parallel = torch.equal(found.cpu(), pre.cpu())
        error = 0.0 if in_parallel else addition_error(pre, [self._at("attn_out")], found)
        self._require(site, error, "the norm before its MLP is not given the stream")
        normed = self.weights.normed(self.layer, "before_mlp", found)
        self._equal(site, normed, self._at("mlp_in"), "its MLP does not read the normed stream")
        return tuple(found.shape[2:])

    def _head(self, site: str) -> tuple[int, ...]:
        z, (weight, bias) = self._at(site), self.weights.output_projection(self.layer)
        total = einsum(z.to(weight), weight, "batch pos head d, head d model -> batch pos model") + bias
        out = self._at("attn_projected" if "attn_projected" in self.seen else "attn_out")
        self._equal(site, total, out, "its heads times W_O are not the attention's output")
        return tuple(z.shape[2:])

    def _head_out(self, site: str) -> tuple[int, ...]:
        self._sum(site)
        heads = head_outputs(self._at("head").flatten(0, 1), self.weights, self.layer)
        total = heads.sum(1) + self.weights.output_projection(self.layer)[1].to(heads.device)
        broken = "its heads do not sum to the attention output"
        self._equal(site, total.unflatten(0, self.batch), self._at("attn_out"), broken)
        return tuple(heads.shape[1:])

    def _pattern(self, site: str) -> tuple[int, ...]:
        """Where gates or norms stand between the values and the heads, the softmax of the scores is the witness."""
        pattern, errors = self._at(site), [float("inf")]
        with suppress(UnsupportedError, RuntimeError):
            values = self._at("v").repeat_interleave(pattern.shape[2] // self._at("v").shape[2], dim=2)
            mixed = einsum(pattern.to(values), values, "batch query head key, batch key head d -> batch query head d")
            errors.append(token_error(mixed, self._at("head")))
        with suppress(UnsupportedError):
            errors.append(token_error(pattern, self._at(SCORES).float().softmax(-1)))
        self._require(site, min(errors), "it neither weighs the values nor is the softmax of the scores")
        return (pattern.shape[2], 0)

    def _neuron(self, site: str) -> tuple[int, ...]:
        if has_experts(self.block):
            raise UnsupportedError("it is a mixture of experts, so use the site 'router' or 'mlp_out'")
        neuron = self._at("neuron")
        weight, bias = self.weights.down_projection(self.layer)
        out = self._at("mlp_projected" if "mlp_projected" in self.seen else "mlp_out")
        broken = "its neurons times W_out are not the MLP's output"
        self._equal(site, linear(neuron.to(weight.device), weight, bias), out, broken)
        return tuple(neuron.shape[2:])

    def _gate(self, site: str) -> tuple[int, ...]:
        shape, neuron, pre = self._neuron(site), self._at("neuron"), self._at("mlp_pre")
        if pre.shape != neuron.shape:
            raise UnsupportedError("its gate is fused with the linear branch")
        gate = self.weights.activation(self.layer)(pre.clone())
        if self.weights.is_gated(self.layer):
            self._equal(site, gate * self._at("mlp_linear"), neuron, "its neurons are not a gate times a linear branch")
        else:
            self._equal(site, gate, neuron, "its neurons are not the activation of their inputs")
        return shape

    def _router(self, site: str) -> tuple[int, ...]:
        if (router := router_of(self.block)) is None:
            dense = not has_experts(self.block)
            raise UnsupportedError(
                "it has no experts, so use the site 'neuron'" if dense else "its router is unfamiliar"
            )
        logits, router = self._at(site), unwrapped(router)
        # A router's own `forward` may go on to choose the experts, and so cannot be measured as a linear layer's is.
        weight, bias = weight_and_bias(router, self.dtype) if is_adapted(router) else stored(router)
        expected = linear(self._at("mlp_in").to(weight.device), weight, bias)
        self._equal(site, logits, expected, "its logits are not the MLP's input times the router's weights")
        return tuple(logits.shape[2:])


def addition_error(before: Tensor, added: list[Tensor], after: Tensor) -> float:
    """How far the change in the stream is from the sum of `added`, relative to that sum.

    Each unit is allowed the rounding of its own size, so that one huge unit neither hides an error nor counts as one.
    """
    start, end, *parts = (x.cpu().double() for x in (before, after, *added))
    if any(x.shape != start.shape for x in (end, *parts)):
        return float("inf")
    rounding = len(parts) * torch.finfo(after.dtype).eps * sum((part.abs() for part in parts), start.abs())
    return token_error(end - start, torch.stack(parts).sum(0), rounding)
