"""`faithfulness`: how much of the model's score a circuit keeps, and how that grows with its size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from interp.circuits.circuit import AT, Circuit, anchors_of, mean_effects, ranked, warn_if_from_another_model
from interp.circuits.task import one_score, prompt_hashes, score_of
from interp.circuits.wiring import Ablation, Kept, Kind, Wiring, as_anchor
from interp.errors import InterpError, check_count, warn
from interp.experiments import (
    Experiment,
    Folder,
    Inputs,
    Metrics,
    Noised,
    Op,
    Outcome,
    Span,
    Target,
    origin_of,
    with_table,
)
from interp.experiments.budget import MAIN_SHARE, budget
from interp.experiments.edits.binding import columns_used, count_samples
from interp.experiments.rounding import noise_floors
from interp.experiments.scoring import SAME
from interp.model import Examples, Model
from interp.model.graph import ARROW, EMBED, Graph, parts_of
from interp.model.memory import check_memory
from interp.results import settings_of, stamp
from interp.settings import options
from interp.stats import bootstrap, check_draws, interval_variables, percentile_interval
from interp.stats.summaries import Groups, regrouped

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)  # of all edges, as in Mueller et al. 2025
RANKINGS = ("helpful", "magnitude")


def faithfulness(
    model: Model,
    circuit: Circuit | Iterable[str] | xr.Dataset,
    *,
    base: Examples | Noised,
    source: Examples | Noised | None = None,
    target: Target | None = None,
    contrast: Target | None = None,
    metric: Metrics | None = None,
    ablation: Kind | None = None,
    by: Any = "position",
    shares: Sequence[float] = SHARES,
    controls: int = 3,
    groups: Groups = None,
    seed: int = 0,
    folder: Folder = None,
) -> xr.Dataset:
    """(circuit − empty) / (full − empty): the share of the score that a circuit keeps, as a ratio of means.

        ip.circuits.faithfulness(model, effects, base=held_out, source=flipped, target=" Mary", contrast=" John")

    `circuit` is a `Circuit`, or names of edges or components. The other edges are ablated as `Circuit.against` says,
    given `source`, `ablation`, `by` and `seed`; a circuit that has its own ablation needs none of them. The score is as
    for `edges`. Returns `faithfulness` with its 95% interval, and `score`, `base_score` and `empty_score` by example.
    `control_faithfulness` is the mean of `controls` random circuits of the same size. Examples of one of the `groups`,
    a column of the table or a value for each prompt, are resampled together.

    Given a result of `edges`, it keeps the top `shares` of them in turn, and adds the dimensions `ranking` and `share`.
    `cpr` is the area under faithfulness with the most helpful edges first, and `cmd` that under |1 − faithfulness| with
    the largest first (Mueller et al. 2025). Both have intervals and controls. Edges that were ranked by anchor are
    kept at their own.

    Use other prompts than those that ranked the edges. Faithfulness passes 1 when edges that work against the task are
    left out, and it depends on the ablation, which the result's settings record.
    """
    check_draws("controls", controls, 0)
    check_count("seed", seed, 0)
    graph, inputs, rng = Graph(model), Inputs.of(model, base), np.random.default_rng(seed)
    scoring, name = one_score(model, inputs, target, contrast, metric)
    group = None if groups is None else _group_numbers(inputs, groups)
    is_curve = isinstance(circuit, xr.Dataset)
    if isinstance(circuit, xr.Dataset):
        coords, chosen, random = _by_size(graph, circuit, shares, controls, rng)
        _warn_if_partial(anchors_of(circuit), inputs)
        ranked_on, own = settings_of(circuit).get("ranked_on", ()), None
    else:
        circuit = circuit if isinstance(circuit, Circuit) else Circuit(circuit)
        warn_if_from_another_model(circuit.chosen_among, graph)
        coords, chosen = {}, [circuit.kept(graph)]
        random = [_random_like(graph, circuit, rng).kept(graph) for _ in range(controls)]
        ranked_on, own = settings_of(circuit.to_result()).get("ranked_on", ()), circuit.ablation
    how = _ablation(own, ablation, source, by, seed)
    if seen := len(set(ranked_on).intersection(prompt_hashes(inputs))):
        warn(f"{seen} of these prompts also ranked the edges, which flatters the circuit: test it on other prompts.")

    circuits = [Circuit().kept(graph), *chosen, *random]
    wiring = Wiring(graph, circuits, how.bind(model, inputs, scoring, alone=True))
    wiring.check_room(inputs)
    experiment = Experiment(model, inputs, scoring=scoring, cells=_Circuits(wiring, inputs, how))

    def row(outcome: Outcome) -> dict[str, np.ndarray]:
        return {"scores": score_of(scoring, name, np.vstack([outcome.scores, outcome.cells]))}

    packed = [{anchor: np.packbits(edges) for anchor, edges in kept.items()} for kept in circuits]
    recorded = {"circuits": packed, "ablation": how, "edits": inputs.edits, **scoring.recorded}
    recorded |= columns_used([] if how.kind == "source" else how.edits, inputs.table)
    sources = len(experiment) if how.kind == "source" else 0
    with options(memory=budget(model, MAIN_SHARE)):
        stored = experiment.tabulate(row, folder=folder, stage="faithfulness", settings=recorded, more_jobs=sources)
        floors = noise_floors(experiment, lambda some: {"score": xr.DataArray([row(one)["scores"] for one in some])})
    full, empty, scores, control = np.split(np.asarray(stored["scores"]), [1, 2, 2 + len(chosen)], axis=1)
    n, sizes = len(experiment), (len(coords["share"]),) if is_curve else ()
    dims = ("ranking", "share") if is_curve else ()
    variables = {"score": (("example", *dims), scores.reshape(n, *[len(coords[dim]) for dim in dims]))}
    variables |= {"base_score": (("example",), full[:, 0]), "empty_score": (("example",), empty[:, 0])}
    if controls:
        variables["control_score"] = ("example", "draw", *dims[1:]), control.reshape(n, controls, *sizes)
    result = xr.Dataset(variables, coords | {"example": np.arange(n)})
    if group is not None:
        result["group"] = "example", group.repeat(experiment.samples)
    result = _with_ratios(with_table(result, inputs.table, experiment.samples), seed).assign(floors)

    settings = {"ablation": how.kind, "by": how.by if how.kind in ("mean", "resample") else None, "score": name}
    settings |= {"controls": controls, "n_seen_in_ranking": seen, "n_kept": None if is_curve else len(circuit)}
    return stamp(result, "faithfulness", origin_of(model, inputs), seed=seed, **settings, **scoring.settings)


def _group_numbers(inputs: Inputs, groups: Groups) -> np.ndarray:
    by_prompt = with_table(xr.Dataset(coords={"example": np.arange(len(inputs.examples))}), inputs.table)
    return regrouped(by_prompt, groups)["group"].values


def _ablation(own: Ablation | None, kind: Kind | None, source: Any, by: Any, seed: int) -> Ablation:
    """The circuit's `own`, unless the arguments give another."""
    if own and kind is None:
        if source is None and isinstance(by, str) and by == "position":
            return own
        if own.kind != "source":
            raise InterpError(f"This circuit has its own {own.kind} ablation: with source= or by=, give ablation= too.")
    return Ablation(kind or "source", source, by, seed)


class _Circuits:
    """Each circuit as a cell."""

    def __init__(self, wiring: Wiring, inputs: Inputs, ablation: Ablation) -> None:
        self.wiring, self.count = wiring, len(wiring.circuits)
        self.samples = count_samples(inputs.edits, ablation.samples)

    def size(self, example: int) -> int:
        return self.count

    def prepare(self, rows: Sequence[tuple[int, int]]) -> None:
        self.wiring.ablated.prepare(rows)

    def ops(self, run: Span) -> Iterator[tuple[int, Sequence[Op]]]:
        notes = self.wiring.notes(run)
        return ((number, self.wiring.ops(number, run, notes)) for number in range(self.count))


def _by_size(
    graph: Graph, result: xr.Dataset, shares: Sequence[float], controls: int, rng: np.random.Generator
) -> tuple[dict[str, Any], list[Kept], list[Kept]]:
    """The curve's coordinates, its circuits for each ranking in turn, and the same for random rankings."""
    effects = mean_effects(result)
    if effects.sizes["edge"] != graph.n_edges:
        raise InterpError(
            f"A curve needs an effect for each of the model's {graph.n_edges:,} edges, and this result has "
            f"{effects.sizes['edge']:,}: run edges on this model without only=, or test Circuit.top(result, n)."
        )
    given = np.asarray(shares, dtype=object)
    if given.ndim != 1 or len(set(given)) < 2 or not all(isinstance(x, int | float) and 0 <= x <= 1 for x in given):
        raise InterpError(f"shares takes two or more numbers from 0 to 1, such as [0.01, 0.1, 1], not {shares!r}.")
    given = np.unique(given.astype(float))
    sizes, anchors = np.floor(np.round(given * effects.size, 6)).astype(int), anchors_of(result)
    n_circuits = (len(RANKINGS) + controls) * len(sizes)
    check_memory(2 * n_circuits * effects.size, f"Listing {n_circuits:,} circuits", "ask for fewer controls or shares")
    names, numbers = effects["edge"].values, np.arange(graph.n_edges)
    if not np.array_equal(names, graph.names(numbers)):
        numbers = np.array([graph.edge(name) for name in names.tolist()])
    numbers = (graph.n_edges * np.arange(len(anchors))[:, None] + numbers).ravel()  # among those of all anchors

    def nested(orders: Iterable[np.ndarray]) -> list[Kept]:
        places = (np.argsort(order).reshape(len(anchors), -1) for order in orders)
        return [dict(zip(anchors, place < size, strict=True)) for place in places for size in sizes]

    chosen = nested(numbers[ranked(result, effects, by)] for by in RANKINGS)  # type: ignore[arg-type]
    coords = {"ranking": list(RANKINGS), "share": given, "n_edges": ("share", sizes)}
    return coords, chosen, nested(rng.permutation(effects.size) for _ in range(controls))


def _warn_if_partial(anchors: Sequence[str], inputs: Inputs) -> None:
    if any(len(one.at(list(map(as_anchor, anchors)), len(one))) < len(one) for one in inputs.examples):
        warn(
            f"These edges were ranked at {', '.join(anchors)}, so every other token loses all its edges, and the curve "
            "need not reach 1. For a curve of the whole model, rank them at 'all' or at anchors that cover the prompt."
        )


def _random_like(graph: Graph, circuit: Circuit, rng: np.random.Generator) -> Circuit:
    """As many edges, heads and MLPs as `circuit` has at each anchor."""
    counts: dict[tuple[str, str], int] = {}
    for part, at, anchor in (name.partition(AT) for name in circuit):
        key = ARROW if ARROW in part else parts_of(part)[0], at + anchor
        counts[key] = counts.get(key, 0) + 1
    names = []
    for (kind, suffix), count in counts.items():
        if kind == ARROW:
            drawn = graph.names(rng.choice(graph.n_edges, count, replace=False))
        else:
            pool = [EMBED] if kind == EMBED else [name for name in graph.writers if name.startswith(kind)]
            drawn = rng.choice(pool, count, replace=False)
        names += [f"{name}{suffix}" for name in drawn]
    return Circuit(names)


def _with_ratios(result: xr.Dataset, seed: int) -> xr.Dataset:
    """Faithfulness and its areas, with intervals from one bootstrap of the examples."""
    n, empty = result.sizes["example"], result["empty_score"]
    groups = result["from_example"].values if "from_example" in result.coords else np.arange(n)
    groups = groups if len(set(groups)) > 1 else np.arange(n)  # as in `summary`, a prompt's draws stay together
    groups = result["group"].values if "group" in result.data_vars else groups
    gap = (result["base_score"] - empty).values
    low, high = percentile_interval(bootstrap(lambda counts: counts @ gap / counts.sum(1), groups, seed=seed))
    if abs(gap.mean()) < SAME or low <= 0 <= high:
        warn("The whole model scores no differently from the empty circuit, so faithfulness has no meaning here.")
    found: dict[str, Any] = {}

    def add(name: str, scores: xr.DataArray, reduce: Callable[[xr.DataArray], xr.DataArray]) -> None:
        gains = (scores - empty).transpose("example", ...)
        like = gains.isel(example=0, drop=True)

        def statistic(counts: np.ndarray) -> xr.DataArray:
            ratios = np.tensordot(counts / (counts @ gap)[:, None], gains.values, 1)
            return reduce(xr.DataArray(ratios, like.coords, ("resample", *like.dims)))

        with np.errstate(invalid="ignore", divide="ignore"):
            value = statistic(np.ones((1, n)))[0]
        samples = bootstrap(lambda counts: statistic(counts).values, groups, seed=seed)
        samples = samples if len(set(groups)) > 1 else samples * np.nan
        found.update(interval_variables(name, value.values, samples, tuple(map(str, value.dims))))

    measures: dict[str, Callable[[xr.DataArray], xr.DataArray]] = {"faithfulness": lambda ratios: ratios}
    if "share" in result.dims:
        measures["cpr"] = lambda ratios: _ranked_by(ratios, "helpful").integrate("share")
        measures["cmd"] = lambda ratios: abs(1 - _ranked_by(ratios, "magnitude")).integrate("share")
    for name, measure in measures.items():
        add(name, result["score"], measure)
        if "control_score" in result:
            over_draws: Any = lambda ratios, measure=measure: measure(ratios).mean("draw")  # noqa: E731
            add(f"control_{name}", result["control_score"], over_draws)
    return xr.Dataset(found).merge(result.rename({name: f"{name}_column" for name in found if name in result.coords}))


def _ranked_by(ratios: xr.DataArray, ranking: str) -> xr.DataArray:
    return ratios.sel(ranking=ranking, drop=True) if "ranking" in ratios.dims else ratios
