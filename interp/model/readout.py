"""From the stream to the logits: the model's own final norm, unembedding and soft cap, on any vectors."""

from typing import Any

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float, Int
from torch import Tensor

from interp.errors import UnsupportedError
from interp.model.attach import attached, suspended, unwrapped
from interp.model.kernels import fast_products
from interp.model.model import Model
from interp.model.numerics import agree, check_finite
from interp.model.replay import Replay
from interp.model.sites import hook_name


class Readout:
    """Get one with `Readout.of(model)`. Its law is that the last block's output gives the model's own logits."""

    def __init__(self, model: Model) -> None:
        self.model = model
        cap = getattr(model.tl.cfg, "output_logits_soft_cap", None)
        self.soft_cap = float(cap) if cap is not None and cap > 0 else None
        model.survey.check("resid_post", [model.n_layers - 1])
        seen: list[Tensor] = []
        hook = hook_name("resid_post", model.n_layers - 1), lambda x, hook: seen.append(x)
        with torch.no_grad(), suspended(model.modules), attached(model.points, [hook]):
            expected = model.tl(model.survey.tokens)[0]
        self._probe = seen[0][0]
        self._replay = None if model.hf is None else Replay(model, last_device=self._probe.device)
        if not agree(self.logits(self._probe), expected, model.compute):
            raise UnsupportedError(f"The logits of {model.name} are not a function of its last block's output alone.")

    @staticmethod
    def of(model: Model) -> "Readout":
        with model.lock:
            model.refresh()
            if (key := f"readout in {model.compute}") not in model.verdicts:
                model.verdicts[key] = Readout(model)
            return model.verdicts[key]

    def logits(self, stream: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        """In float32, and past any hooks of the user's."""
        model, stream = self.model, stream.to(self._probe)
        with model.lock, torch.no_grad(), suspended(model.modules), fast_products(model.linear_modules):
            if self._replay is not None:
                logits = self._replay.unembed(stream)
            else:
                logits = self.capped(model.tl.unembed(self._norm(stream[None]))[0])
        check_finite(logits.amax(-1), model.compute, "the logits of a layer's stream")
        return logits.float()

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.soft_cap is None else self.soft_cap * torch.tanh(logits / self.soft_cap)

    def linear(
        self, stream: Float[Tensor, " d_model"], ids: Int[Tensor, " id"]
    ) -> tuple[Float[Tensor, "id d_model"], Float[Tensor, " id"]]:
        """The logits of `ids` before any soft cap, as the two terms of `directions @ stream + offsets`.

        The final norm's scale is held at its value for `stream`. All three are float64 on the CPU.
        """
        model, norm = self.model, self._norm
        with model.lock, torch.no_grad(), suspended(model.modules), align_module_device(unwrapped(norm)):
            gain = model.weights.gain_of(norm).cpu().double()
            constants = torch.stack([self._probe[0] * 0, self._probe[0] * 0 + 1])
            shift, of_ones = norm(constants[None])[0].cpu().double()
            rows, biases = self._unembedding(ids)
        is_centred = (of_ones - shift).norm() < gain.norm() / 2  # an RMS norm returns its gain, and a LayerNorm nothing
        directions, stream = rows * gain, stream.cpu().double()
        if is_centred:
            directions, stream = directions - directions.mean(1, keepdim=True), stream - stream.mean()
        return directions * torch.rsqrt(stream.square().mean() + model.weights.eps), rows @ shift + biases

    def check_linear(self) -> None:
        """Refuse a model whose logits `linear` does not give, such as one that scales them."""
        ids = torch.arange(0, self.model.d_vocab, self.model.d_vocab // 64 + 1)
        stream = self._probe[-1].cpu().double()
        directions, offsets = self.linear(stream, ids)
        expected = self.logits(self._probe[-1:])[0].cpu()[ids]  # afresh, since the weights may have changed
        if not agree(self.capped(directions @ stream + offsets), expected, self.model.compute):
            raise UnsupportedError(f"The logits of {self.model.name} are not its normed stream times an unembedding.")

    @property
    def _norm(self) -> Any:
        if (norm := getattr(self.model.tl, "ln_final", None)) is None:
            raise UnsupportedError(f"{self.model.name} has no final norm that interp can find.")
        return norm

    def _unembedding(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.model.weights.unembedding()
        rows = weight[ids].cpu().double()
        return rows, rows.new_zeros(len(ids)) if bias is None else bias[ids].cpu().double()
