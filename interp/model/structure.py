"""What must stay as it was when TransformerLens wrapped a model, since TransformerLens would not follow a change."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from interp.errors import UnsupportedError
from interp.model.attach import unwrapped
from interp.model.fused import FUSED_NAMES
from interp.model.projections import is_adapted

_KEY = "_interp_structure"
_WAY_ON = "change a fresh copy before ip.load, or change the weights in place"


class Structure:
    def __init__(self, tl: Any) -> None:
        self.config = tl.original_model.config.get_text_config()
        self.attention, self.n_layers = self.config._attn_implementation, len(tl.blocks)
        self.slots = [
            (layer, owner, name, child)
            for layer, block in enumerate(tl.blocks)
            for owner, name, child in _fixed_slots(block)
        ]

    @staticmethod
    def of(tl: Any) -> "Structure":
        if _KEY not in vars(tl):
            vars(tl)[_KEY] = Structure(tl)
        return vars(tl)[_KEY]

    def keep(self, tl: Any) -> None:
        """Put back the kind of attention, which decides the masks, and the wrappers of merged adapters.

        Any other change is refused.
        """
        if self.config._attn_implementation != self.attention:
            self.config._attn_implementation = self.attention
        if len(tl.blocks) != self.n_layers:
            raise UnsupportedError(f"Layers were added or removed after loading: {_WAY_ON}.")
        for layer, owner, name, child in self.slots:
            if (now := owner._modules.get(name)) is child:
                continue
            if getattr(adapted := unwrapped(child), "merged", False) and now is adapted.get_base_layer():
                owner._modules[name] = child  # after `merge_and_unload` it applies the same weights, and has the hooks
            else:
                raise UnsupportedError(
                    f"{name} of layer {layer} was replaced or unloaded after loading, which TransformerLens does not "
                    f"follow: {_WAY_ON}."
                )


def _fixed_slots(block: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    """The wrapped projections that would go on running if something else took their place.

    Those are the ones in an attention or an MLP that TransformerLens computes itself, and those with an adapter, whose
    wrapper peft's `unload` takes for the adapter. A new fused projection is split again, and so is followed.
    """
    computed = {unwrapped(module) for module in block.modules() if _is_reimplemented(module)}
    for owner in block.modules():
        for name, child in owner._modules.items():
            is_wrapped = child is not None and (inner := unwrapped(child)) is not child
            if is_wrapped and (is_adapted(inner) or (owner in computed and name not in FUSED_NAMES)):
                yield owner, name, child


def _is_reimplemented(module: nn.Module) -> bool:
    is_attention = any(hasattr(type(module), name) for name in ("_reconstruct_attention", "_pre_output_projection"))
    return is_attention or "split_gate_up_matrix" in vars(module)
