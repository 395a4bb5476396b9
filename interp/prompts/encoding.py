"""From text to tokens: the BOS rule, anchors through offsets, and targets."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from interp.errors import InterpError, warn
from interp.prompts.prompts import Prompts
from interp.prompts.spans import Span, in_word
from interp.prompts.tokens import Ints, Tokens

_BATCH = 256  # the tokenizer's output for a text is far larger than the ids that are kept


def encode(prompts: Prompts, tokenizer: Any, bos: int | None) -> list[Tokens]:
    """Tokenize `prompts`. Plain text starts with `bos` once, if given; chat text is left as its template wrote it."""
    openers = {bos, _chat_opener(tokenizer)}
    examples = []
    for first in range(0, len(prompts), _BATCH):
        texts = list(prompts.texts[first : first + _BATCH])
        encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for index, (ids, offsets) in enumerate(
            zip(encoded["input_ids"], encoded["offset_mapping"], strict=True), first
        ):
            if not ids:
                raise InterpError(f"The tokenizer makes no token of {prompts.label(index)}.")
            if bos is not None and not prompts.chat and ids[0] not in openers:
                ids, offsets = [bos, *ids], [(0, 0), *offsets]
            edges = np.array(offsets)
            anchors = {name: _covered(prompts.texts[index], at, edges) for name, at in prompts.spans[index].items()}
            examples.append(Tokens(np.array(ids), anchors, prompts.label(index), ambiguous=prompts.ambiguous))
    return examples


def encode_continuation(text: str, tokenizer: Any) -> Ints:
    """The tokens of `text` as typed, where it follows other text.

    On its own, a SentencePiece tokenizer would put a space before it. So it is tokenized after a short lead that
    does not merge with it, and the lead is taken off again.
    """
    for lead in ("\n", "0", "."):
        before, both = tokenizer([lead, lead + text], add_special_tokens=False, verbose=False)["input_ids"]
        if both[: len(before)] == before and len(both) > len(before):
            return np.array(both[len(before) :])
    raise InterpError(f"The tokenizer makes no token of {text!r}.")


def decode_continuation(ids: Sequence[int], tokenizer: Any) -> str:
    """The text of `ids` where they follow other text, with the leading space that SentencePiece would drop."""
    lead = tokenizer.convert_tokens_to_ids(".")
    text = tokenizer.decode([lead, *ids], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return str(text).removeprefix(".")


def encode_targets(
    target: str | Iterable[str], examples: Sequence[Tokens], tokenizer: Any, *, name: str = "target"
) -> list[Ints]:
    """The tokens of each example's target, with a warning where a space is probably missing or misplaced."""
    targets = list(target) if isinstance(target, Iterable) and not isinstance(target, str) else [target] * len(examples)
    if len(targets) != len(examples):
        raise InterpError(f"There are {len(examples)} prompts but {len(targets)} {name}s: give one, or one for each.")
    doubts = []
    for text, example in zip(targets, examples, strict=True):
        if not isinstance(text, str) or not text:
            raise InterpError(f"The {name} must be a string with something in it, but {example.label} has {text!r}.")
        ending = tokenizer.decode(example.ids[-2:])[-1:]
        starts_word = text[0].isalpha() and in_word(text[0])
        if starts_word and ending and (ending in " ,.:;?!" or in_word(ending)):
            doubts.append(f"The {name} {text!r} of {example.label} is scored as typed. Did you mean {' ' + text!r}")
            doubts[-1] += ", with no space at the end of the prompt?" if ending == " " else "?"
    if doubts:
        warn(doubts[0] + (f" The same goes for {len(doubts) - 1} more." if len(doubts) > 1 else ""))
    encoded = {text: encode_continuation(text, tokenizer) for text in set(targets)}
    return [encoded[text] for text in targets]


def _covered(text: str, spans: Sequence[Span], edges: Ints) -> Ints:
    touched = np.zeros(len(edges), dtype=bool)
    for start, end in spans:
        piece = text[start:end]
        if piece.strip():  # a space at the edge of a span belongs to the neighbouring word's token
            start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        touched |= (edges[:, 0] < end) & (edges[:, 1] > start) & (start < end)
    return np.flatnonzero(touched)


def _chat_opener(tokenizer: Any) -> int | None:
    """The special token that this tokenizer's chat text starts with, by which such text is known unmarked."""
    if not getattr(tokenizer, "chat_template", None):
        return None
    text = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    first = tokenizer(text, add_special_tokens=False)["input_ids"][0]
    return int(first) if first in tokenizer.added_tokens_decoder else None
