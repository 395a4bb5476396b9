"""Applies the ops of many jobs, and records their reads, wherever their tokens lie in a batch.

A *slot* numbers a token that is computed. A job's *table* gives the slot at each of its positions, and a `Layout`
says where slots lie in the batch that is running. The plain and the tuned run differ only in those two.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from interp.engine.jobs import Block, Change, Op, Read
from interp.model import Model
from interp.model.attach import Hook
from interp.model.numerics import check_finite
from interp.model.sites import SCORES
from interp.model.taps import Tap, site_hooks
from interp.prompts.tokens import Ints


@dataclass(frozen=True)
class Layout:
    where: Ints  # for each slot, its token index in the batch, or -1
    key_positions: Callable[[Ints], Ints]  # for these tokens, the position of each key column, or -1 if not theirs


class _Recording:
    """The rows that all reads need at one site and layer, which may arrive over several batches."""

    def __init__(self, requests: list[tuple[Ints, Read, dict[int, Tensor]]]) -> None:
        self.requests = requests
        wanted = np.concatenate([table[read.positions] for table, read, _ in requests])
        self.slots, self.order = np.unique(wanted, return_inverse=True)
        self.longest = max(len(table) for table, _, _ in requests)
        self.rows: Tensor | None = None
        self.missing = len(self.slots)

    def add(self, here: Ints, rows: Tensor, layer: int) -> None:
        if self.rows is None:
            self.rows = rows.new_empty(len(self.slots), *rows.shape[1:])
        self.rows[torch.from_numpy(here)] = rows
        self.missing -= len(here)
        if self.missing:
            return
        check_finite(self.rows, rows.dtype, f"{self.requests[0][1].site} in layer {layer}")
        end = 0
        for table, read, kept in self.requests:
            start, end = end, end + len(read.positions)
            part = self.rows[torch.from_numpy(self.order[start:end])].float()
            part = part[..., : len(table)] if read.site == "pattern" else part
            kept[layer] = part if read.reduce is None else read.reduce(part).clone()
        self.rows = None


class Visitor:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.layout: Layout | None = None  # None while tokens run only for their keys and values
        self._ops: dict[tuple[str, int], list[tuple[Ints, Op]]] = defaultdict(list)
        self._reads: dict[tuple[str, int], list[tuple[Ints, Read, dict[int, Tensor]]]] = defaultdict(list)
        self._first_slots: dict[tuple[str, int], Ints] = {}
        self._recordings: dict[tuple[str, int], _Recording] = {}
        self._emptied: tuple[Tensor, Tensor] | None = None

    def add_ops(self, table: Ints, ops: Sequence[Op], layers: range) -> None:
        """Apply `ops` within `layers`. All the positions of an op must run in one batch."""
        for op in ops:
            for layer in op.layers:
                if layer in layers and len(op.positions):
                    self._ops[op.site, layer].append((table, op))

    def add_read(self, table_at: Callable[[int], Ints], read: Read) -> Callable[[], Tensor]:
        """Record `read`, and return what fetches its result after the run."""
        kept: dict[int, Tensor] = {}
        for layer in read.layers:
            self._reads[read.site, layer].append((table_at(layer), read, kept))
        return lambda: torch.stack([kept[layer].to(self.model.device) for layer in read.layers]).cpu()

    def wanted(self) -> set[tuple[str, int]]:
        """The sites and layers to visit, once the model is known to have them."""
        for places, edit in ((self._ops, True), (self._reads, False)):
            for site, layer in places:
                self.model.survey.check(site, [layer], edit=edit)
        return {*self._ops, *self._reads, *(("pattern", layer) for site, layer in self._ops if site == SCORES)}

    def hooks(self) -> list[Hook]:
        return site_hooks(self.model.weights, self.wanted(), self.visit)

    def visit(self, site: str, layer: int, tap: Tap) -> None:
        layout, place = self.layout, (site, layer)
        if layout is None:
            return
        if site == "pattern" and self._emptied is not None:
            (index, emptied), self._emptied = self._emptied, None
            tap.set(index, tap.get(index).masked_fill(emptied, 0))
        if place in self._ops:
            if place not in self._first_slots:
                self._first_slots[place] = np.array([table[op.positions[0]] for table, op in self._ops[place]])
            present = [self._ops[place][i] for i in np.flatnonzero(layout.where[self._first_slots[place]] >= 0)]
            if blocks := [(table, op) for table, op in present if isinstance(op, Block)]:
                self._block(tap, layout, blocks)
            for table, op in present:
                if isinstance(op, Change):
                    _change(tap, layout, table, op, layer)
        if place in self._reads:
            if place not in self._recordings:
                self._recordings[place] = _Recording(self._reads[place])
            recording = self._recordings[place]
            tokens = layout.where[recording.slots]
            if len(here := np.flatnonzero(tokens >= 0)):
                rows = tap.get(torch.from_numpy(tokens[here]))
                if site == "pattern":
                    rows = _by_position(rows, _columns(layout, tokens[here], rows), recording.longest)
                recording.add(here, rows, layer)

    def _block(self, tap: Tap, layout: Layout, blocks: list[tuple[Ints, Block]]) -> None:
        tokens, row_of = np.unique(
            np.concatenate([layout.where[table[op.positions]] for table, op in blocks]), return_inverse=True
        )
        index = torch.from_numpy(tokens)
        scores = tap.get(index)
        n_heads = scores.shape[1] if any(op.heads is not None for _, op in blocks) else 1
        # One more position than exists, never blocked, for the key columns marked -1.
        by_position = np.zeros((len(tokens), n_heads, max(len(table) for table, _ in blocks) + 1), dtype=bool)
        end = 0
        for _, op in blocks:
            start, end = end, end + len(op.positions)
            heads = np.arange(n_heads) if op.heads is None else np.array(op.heads)
            by_position[row_of[start:end, None, None], heads[:, None], op.keys] = True
        blocked = np.take_along_axis(by_position, layout.key_positions(tokens)[:, None], axis=2)
        # Masked scores are finite, and would win over -inf in a row with nothing else left.
        hidden = torch.from_numpy(blocked).to(scores.device) | (scores <= torch.finfo(scores.dtype).min / 2)
        emptied = hidden.all(-1, keepdim=True)
        tap.set(index, scores.masked_fill(hidden, -torch.inf).masked_fill(emptied, 0))
        self._emptied = (index, emptied)


def _change(tap: Tap, layout: Layout, table: Ints, op: Change, layer: int) -> None:
    tokens = layout.where[table[op.positions]]
    index = torch.from_numpy(tokens)
    rows = tap.get(index)
    if op.site != "pattern":
        tap.set(index, op.fn(rows, layer))
        return
    columns = _columns(layout, tokens, rows)
    changed = op.fn(_by_position(rows, columns, len(table)), layer)
    tap.set(index, torch.nn.functional.pad(changed, (1, 0)).gather(2, columns))


def _columns(layout: Layout, tokens: Ints, pattern: Tensor) -> Tensor:
    """For each key column, its position plus 1, or 0 where the query cannot see it."""
    return torch.from_numpy(layout.key_positions(tokens) + 1).to(pattern.device)[:, None].expand_as(pattern)


def _by_position(pattern: Tensor, columns: Tensor, length: int) -> Tensor:
    return pattern.new_zeros(*pattern.shape[:2], length + 1).scatter(2, columns, pattern)[..., 1:].contiguous()
