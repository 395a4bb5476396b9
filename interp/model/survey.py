"""Which sites an architecture really has, found by running it rather than by its name."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch
from torch import Tensor

from interp.errors import UnsupportedError, check_choice
from interp.model.attach import Hook, attached, replaced
from interp.model.laws import Laws, addition_error
from interp.model.numerics import agree, check_finite, token_error, tolerance
from interp.model.sites import POINTS, SCORES, SITES, hook_name
from interp.model.taps import Tap, site_hooks
from interp.model.weights import Weights


def probe_tokens(vocabulary: int) -> Tensor:
    """Two short rows of ordinary tokens that differ only in their last."""
    row = [(vocabulary // 16 + 7 * step) % vocabulary for step in range(6)]
    return torch.tensor([row, [*row[:-1], (row[-1] + 5) % vocabulary]])


class Survey:
    """Runs the model once, and admits a site at a layer only if its activations obey the laws that define it.

    `errors` holds the relative error of each law by (site, layer), and `logit_error` that of the logits against
    transformers, where they were compared. `bare()` gives the model without the user's hooks, in its most exact dtype.
    """

    def __init__(self, weights: Weights, bare: Callable[[], AbstractContextManager[Any]], tokens: Tensor) -> None:
        self.weights, self.bare, self.tokens = weights, bare, tokens
        self.layers = range(len(weights.tl.blocks))
        self.shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        self.refusals: dict[tuple[str, int], str] = {}
        self.errors: dict[tuple[str, int], float] = {}
        self.logit_error: float | None = None
        self._editable: dict[str, bool] = {}
        self._lone_mlps: dict[int, bool] = {}
        with torch.no_grad(), bare():
            self.dtype = weights.precision.compute
            self.logits, seen = self._observe(self.layers, [])
            check_finite(self.logits, self.dtype, "its logits")
            if self.logits.shape[:2] != tokens.shape or not agree(self.logits[0, :-1], self.logits[1, :-1], self.dtype):
                raise UnsupportedError(
                    "This model reads ahead, as an encoder does: interp needs a causal language model."
                )
            self.embedding_scale = self._embedding_scale(seen[0].get("resid_pre"))
            for layer in self.layers:
                self._admit(layer, Laws(weights, layer, seen[layer], tokens.shape))

    def _embedding_scale(self, stream: Tensor | None) -> float | None:
        """The factor between the embeddings and the first block, or None if more than a factor lies between them."""
        if stream is None:
            return None
        # The rows differ only in their last token, so a position's own embedding cancels.
        given, found = (
            (x[0] - x[1]).float().cpu() for x in (self.weights.embeddings(self.tokens[:, -1]), stream[:, -1])
        )
        if given.shape != found.shape:
            return None
        scale = float(found @ given / (given @ given))
        if not agree(scale * given, found, self.dtype):
            return None
        return 1.0 if abs(scale - 1) < 1e-2 else scale

    def _admit(self, layer: int, laws: Laws) -> None:
        for site in (*SITES, SCORES):
            try:
                self.shapes[site, layer] = laws.shape(site)
            except UnsupportedError as reason:
                self.refusals[site, layer] = str(reason).rstrip(".")
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, AttributeError, ValueError) as error:
                self.refusals[site, layer] = f"its law cannot be checked ({str(error).splitlines()[0][:120]})"
        self.errors |= {(site, layer): error for site, error in laws.errors.items()}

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

    def check_mlp(self, layer: int) -> None:
        """Refuse a layer whose MLP, when called alone on the stream, does not give what it gave in the model."""
        if layer not in self._lone_mlps:
            seen = self._observe([layer], [], stop_at_layer=layer + 1)[1][layer]
            error = float("inf")
            with torch.no_grad(), self.bare(), suppress(KeyError, AttributeError, TypeError, RuntimeError):
                # Which of the two streams the MLP reads depends on whether it runs beside attention or after it.
                for stream in (seen["resid_pre"], seen.get("resid_mid", seen["resid_pre"])):
                    alone = self.weights.mlp(layer, stream.flatten(0, 1)).unflatten(0, self.tokens.shape)
                    error = min(error, token_error(alone, seen["mlp_out"]))
            self._lone_mlps[layer] = error <= tolerance(self.dtype)
        if not self._lone_mlps[layer]:
            raise UnsupportedError(f"The MLP of layer {layer} cannot be run apart from its block on this architecture.")

    def _observe(self, layers: Sequence[int], edits: list[Hook], **options: Any) -> tuple[Tensor, dict[int, Any]]:
        seen: dict[int, dict[str, Tensor]] = {layer: {} for layer in layers}

        def keep(point: str, layer: int) -> Callable[..., None]:
            def hook(tensor: Any, hook: Any = None) -> None:
                if isinstance(tensor, Tensor):
                    seen[layer][point] = tensor.detach().clone()

            return hook

        names = [(hook_name(point, layer), keep(point, layer)) for layer in layers for point in POINTS]
        hooks = [*edits, *(hook for hook in names if hook[0] in self.weights.points)]
        with torch.no_grad(), self.bare(), warnings.catch_warnings(), ExitStack() as stack:
            # TransformerLens warns of hooks that can change nothing, which is what is being tried.
            warnings.filterwarnings("ignore", "A hook on .* (returned a modified tensor|has no effect)")
            stack.enter_context(attached(self.weights.points, hooks))
            for layer in layers:
                block = self.weights.tl.blocks[layer]
                stack.enter_context(replaced(block, "forward", _watched(block.forward, seen[layer])))
            return self.weights.tl(self.tokens, **options), seen

    def _takes_edits(self, site: str, layer: int) -> bool:
        """Whether an edit reaches the block's output; one that does nothing there would do nothing silently."""

        def disturb(site: str, layer: int, tap: Tap) -> None:
            index = torch.arange(self.tokens.numel())
            rows = tap.get(index)
            noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(0))
            tap.set(index, (4 * noise).to(rows))

        def reaches_output(layer: int) -> bool:
            hooks = site_hooks(self.weights, [(site, layer)], disturb)
            before, after = (self._observe([layer], one, stop_at_layer=layer + 1)[1][layer] for one in ([], hooks))
            with suppress(KeyError):
                if site in ("attn_out", "mlp_out", "resid_mid", "head_out", "mlp_input"):
                    added = [after["attn_out"], after["mlp_out"]]
                    if not addition_error(after["resid_pre"], added, after["resid_post"]) <= tolerance(self.dtype):
                        return False
                return not torch.equal(before["resid_post"], after["resid_post"])
            return False

        if site not in self._editable:
            # No edit shows in a layer whose weights the user has zeroed, so the middle and the last are tried too.
            having = [one for one in self.layers if (site, one) in self.shapes]
            self._editable[site] = any(
                map(reaches_output, dict.fromkeys([layer, having[len(having) // 2], having[-1]]))
            )
        return self._editable[site]


def _watched(forward: Callable[..., Any], seen: dict[str, Tensor]) -> Callable[..., Any]:
    """A block's `forward`, which also notes the stream that it is given and the one that it returns."""

    def watch(*args: Any, **kwargs: Any) -> Any:
        if isinstance(given := args[0] if args else kwargs.get("hidden_states"), Tensor):
            seen["block_resid_pre"] = given.clone()
        out = forward(*args, **kwargs)
        seen["block_resid_post"] = (out[0] if isinstance(out, tuple | list) else out).clone()
        return out

    return watch
