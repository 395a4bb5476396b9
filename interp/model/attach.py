"""Putting hooks on a model for a while, without disturbing those of the user."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

Hook = tuple[str, Callable[..., Any]]

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


@contextmanager
def attached(points: Mapping[str, Any], hooks: Iterable[Hook]) -> Iterator[None]:
    """Add `hooks`, and remove exactly those afterwards. TransformerLens's own clean-up takes others with it."""
    added = []
    try:
        for name, function in hooks:
            points[name].add_hook(function)
            added.append((points[name], points[name].fwd_hooks[-1]))
        yield
    finally:
        for point, handle in added:
            handle.hook.remove()
            point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


@contextmanager
def replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    """Give one module another attribute, such as its `forward`, for a while."""
    state = vars(module)
    had, before = name in state, state.get(name)
    state[name] = value
    try:
        yield
    finally:
        if had:
            state[name] = before
        else:
            del state[name]


def wrap(module: nn.Module, wrapper: Callable[..., Any], *given: Any, method: str = "forward") -> None:
    """From now on, a call of `method` is `wrapper(*given, the method as it was, its arguments)`.

    The wrapper goes inside Accelerate's own, where offloaded weights are in memory. A deep copy gets its own.
    """
    if method == "forward" and "_old_forward" in vars(module):
        method = "_old_forward"
    original = getattr(module, method)
    vars(module)[method] = wrapped = partial(wrapper, *given, original)
    vars(wrapped)["__wrapped__"] = original  # transformers reads the arguments that a `forward` takes


def unwrapped(module: Any) -> Any:
    """The transformers module inside a TransformerLens component, or `module` itself."""
    while (inner := getattr(module, "_modules", {}).get("_original_component")) is not None:
        module = inner
    return module


def hooked_modules(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules that carry a hook of the user's, whether added through TransformerLens or through torch."""
    return [
        module
        for module in modules
        if (module._forward_hooks or module._forward_pre_hooks)
        and (vars(module).get("fwd_hooks") or any(_foreign(vars(module)[table]) for table in _HOOK_TABLES))
    ]


@contextmanager
def suspended(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Silence the user's hooks while the bare model is examined."""
    with ExitStack() as stack:
        for module in hooked_modules(modules):
            for table in _HOOK_TABLES:
                hooks = vars(module)[table]
                silenced = list(hooks) if "fwd_hooks" in vars(module) else _foreign(hooks)
                kept = OrderedDict((key, hook) for key, hook in hooks.items() if key not in silenced)
                stack.enter_context(replaced(module, table, kept))
        yield


def _foreign(hooks: Mapping[int, Any]) -> list[int]:
    libraries = ("transformer_lens.", "transformers.", "accelerate.")
    return [
        key
        for key, hook in hooks.items()
        if not (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith(libraries)
    ]
