"""Wrapping a transformers model in a TransformerLens bridge."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from interp.errors import InterpError, UnsupportedError
from interp.model.attach import replaced
from interp.model.fused import readable_weights
from interp.model.precision import Precision, at_least_float32, without_autocast
from interp.model.survey import probe_tokens

_SAME_AS = {"MinistralForCausalLM": "MistralForCausalLM"}  # which has one window for all layers
_BRIDGE = "_interp_bridge"


def bridge(model: Any, tokenizer: Any, name: str) -> tuple[Any, torch.Tensor | None]:
    """The bridge around `model`, and the logits that it gave on the probe tokens before it was rewritten."""
    if _BRIDGE in vars(model):
        return vars(model)[_BRIDGE], None
    if any(type(module).__module__.startswith("transformer_lens") for module in model.modules()):
        raise InterpError(f"TransformerLens has wrapped this {name} already: pass its TransformerBridge instead.")
    check_decoder(model.config, name)
    if model.get_output_embeddings() is None:
        raise UnsupportedError(f"{name} has no language-model head: load it with AutoModelForCausalLM.")
    architecture = _architecture(model, name)
    model.eval()
    with refusing(f"TransformerLens cannot bridge {name} ({type(model).__name__})"), torch.no_grad():
        model.set_attn_implementation("eager")
        embedding = model.get_input_embeddings().weight
        Precision.of(model).apply(model, model.modules(), embedding.dtype, at_least_float32(embedding.dtype))
        with without_autocast():
            expected = model(probe_tokens(len(embedding)).to("cpu" if embedding.is_meta else embedding.device)).logits
        # Not `boot_transformers`, which may pip-install torchvision for a multimodal model.
        with Precision.of(model).surviving_patches(model), ExitStack() as stack:
            for module, weight in readable_weights(model, embedding.dtype):
                stack.enter_context(replaced(module, "weight", weight))
            bridge = build_bridge_from_module(
                model, architecture, hf_config=model.config, tokenizer=_expendable(tokenizer), model_name=name
            )
    return bridge, expected


def remember(model: Any, tl: Any) -> None:
    """Keep the bridge of an accepted model, so that loading that model again wraps nothing twice."""
    vars(model)[_BRIDGE] = tl


def check_decoder(config: Any, name: str) -> None:
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    custom = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or custom or config.model_type == "mistral3"
    if encoder or config.is_encoder_decoder or not causal:
        kind = "an encoder-decoder" if config.is_encoder_decoder else "an encoder" if encoder else "another kind of"
        raise UnsupportedError(f"{name} is {kind} model ({config.model_type}): interp needs a causal language model.")


def _architecture(model: Any, name: str) -> str:
    """The nearest class that TransformerLens knows. For a subclass, the comparison of logits tells if that will do."""
    ArchitectureAdapterFactory.discover_entry_points()
    for kind in type(model).__mro__:
        if (architecture := _SAME_AS.get(kind.__name__, kind.__name__)) in ArchitectureAdapterFactory._adapters:
            return architecture
    raise UnsupportedError(
        f"TransformerLens has no adapter for {name} ({type(model).__name__}): upgrade transformer-lens, "
        "or use a checkpoint of an architecture that it has."
    )


def _expendable(tokenizer: Any) -> Any:
    """A copy for the bridge to alter. To add a BOS, version 3 reloads it by a name that one built in memory lacks."""
    copied = copy.deepcopy(tokenizer)
    if not copied.name_or_path and copied.bos_token is not None:
        copied.add_bos_token = True
        copied.init_kwargs.update(name_or_path="", add_bos_token=True)
    return copied


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    try:
        yield
    except (InterpError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(f"{problem}: {first_line(error)}") from error


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
