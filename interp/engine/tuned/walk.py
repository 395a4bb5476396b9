"""The tuned run: a forest of jobs, taken through the model's own blocks one layer at a time."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.engine.jobs import Job, Output
from interp.engine.memory import Limits
from interp.engine.predictions import Requests, score
from interp.engine.slots import Layout
from interp.engine.tuned.forest import Forest, Need
from interp.engine.tuned.packing import KeysWritten, KeyValuePool, Packing, batches
from interp.engine.visiting.visitor import AllVisited, Visitor
from interp.model import Model
from interp.model.attach import attached
from interp.model.kernels import fast_products, fused_gelu
from interp.model.replay import Replay
from interp.prompts.tokens import Ints

_PACKINGS_SHARE = 8  # packings are kept for the next layer in up to this fraction of a wave's bytes


def run_tuned(model: Model, jobs: Sequence[Job], limits: Limits) -> list[Output]:
    forest = Forest(jobs)
    rows = [forest.row_of[job] for job in jobs]
    scored = [number for number, job in enumerate(jobs) if job.score]
    requests = Requests(np.array(rows)[scored], [job.score for job in jobs if job.score])
    needs: list[Need] = [(requests.rows, requests.positions, model.n_layers)] if scored else []
    for reference in {one.reference for one in requests.scores}:
        if reference and reference.score:
            compared = reference.score.positions[: reference.score.compared]
            needs.append((forest.row_of[reference], compared, model.n_layers))
    for row, job in zip(rows, jobs, strict=True):
        for gather in job.gathers:
            needs.append((row, gather.positions, max(gather.place.layers) + 1))
    if not needs:
        return [Output() for _ in jobs]
    forest.need(needs)

    visitor, walk = Visitor(model, forest.tables, forest.jobs, rows), Walk(model, forest, limits)
    with fast_products(model.linear_modules):
        walk.run(visitor, only_reads=not scored and not torch.is_grad_enabled())
        numbers, objective = score(model, forest.tables, forest.row_of, requests, walk.unembed, limits.logit_tokens)
    outputs = visitor.outputs(rows, objective)
    for number, found in zip(scored, numbers, strict=True):
        outputs[number].score = found
    return outputs


class Walk:
    """Computes what a forest needs. With `keep_keys`, a later `run` can add tokens that attend to earlier ones."""

    def __init__(self, model: Model, forest: Forest, limits: Limits, *, keep_keys: bool = False) -> None:
        self.model, self.forest, self.limits = model, forest, limits
        if "replay" not in model.verdicts:
            model.verdicts["replay"] = Replay(model)
        self.replay: Replay = model.verdicts["replay"]
        # Writing a layer's keys over the last one's saves memory, unless they are needed again or hold a graph.
        separate = keep_keys or torch.is_grad_enabled()
        shared = KeyValuePool(len(forest))
        self.pools = [KeyValuePool(len(forest)) if separate else shared for _ in range(model.n_layers)]

    def run(self, visitor: Visitor, *, only_reads: bool = False) -> None:
        """With `only_reads`, the deepest block is run no further than its last site that is read."""
        forest, batch_tokens = self.forest, self.limits.batch_tokens
        live = np.flatnonzero(forest.keys_until > forest.birth)
        depth = int(forest.keys_until.max())
        self._embed(live, depth)
        first_visible = self.replay.first_visible(forest.tables.slots.shape[1])
        birth, until, keys_until = forest.birth[live], forest.until[live], forest.keys_until[live]
        packings: dict[bytes, Packing] = {}
        with attached(self.model.points, visitor.hooks()), fused_gelu(self.model.modules, self.model.compute):
            for layer in range(depth):
                if layer and len(born := live[birth == layer]):
                    self._stream[self._rows(born)] = self._stream[self._rows(forest.origin[born])]
                pool, alive = self.pools[layer], birth <= layer
                for slots in batches(forest, live[alive & (until <= layer) & (layer < keys_until)], batch_tokens):
                    visitor.layout, pool.writing, pool.reading = Layout(slots), slots, None
                    with suppress(KeysWritten):
                        self._block(layer, slots[None], None)
                earlier, packings, room = packings, {}, self.limits.wave_bytes // _PACKINGS_SHARE
                for slots in batches(forest, live[alive & (layer < until)], batch_tokens):
                    packing = earlier.pop(slots.tobytes(), None) or Packing(forest, slots, self.model.d_head)
                    if (room := room - packing.nbytes) > 0:
                        packings[slots.tobytes()] = packing
                    visitor.layout, pool.writing, pool.reading = packing.layout, slots, packing.keys
                    if only_reads and layer == depth - 1:
                        visitor.stop_within(layer)
                    with suppress(AllVisited):
                        out = self._block(layer, packing.rows, packing.mask(first_visible[layer], self._stream))
                        self._stream[self._rows(slots)] = out.flatten(0, 1)[: len(slots)].to(self._stream)
        visitor.check_fired(depth)

    def unembed(self, slots: Ints, columns: Tensor | None) -> Float[Tensor, "token column"]:
        return self.replay.unembed(self._stream[self._rows(slots)], columns)

    def _embed(self, live: Ints, depth: int) -> None:
        """Start the stream of each live slot. A branch's slots are embedded once, as those that they come from."""
        forest = self.forest
        embedded, input_rows = np.unique(forest.origin[live], return_inverse=True)
        ids, position_ids = (torch.from_numpy(column[embedded]) for column in (forest.ids, forest.position_ids))
        self._inputs = self.replay.embed(ids, position_ids, depth)
        self._row, self._input_row = np.full((2, len(forest)), -1)
        self._row[live], self._input_row[live] = np.arange(len(live)), input_rows
        self._stream = self._inputs.stream[torch.from_numpy(input_rows)]

    def _block(self, layer: int, slots: Ints, mask: Tensor | None) -> Float[Tensor, "row width d_model"]:
        rows = torch.from_numpy(self._input_row[slots])
        return self.replay.block(layer, self._inputs, rows, self._stream[self._rows(slots)], mask, self.pools[layer])

    def _rows(self, slots: Ints) -> Tensor:
        return torch.from_numpy(self._row[slots])
