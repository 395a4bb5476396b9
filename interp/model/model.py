"""`Model`: a TransformerLens model behind one vocabulary of sites, anchors and weights."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from interp.errors import InterpError, UnsupportedError, check_indices, warn
from interp.model.attach import suspended
from interp.model.fingerprint import fingerprint, recent_fingerprints, sampled_fingerprint
from interp.model.precision import dtype_name
from interp.model.runtime import Runtime
from interp.model.sites import SITES
from interp.model.weights import HeadWeights
from interp.prompts import Prompts, Tokens
from interp.prompts.encoding import encode
from interp.prompts.tokens import Anchor, Ints

Examples = Prompts | str | Sequence[str] | Sequence[Tokens]


class Model(Runtime):
    """A causal language model, made by `load`.

    `tl` is the TransformerLens object underneath, and `tokenizer` is the transformers tokenizer. The sizes are
    `n_layers`, `n_heads`, `n_kv_heads`, `d_model`, `d_head`, `d_mlp`, `d_vocab` and `n_ctx`.
    """

    def __init__(self, tl: Any, tokenizer: Any, *, name: str, revision: str, prepend_bos: bool | None) -> None:
        self.tokenizer, self.revision = tokenizer, revision
        self.n_layers, self.n_heads, self.d_model = len(tl.blocks), int(tl.cfg.n_heads), int(tl.cfg.d_model)
        self.n_kv_heads = int(getattr(tl.cfg, "n_key_value_heads", None) or self.n_heads)
        self.d_head, self.n_ctx = int(tl.cfg.d_head), _context_length(tl)
        self.prepend_bos = bool(tl.cfg.default_prepend_bos if prepend_bos is None else prepend_bos)
        self.bos_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if prepend_bos and self.bos_id is None:
            raise InterpError("prepend_bos=True needs a tokenizer with a BOS or an EOS token, and this has neither.")
        super().__init__(tl, name)

    @property
    def sites(self) -> tuple[str, ...]:
        """The sites that every layer of this model has."""
        refused = {site for site, _ in self.survey.refusals}
        return tuple(site for site in SITES if site not in refused)

    @property
    def d_mlp(self) -> int:
        return self.survey.check("neuron", [0])[0]

    @property
    def end_ids(self) -> set[int]:
        """The tokens that end a text or a chat turn."""
        configured = getattr(getattr(self.hf, "generation_config", None), "eos_token_id", None)
        ends = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        return {token for token in ends if token is not None}

    @property
    def origin(self) -> dict[str, Any]:
        """What a result records about this model."""
        return self.read_origin()

    def read_origin(self, *, quick: bool = False) -> dict[str, Any]:
        """`origin`. With `quick`, the weights are hashed again only on a sign of change: see `recent_fingerprints`."""
        self.refresh()
        with self.lock:
            root = self.hf or self.tl
            whole, sampled = recent_fingerprints(root) if quick else (fingerprint(root), sampled_fingerprint(root))
        return {
            "model": self.name,
            "revision": self.revision,
            "dtype": dtype_name(self.dtype),
            "compute": dtype_name(self.compute),
            "prepend_bos": int(self.prepend_bos),  # netCDF attributes cannot be booleans
            "weights": "as given" if self.hf is None else "compatibility mode" if self.in_compatibility_mode else "raw",
            "fingerprint": whole,
            "sampled_fingerprint": sampled,  # to compare with what format version 1 stored
        }

    @property
    def fingerprint(self) -> str:
        """A hash of the weights, which tells this model from another of the same name or shape."""
        with self.lock:
            return fingerprint(self.hf or self.tl)

    def layers(self, layers: int | Iterable[int] | None) -> tuple[int, ...]:
        """Checked layer numbers: None is all of them, and negative ones count from the end."""
        return check_indices("layer", layers, self.n_layers)

    def encode(self, prompts: Examples) -> list[Tokens]:
        """The tokens and anchor positions of each example. Text past the model's context is an error."""
        if isinstance(prompts, list | tuple) and prompts and all(isinstance(one, Tokens) for one in prompts):
            examples: list[Any] = list(prompts)
        else:
            texts: Any = prompts
            given = texts if isinstance(texts, Prompts) else Prompts(texts)
            examples = encode(given, self.tokenizer, self.bos_id if self.prepend_bos else None)
        for example in examples:
            self.check_fits(example)
            if example.ids.max() >= self.d_vocab:
                raise InterpError(f"The tokenizer is not this model's: {example.label} has ids past its vocabulary.")
        return examples

    def check_fits(self, example: Tokens, extra: int = 0) -> None:
        """Refuse an example that, with `extra` tokens after it, is longer than the context."""
        if len(example) + extra > self.n_ctx:
            size = f"{len(example)} tokens" + (f" and needs {extra} more" if extra else "")
            raise InterpError(
                f"The context of {self.n_ctx} tokens is too short: {example.label} has {size}. Shorten it."
            )

    def tokens(self, prompts: Examples) -> Int[Tensor, "example pos"]:
        """Token ids for `model.tl`, padded on the right. Warns if position -1 is padding in some row."""
        rows = [example.ids for example in self.encode(prompts)]
        if len(set(map(len, rows))) > 1:
            warn(
                "These prompts differ in length, so position -1 is padding in the shorter rows: "
                "model.batch(prompts) also gives the attention mask and each row's last position."
            )
        return pad(rows).to(self.device)

    def batch(
        self, prompts: Examples
    ) -> tuple[Int[Tensor, "example pos"], Bool[Tensor, "example pos"], Int[Tensor, " example"]]:
        """Token ids padded on the right, the attention mask, and the position of each row's last token.

            tokens, mask, last = model.batch(prompts)
            logits = model.tl(tokens)[range(len(tokens)), last]

        A token never attends to later ones, so the padding changes nothing even without the mask.
        """
        rows = [example.ids for example in self.encode(prompts)]
        tokens, lengths = pad(rows), torch.tensor([len(row) for row in rows])
        mask = torch.arange(tokens.shape[1]) < lengths[:, None]
        return tokens.to(self.device), mask.to(self.device), (lengths - 1).to(self.device)

    def positions(self, prompts: Examples, anchor: Anchor | Sequence[Anchor]) -> list[Ints]:
        """For each example, the token positions that an anchor covers.

            model.positions(prompts, "subject")  # [array([2, 3, 4]), array([2])]

        They index the rows of `tokens` and `batch`.
        """
        return [example.at(anchor) for example in self.encode(prompts)]

    def head_weights(self, layer: int) -> HeadWeights:
        """The attention weights of one layer, by query head."""
        self.refresh()
        with self.lock:
            return self.weights.heads(self.layers(layer)[0])

    def embed(self, ids: Any = None) -> Float[Tensor, "token d_model"]:
        """What tokens (by default, all) add to the stream: rows of `W_E`, times Gemma's √d. No position is added."""
        self.refresh()
        if (scale := self.survey.embedding_scale) is None:
            raise UnsupportedError(
                "This architecture transforms its embeddings before the first block by more than a scale."
            )
        tokens = torch.arange(self.d_vocab, device=self.device)
        rows = self.weights.embeddings(tokens if ids is None else tokens[torch.as_tensor(ids, device=self.device)])
        return rows if scale == 1 else rows * scale

    @property
    def unembedding(self) -> Float[Tensor, "d_model vocab"]:
        """`W_U`, with neither the final norm nor a soft cap. It is a copy if weights are held in half precision."""
        return self.held_unembedding.to(self.compute)

    @property
    def held_unembedding(self) -> Float[Tensor, "d_model vocab"]:
        """`unembedding` in the dtype in which it is held, without a copy that can take gigabytes."""
        return self.weights.unembedding()[0].T

    def mlp(self, layer: int, stream: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        """What one layer's MLP, with the norms around it, would add to these residual vectors."""
        with self.lock, torch.no_grad(), suspended(self.modules):
            self.refresh()
            (layer,) = self.layers([layer])
            self.survey.check_mlp(layer)
            return self.weights.mlp(layer, stream.to(self.compute))

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self._summary()})"

    def _repr_html_(self) -> str:
        return f"<b>{escape(self.name)}</b><br>{self._summary()}<br>sites: {', '.join(self.sites)}"

    def _summary(self) -> str:
        dtype = dtype_name(self.dtype)
        if self.compute != self.dtype:
            dtype += f" with {dtype_name(self.compute)} arithmetic"
        return f"{self.n_layers} layers, {self.n_heads} heads, d_model {self.d_model}, {dtype} on {self.device}"


def pad(rows: Sequence[np.ndarray]) -> Int[Tensor, "row pos"]:
    """Rows of ids as one tensor, with zeros after the shorter ones; causal attention never sees those."""
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


def _context_length(tl: Any) -> int:
    hf = getattr(tl, "original_model", None)
    config = None if hf is None else hf.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, the rotation depends on the longest prompt in the batch
        return int(rope["original_max_position_embeddings"])
    return int(getattr(config, "max_position_embeddings", None) or tl.cfg.n_ctx)
