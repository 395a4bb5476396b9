"""Sites of a plain transformers model, read and edited with torch's own hooks."""

from contextlib import contextmanager

import torch


def blocks(plain):
    for path in ("transformer.h", "gpt_neox.layers", "model.language_model.layers", "model.layers"):
        try:
            return plain.get_submodule(path)
        except AttributeError:
            continue
    raise LookupError(type(plain).__name__)


def _first(module, *paths):
    names = dict(module.named_modules())
    return next(names[path] for path in paths if path in names)


def place(plain, site, layer):
    """The module that carries a site, and whether the site is its input."""
    block = blocks(plain)[layer]
    projection = _first(block, "attn.c_proj", "attention.dense", "self_attn.o_proj")
    normed_after = hasattr(block, "post_feedforward_layernorm")
    return {
        "resid_pre": (block, True),
        "resid_post": (block, False),
        "head": (projection, True),
        "attn_out": (block.post_attention_layernorm if normed_after else projection, False),
        "mlp_out": (block.post_feedforward_layernorm if normed_after else block.mlp, False),
        "gate": (_first(block, "mlp.act", "mlp.act_fn"), False),
        "neuron": (_first(block, "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.down_proj"), True),
    }[site]


SITES = ("resid_pre", "resid_post", "head", "attn_out", "mlp_out", "gate", "neuron")


@contextmanager
def hooked(plain, site, layer, fn):
    """While inside, the site's `(batch, pos, unit)` activations become `fn(a copy of them)`."""
    module, is_input = place(plain, site, layer)
    if is_input:
        handle = module.register_forward_pre_hook(lambda _, args: (fn(args[0].clone()), *args[1:]))
    else:
        handle = module.register_forward_hook(lambda _, args, out: fn(out.clone()))
    try:
        yield
    finally:
        handle.remove()


@torch.no_grad()
def read(plain, site, layer, ids):
    seen = []
    with hooked(plain, site, layer, lambda x: seen.append(x[0]) or x):
        plain(torch.tensor(ids)[None])
    return seen[0]


@torch.no_grad()
def logp(plain, ids, target, **options):
    """The summed log-probability of the `target` ids after `ids`."""
    logits = plain(torch.tensor([*ids, *target[:-1]])[None], **options).logits[0, len(ids) - 1 :]
    return float(logits.log_softmax(-1)[range(len(target)), list(target)].sum())


@contextmanager
def blocked(plain, layers, queries, keys, heads=slice(None)):
    """While inside, the attention mask of those layers also hides `keys` from `queries`."""
    n_heads = plain.config.get_text_config().num_attention_heads

    def hide(module, args, kwargs):
        mask = kwargs["attention_mask"].repeat(1, n_heads, 1, 1)
        for query in queries:
            for key in keys:
                mask[:, heads, query, key] = -torch.inf
        return args, kwargs | {"attention_mask": mask}

    modules = [_first(blocks(plain)[layer], "attn", "attention", "self_attn") for layer in layers]
    handles = [module.register_forward_pre_hook(hide, with_kwargs=True) for module in modules]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
