"""Which sites an architecture really has, found by running it rather than by its name."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from interp.errors import UnsupportedError, check_choice
from interp.model.attach import Hook, attached, suspended
from interp.model.numerics import agree, check_finite
from interp.model.sites import ATTENTION_SITES, POINTS, SCORES, SITES, hook_name
from interp.model.taps import Tap, head_outputs, site_hooks
from interp.model.weights import Weights

_STREAM = ("resid_pre", "attn_out", "mlp_out", "resid_post")


def probe_tokens(vocabulary: int) -> Tensor:
    """Two short rows of ordinary tokens that differ only in their last."""
    row = [(vocabulary // 16 + 7 * step) % vocabulary for step in range(6)]
    return torch.tensor([row, [*row[:-1], (row[-1] + 5) % vocabulary]])


class Survey:
    """Runs the model once, and admits a site at a layer only if its activations obey the laws that define it."""

    def __init__(self, weights: Weights, modules: Sequence[nn.Module], dtype: torch.dtype, tokens: Tensor) -> None:
        self.weights, self.modules, self.dtype, self.tokens = weights, modules, dtype, tokens
        self.layers = range(len(weights.tl.blocks))
        self.shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        self.refusals: dict[tuple[str, int], str] = {}
        self._editable: dict[str, bool] = {}
        self.logits, seen = self._observe(self.layers, [])
        check_finite(self.logits, dtype, "its logits")
        if self.logits.shape[:2] != tokens.shape or not agree(self.logits[0, :-1], self.logits[1, :-1], dtype):
            raise UnsupportedError("This model reads ahead, as an encoder does: interp needs a causal language model.")
        self.embedded = seen[0].get("resid_pre")
        for layer in self.layers:
            for site in (*SITES, SCORES):
                try:
                    self.shapes[site, layer] = self._shape(site, layer, seen[layer])
                except UnsupportedError as reason:
                    self.refusals[site, layer] = str(reason)

    def check(self, site: str, layers: Iterable[int], *, edit: bool = False) -> tuple[int, ...]:
        """The shape of one token's activations at `site`, or an error with the reason why it cannot be used."""
        if site != SCORES:
            check_choice("site", site, SITES)
        name = "Blocking attention" if site == SCORES else f"Site {site!r}"
        layers = list(layers)
        for layer in layers:
            if (site, layer) in self.refusals:
                raise UnsupportedError(f"{name} is not available in layer {layer}: {self.refusals[site, layer]}.")
        if edit and not self._takes_edits(site, layers[0]):
            raise UnsupportedError(
                f"{name} cannot be used for edits on this architecture: its hook fires too late to change the output."
            )
        shapes = {self.shapes[site, layer] for layer in layers}
        if len(shapes) > 1:
            raise UnsupportedError(f"{name} differs in size between layers {layers}: choose layers that agree.")
        return shapes.pop()

    def _observe(self, layers: Sequence[int], edits: list[Hook], **options: Any) -> tuple[Tensor, dict[int, Any]]:
        seen: dict[int, dict[str, Tensor]] = {layer: {} for layer in layers}

        def keep(point: str, layer: int) -> Callable[..., None]:
            def hook(tensor: Any, hook: Any = None) -> None:
                if isinstance(tensor, Tensor):
                    seen[layer][point] = tensor.detach().clone()

            return hook

        names = [(hook_name(point, layer), keep(point, layer)) for layer in layers for point in POINTS]
        hooks = [*edits, *(hook for hook in names if hook[0] in self.weights.points)]
        with torch.no_grad(), suspended(self.modules), attached(self.weights.points, hooks):
            return self.weights.tl(self.tokens, **options), seen

    def _shape(self, site: str, layer: int, seen: dict[str, Tensor]) -> tuple[int, ...]:
        def need(point: str, ndim: int) -> Tensor:
            if point not in seen:
                raise UnsupportedError(f"TransformerLens has no working {hook_name(point, layer)} on this architecture")
            by_token = seen[point].transpose(1, 2) if point in ATTENTION_SITES else seen[point]
            if by_token.ndim != ndim or by_token.shape[:2] != self.tokens.shape:
                raise UnsupportedError(f"{hook_name(point, layer)} has the unfamiliar shape {tuple(seen[point].shape)}")
            return by_token

        def law(found: Tensor, expected: Tensor, broken: str) -> tuple[int, ...]:
            if not agree(found, expected, self.dtype):
                raise UnsupportedError(broken)
            return tuple(found.shape[2:])

        if site in ("attn_out", "mlp_out", "resid_mid", "head_out"):
            pre, attn, mlp, post = (need(point, 3).to(seen["resid_pre"].device) for point in _STREAM)
            shape = law(pre + attn + mlp, post, "its block does not simply add attention and MLP outputs to the stream")
            if site == "resid_mid":
                parallel = "attention and MLP run in parallel, so no stream lies between them"
                law(pre + attn, seen.get("resid_mid", pre), parallel)
            if site != "head_out":
                return shape
            z = need("head", 4).flatten(0, 1)
            heads, bias = head_outputs(z, self.weights, layer), self.weights.output_projection(layer)[1]
            law(heads.sum(1) + bias.to(z.device), attn.flatten(0, 1), "its heads do not sum to the attention output")
            return tuple(heads.shape[1:])
        if site == "gate":
            neuron, pre = need("neuron", 3), need("mlp_pre", 3)
            if self.weights.is_gated(layer):
                product = self.weights.activation(layer)(pre) * need("mlp_linear", 3)
                return law(product, neuron, "its neurons are not a gate times a linear branch")
            if pre.shape != neuron.shape:
                raise UnsupportedError("its gate is fused with the linear branch")
            return tuple(neuron.shape[2:])
        if site in ATTENTION_SITES:
            return (need(site, 4).shape[2], 0)  # the number of keys is the prompt's
        return tuple(need(site, 4 if site in ("q", "k", "v", "head") else 3).shape[2:])

    def _takes_edits(self, site: str, layer: int) -> bool:
        """Whether an edit reaches the block's output; one that does nothing there would do nothing silently."""

        def disturb(site: str, layer: int, tap: Tap) -> None:
            index = torch.arange(self.tokens.numel())
            rows = tap.get(index)
            noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
            tap.set(index, (4 * noise).to(rows))

        if site not in self._editable:
            hooks = site_hooks(self.weights, [(site, layer)], disturb)
            before, after = (self._observe([layer], edits, stop_at_layer=layer + 1)[1][layer] for edits in ([], hooks))
            self._editable[site] = False
            with suppress(KeyError):
                self._editable[site] = not torch.equal(before["resid_post"], after["resid_post"])
                if site in ("attn_out", "mlp_out", "resid_mid", "head_out"):
                    total = after["resid_pre"] + after["attn_out"] + after["mlp_out"]
                    self._editable[site] &= agree(total, after["resid_post"], self.dtype)
        return self._editable[site]
