"""`Runtime`: running a TransformerLens model, in step with whatever its user has done to it."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.hook_points import HookPoint

from interp.errors import UnsupportedError, warn
from interp.model.attach import hooked_modules, replaced, suspended
from interp.model.by_head import follow_switches
from interp.model.experts import router_points
from interp.model.fused import Splits
from interp.model.kernels import linear_modules
from interp.model.precision import Precision, as_dtype, at_least_float32, check_compute, without_autocast
from interp.model.structure import Structure
from interp.model.survey import Survey, probe_tokens
from interp.model.weights import Weights


class Runtime:
    """The part of a `Model` that changes: its device, dtype, arithmetic, hook points and survey of sites."""

    def __init__(self, tl: Any, name: str) -> None:
        self.tl, self.name, self.d_vocab = tl, name, len(tl.W_E)
        self.hf: Any = getattr(tl, "original_model", None)  # None for a HookedTransformer
        self._precision = Precision.of(self.hf or tl)
        self._slots: list[tuple[Any, str, HookPoint]] = []
        self._autoencoders: list[tuple[Any, str, Any]] = []
        self._state: tuple[Any, ...] = ()
        self.refresh()

    def refresh(self) -> None:
        """Take note of what was done to `model.tl` since the last run: its mode, device, dtype or hook points."""
        with self.lock:
            self._refresh()
        if torch.is_autocast_enabled(self.device.type):
            warn(
                "torch.autocast is on, so results are rounded with no record of it and no noise floor: turn it off, "
                "and use ip.load(..., compute='bfloat16') for half-precision arithmetic."
            )

    def _refresh(self) -> None:
        if self.tl.training or (self.hf is not None and self.hf.training):
            self.tl.eval()
            (self.hf or self.tl).eval()
        if self.hf is not None:
            Structure.of(self.tl).keep(self.tl)
        embedding = self.tl.W_E
        state = (
            self.in_compatibility_mode,
            embedding.dtype,
            embedding.device,
            self._precision.asked,
        )
        renewed = any(isinstance(owner._modules.get(key), HookPoint) for owner, key, _ in self._displaced())
        renewed |= any(owner._modules.get(key) is not spliced for owner, key, spliced in self._autoencoders)
        if state == self._state and not renewed:
            self._splits.update(self.tl)
            return
        self.dtype: torch.dtype = embedding.dtype
        offloaded_to = getattr(getattr(self._embedding_module, "_hf_hook", None), "execution_device", "cpu")
        self.device = torch.device(offloaded_to) if embedding.is_meta else embedding.device
        self.points = dict(self.tl.hook_dict) | router_points(self.tl)
        self.modules = list({*self.tl.modules(), *(self.hf or self.tl).modules(), *self.points.values()})
        children = [(owner, key, child) for owner in self.modules for key, child in owner._modules.items()]
        self._slots = [(owner, key, child) for owner, key, child in children if isinstance(child, HookPoint)]
        self._autoencoders = [slot for slot in children if type(slot[2]).__module__.startswith("sae_lens.")]
        self.linear_modules = linear_modules(self.modules)
        self.can_widen = self.hf is not None and not self.in_compatibility_mode
        self._set_compute(torch.promote_types(self.dtype, self._precision.asked or torch.float32))
        if self.can_widen:
            follow_switches(self.tl, self._precision)
        self._splits: Splits = Splits.of(self.tl, self.modules, self._precision)
        self._splits.update(self.tl)
        self.weights = Weights(self.tl, self.points, self._precision)
        self.survey = Survey(self.weights, self.bare, probe_tokens(self.d_vocab).to(self.device))
        self.verdicts: dict[str, Any] = {}  # what the engine has found out about the model in this state
        self._state = state

    @property
    def compute(self) -> torch.dtype:
        """The dtype of the arithmetic and of activations. `dtype` is the one in which the weights are held."""
        with self.lock:
            return self._precision.compute

    @contextmanager
    def computing_in(self, dtype: str | torch.dtype) -> Iterator[None]:
        """Do the arithmetic in another dtype for a while.

            with model.computing_in("float32"):
                exact = ip.run(model, prompts, target=" Paris")

        Other threads wait meanwhile.
        """
        with self.lock:
            self.refresh()
            before = self.compute
            wanted = as_dtype("compute", dtype) or before
            check_compute(self.dtype, wanted)
            if wanted != before and not self.can_widen:
                raise UnsupportedError(f"{self.name} can only compute in the dtype of its weights: change dtype=.")
            self._set_compute(wanted)
            try:
                yield
            finally:
                self._set_compute(before)

    def _displaced(self) -> list[tuple[Any, str, HookPoint]]:
        """The hook points in whose place something else now stands, as an autoencoder of sae-lens does."""
        return [(owner, key, point) for owner, key, point in self._slots if owner._modules.get(key) is not point]

    @contextmanager
    def bare(self) -> Iterator[None]:
        """The model without the user's hooks and autoencoders, and in at least float32 where it can be."""
        with self.lock, suspended(self.modules), without_autocast(), ExitStack() as stack:
            for owner, key, point in self._displaced():
                stack.enter_context(replaced(owner, "_modules", owner._modules | {key: point}))
            stack.callback(self._set_compute, self.compute)
            self._set_compute(at_least_float32(self.compute))
            yield

    def _set_compute(self, compute: torch.dtype) -> None:
        self._precision.held = self._precision.compute = self.dtype
        if self.can_widen:
            self._precision.apply(self.hf, self.modules, self.dtype, compute)

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """Held while hooks or stand-ins of ours are on the model, so that threads take turns."""
        return self._precision.lock

    @property
    def has_user_hooks(self) -> bool:
        with self.lock:
            return bool(self._autoencoders or hooked_modules(self.modules) or self._displaced())

    @property
    def has_backward_hooks(self) -> bool:
        """They change gradients alone, so they do not count in `has_user_hooks`."""
        with self.lock:
            return any(module._backward_hooks or module._backward_pre_hooks for module in self.modules)

    @property
    def in_compatibility_mode(self) -> bool:
        """Whether TransformerLens has folded and centred the weights."""
        return bool(getattr(self.tl, "compatibility_mode", False))

    def forward(
        self, tokens: Tensor, *, depth: int, keep: Tensor | None, position_ids: Tensor | None = None
    ) -> Float[Tensor, "batch kept vocab"] | None:
        """An ordinary TransformerLens pass through `depth` blocks, and on to the logits at the positions `keep`."""
        options: dict[str, Any] = {}
        takes = () if self.hf is None else inspect.signature(self.hf.forward).parameters
        if position_ids is not None:
            if "position_ids" not in takes:
                raise UnsupportedError("This model takes no position ids, so positions cannot be held fixed.")
            # Without a mask, transformers reads a gap in the positions as the start of another sequence.
            options = {"position_ids": position_ids, "attention_mask": torch.ones_like(tokens)}
        with self.lock:
            if keep is None:
                self.tl(tokens, stop_at_layer=depth, **options)
                return None
            if "logits_to_keep" in takes:  # as a list, since Accelerate would move a tensor to the first device
                return self.tl(tokens, logits_to_keep=keep.tolist(), **options)
            return self.tl(tokens, **options)[:, keep.cpu()]

    @property
    def _embedding_module(self) -> Any:
        return getattr(self.tl.embed, "original_component", self.tl.embed)
