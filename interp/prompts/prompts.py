"""`Prompts`: texts, their anchors, and a table with a row for each."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from interp.errors import InterpError, check_choice
from interp.prompts import display, spans
from interp.prompts.spans import Spans
from interp.prompts.tokens import BUILT_IN_ANCHORS


class Prompts:
    """Texts with anchors: named spans of characters, which each model resolves to its own tokens.

        Prompts.from_template("The {subject} is in", [{"subject": "Eiffel Tower"}])
        Prompts(["The Eiffel Tower is in"], spans=[{"subject": (4, 16)}])
        Prompts(["The Eiffel Tower is in"]).with_anchor("subject", "Eiffel Tower")

    The anchors `first`, `last` and `all` always exist, and count a BOS token where there is one. An anchor covers
    every token that its span touches. `chat` marks texts that a chat template has written, which get no added BOS.
    """

    def __init__(
        self,
        texts: str | Iterable[str],
        *,
        spans: Sequence[Mapping[str, Any]] | None = None,
        table: pd.DataFrame | None = None,
        chat: bool = False,
    ) -> None:
        if isinstance(texts, pd.DataFrame | Mapping) or not isinstance(texts, Iterable):
            raise InterpError(f"Prompts are made of strings, not of a {type(texts).__name__}: pass a list of texts.")
        self.texts: tuple[str, ...] = (texts,) if isinstance(texts, str) else tuple(texts)
        if not self.texts:
            raise InterpError("Prompts need at least one text.")
        for index, text in enumerate(self.texts):
            if not isinstance(text, str) or not text:
                raise InterpError(f"A prompt must be a string with something in it, but example {index} is {text!r}.")
        self.chat = chat
        self.table = pd.DataFrame(index=range(len(self))) if table is None else table.reset_index(drop=True)
        self._check_length("table rows", self.table)
        if "prompt" not in self.table:
            self.table["prompt"] = list(self.texts)
        self.ambiguous: dict[str, str] = {}
        self.spans: tuple[Spans, ...] = tuple({} for _ in self.texts)
        if spans is not None:
            self._check_length("sets of spans", spans)
            self.spans = tuple(self._checked(index, given) for index, given in enumerate(spans))

    @classmethod
    def from_template(cls, template: str, rows: pd.DataFrame | Iterable[Mapping[str, Any]]) -> "Prompts":
        """Fill `template` from each row. Every field becomes an anchor, and every row a row of `.table`.

        A field that the template uses twice, such as `{name}`, gives the anchors `name_1` and `name_2`.
        """
        records = rows.to_dict("records") if isinstance(rows, pd.DataFrame) else list(rows)
        if not all(isinstance(row, Mapping) for row in records):
            raise InterpError("rows must be a DataFrame or a list of dicts, such as [{'subject': 'Paris'}].")
        texts, anchors, ambiguous = [], [], {}
        for index, row in enumerate(records):
            text, fields = spans.fill(template, row, f"example {index}")
            named = {field: found[0] for field, found in fields.items() if len(found) == 1}
            for field in fields.keys() - named.keys():
                numbered = {f"{field}_{number}": span for number, span in enumerate(fields[field], 1)}
                if numbered.keys() & fields.keys():
                    raise InterpError(f"{{{field}}} repeats, so the names {', '.join(numbered)} are taken: rename one.")
                ambiguous[field] = f"the template has it {len(numbered)} times, so use {' or '.join(numbered)}"
                named |= numbered
            texts.append(text)
            anchors.append(named)
        prompts = cls(texts, spans=anchors, table=rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(records))
        prompts.ambiguous = ambiguous
        return prompts

    def with_anchor(self, name: str, substring: str | Iterable[str], *, occurrence: int | None = None) -> "Prompts":
        """Add an anchor where `substring` (one for all, or one for each example) stands as whole words.

        If it stands there more than once, `occurrence` says which is meant: 0 is the first, -1 the last.
        """
        wanted = [substring] * len(self) if isinstance(substring, str) else list(substring)
        self._check_length("substrings", wanted)
        added = []
        for index, (text, word) in enumerate(zip(self.texts, wanted, strict=True)):
            where = f"Anchor {name!r}: {word!r}"
            if not isinstance(word, str) or not word:
                raise InterpError(f"{where} is no text to look for in {self.label(index)}.")
            found = spans.find(text, word)
            if not found:
                inside = spans.find(text, word, whole_words=False)
                reason = "is only part of a longer word (give explicit spans for that)" if inside else "is missing"
                raise InterpError(f"{where} {reason} in {self.label(index)}.")
            if len(found) > 1 if occurrence is None else not -len(found) <= occurrence < len(found):
                raise InterpError(
                    f"{where} occurs {len(found)} times in {self.label(index)}: choose with occurrence=0 "
                    f"to {len(found) - 1}."
                )
            added.append(self.spans[index] | self._checked(index, {name: found[occurrence or 0]}))
        changed = self._rewritten(self.texts, added)
        changed.ambiguous.pop(name, None)
        return changed

    def as_chat(self, model: Any, *, system: str | None = None, prefill: str = "") -> "Prompts":
        """Make each text the user's turn in the chat template of `model` (or of a tokenizer), keeping its anchors.

        The text itself becomes the anchor `message`. `prefill` starts the assistant's reply.
        """
        tokenizer = getattr(model, "tokenizer", model)
        if self.chat or not getattr(tokenizer, "chat_template", None):
            reason = "These prompts are chat text already" if self.chat else "This tokenizer has no chat template"
            raise InterpError(f"{reason}: use the prompts as they are.")
        opening = [] if system is None else [{"role": "system", "content": system}]

        def render(content: str) -> str:
            turns = [*opening, {"role": "user", "content": content}]
            return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))

        # A marker shows where the message goes; searching for the message could find it in the system prompt.
        start = render("\ue000").index("\ue000")
        texts, moved = [], []
        for index, (text, anchors) in enumerate(zip(self.texts, self.spans, strict=True)):
            whole = render(text)
            kept = text if whole.startswith(text, start) else text.strip()
            if not whole.startswith(kept, start):
                raise InterpError(f"The chat template rewrites {self.label(index)}, so its anchors would be lost.")
            shift, end = start - text.index(kept), start + len(kept)
            inside = {
                name: tuple((min(max(a + shift, start), end), min(max(b + shift, start), end)) for a, b in pieces)
                for name, pieces in anchors.items()
            }
            texts.append(whole + prefill)
            moved.append({"message": ((start, end),)} | inside)
        changed = self._rewritten(texts, moved)
        changed.chat = True
        return changed

    def swap(self, anchor: str, *, seed: int = 0) -> "Prompts":
        """A counterfactual: each example takes the text of `anchor` from a random example where it reads otherwise.

        The column `swapped_from` names that example. The other columns still describe the original.
        """
        values = np.array([self.text_at(anchor, index) for index in range(len(self))], dtype=object)
        if len(set(values)) < 2:
            raise InterpError(f"Anchor {anchor!r} reads {values[0]!r} in every example, so there is nothing to swap.")
        rng = np.random.default_rng(seed)
        donors = [int(rng.choice(np.flatnonzero(values != value))) for value in values]
        changed = self.replace(anchor, list(values[donors]))
        changed.table["swapped_from"] = donors
        return changed

    def replace(self, anchor: str, values: str | Iterable[str]) -> "Prompts":
        """Write new text (one for all, or one for each example) in place of `anchor`. Other anchors move with it."""
        new = [values] * len(self) if isinstance(values, str) else list(values)
        self._check_length("values", new)
        texts, anchors = list(self.texts), list(self.spans)
        for index, value in enumerate(new):
            self.text_at(anchor, index)
            for span in reversed(self.spans[index][anchor]):
                texts[index], anchors[index] = spans.replace(texts[index], anchors[index], span, value)
        changed = self._rewritten(texts, anchors)
        if anchor in changed.table:
            changed.table[anchor] = new
        return changed

    def text_at(self, anchor: str, index: int) -> str:
        """What `anchor` reads in one example."""
        if anchor in self.ambiguous:
            raise InterpError(f"Anchor {anchor!r} is ambiguous in {self.label(index)}: {self.ambiguous[anchor]}.")
        check_choice("anchor", anchor, [name for name in self.anchors if name not in BUILT_IN_ANCHORS])
        pieces = {self.texts[index][start:end] for start, end in self.spans[index].get(anchor, ())}
        if len(pieces) != 1:
            raise InterpError(f"Anchor {anchor!r} is {'in pieces' if pieces else 'missing'} in {self.label(index)}.")
        return pieces.pop()

    @property
    def anchors(self) -> tuple[str, ...]:
        """The name of every anchor that any example has."""
        return (*dict.fromkeys(name for anchors in self.spans for name in anchors), *BUILT_IN_ANCHORS)

    def label(self, index: int) -> str:
        """How an error names an example."""
        text = self.texts[index]
        return f"example {index} ({text if len(text) <= 70 else '…' + text[-69:]!r})"

    def show(self, model: Any, *, limit: int = 10) -> display.TokenView:
        """The tokens of the first `limit` examples as `model` reads them, with their anchors marked."""
        return display.TokenView(model.encode(self[:limit]), model.tokenizer, len(self))

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, key: Any) -> "Prompts":
        """The examples at an index, a slice, a list of indices or a boolean mask."""
        rows = np.atleast_1d(np.arange(len(self))[key if isinstance(key, slice) else np.asarray(key)])
        if not len(rows):
            raise InterpError("That selection leaves no example.")
        chosen = copy.copy(self)
        chosen.texts, chosen.spans = tuple(self.texts[i] for i in rows), tuple(self.spans[i] for i in rows)
        chosen.table = self.table.iloc[rows].reset_index(drop=True)
        return chosen

    def __repr__(self) -> str:
        return f"Prompts({len(self)} examples, anchors: {', '.join(self.anchors)})"

    def _repr_html_(self) -> str:
        return display.texts_html(repr(self), self.texts, self.spans)

    def _check_length(self, what: str, values: Any) -> None:
        if len(values) != len(self):
            raise InterpError(f"There are {len(self)} prompts but {len(values)} {what}: give one for each.")

    def _checked(self, index: int, given: Mapping[str, Any]) -> Spans:
        if not isinstance(given, Mapping):
            raise InterpError("spans must be a dict for each example, such as [{'subject': (4, 16)}].")
        for name in given.keys() & {*BUILT_IN_ANCHORS, "each"}:
            raise InterpError(f"{name!r} has a fixed meaning as an anchor: choose another name.")
        return {name: spans.checked(span, self.texts[index], name, self.label(index)) for name, span in given.items()}

    def _rewritten(self, texts: Sequence[str], anchors: Sequence[Spans]) -> "Prompts":
        changed = copy.copy(self)
        changed.texts, changed.spans = tuple(texts), tuple(anchors)
        changed.table, changed.ambiguous = self.table.copy(), dict(self.ambiguous)
        if "prompt" in self.table and tuple(self.table["prompt"]) == self.texts:
            changed.table["prompt"] = list(texts)
        return changed
