"""Today's code gives what the released code gave, opens its files, and finishes its run folders."""

import functools
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import interp as ip
from interp.runs.recheck import still_holds
from tests.released import inputs, program
from tests.released.snapshot import differences, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::interp.InterpWarning")
WITH_FOLDERS = [name for name in program.CASES if program.takes_folder(name)]


@pytest.fixture(autouse=True)
def units_compared_across_relations(request, monkeypatch):
    """The command and the report now compare within relations. Their stored values are those of `--within none`."""
    if "within_relations" not in request.node.name:
        for module in ("cli.analyses", "report.report"):
            monkeypatch.setattr(f"interp.{module}.default_strata", lambda answers: None)


def stored_values(name):
    return json.loads(Path(f"values/{name}.json").read_text())


def run(name, *folder):
    """A case's snapshot, and how many values went through the Llama's activation function, as a measure of work."""
    inputs.answers()  # shared between cases, so that its work is no case's
    silu, sizes = torch.nn.functional.silu, []

    def counted(x, *args, **kwargs):
        sizes.append(x.numel())
        return silu(x, *args, **kwargs)

    with mock.patch.object(torch.nn.functional, "silu", counted), ip.options(progress=False):
        return snapshot(program.CASES[name](*folder)), sum(sizes)


@functools.cache
def run_afresh(name):
    return run(name, None) if program.takes_folder(name) else run(name)


def shards(folder):
    return {file: (file.stat().st_ino, file.read_bytes()) for file in folder.rglob("[0-9]*.safetensors")}


@pytest.mark.parametrize("name", program.CASES)
def test_values(name):
    assert list(differences(run_afresh(name)[0], stored_values(name))) == []


@pytest.mark.thorough
@pytest.mark.parametrize("name", WITH_FOLDERS)
def test_a_half_finished_folder_resumes(name, tmp_path, monkeypatch):
    if name == "sweep_with_a_lambda" and Path("python.txt").read_text() != "{}.{}".format(*sys.version_info):
        pytest.skip("the released code recorded a lambda by its bytecode, which differs between versions of Python")
    _, whole_work = run_afresh(name)
    rechecked = []

    def counted(compute, *arguments):
        return still_holds(lambda rows: rechecked.append(len(rows)) or compute(rows), *arguments)

    monkeypatch.setattr("interp.runs.shards.still_holds", counted)
    folder = Path(shutil.copytree(Path("folders", name), tmp_path / name))
    before = shards(folder)
    found, work = run(name, folder)
    assert list(differences(found, stored_values(name))) == []

    after = shards(folder)
    assert {file: after.get(file) for file in before} == before, "a stored shard was written again"
    assert {file.parent for file in after} == {file.parent for file in before}, "a stage has another name"
    assert len(after) > len(before)
    # All else that is computed is written, so with the stored shards untouched, this is all that was done twice.
    assert work > 0
    assert set(rechecked) == {1}, "a stored shard was computed again whole"
    assert len(rechecked) <= 8 * len({file.parent for file in before}), "over 8 rows a stage were computed again"
    # These prompts are nearly all shared prefix, which a row checked alone pays for again.
    if name not in ("answer_in_chat", "intervene_on_statements"):
        assert work < whole_work, "the stored shards saved no work"


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["report", "command_neurons"])
def test_a_half_finished_folder_goes_on_within_relations(name, tmp_path):
    folder = Path(shutil.copytree(Path("folders", name), tmp_path / name))
    before = shards(folder)
    found, _ = run(name, folder)
    assert {file: shards(folder).get(file) for file in before} == before
    assert set(stored_values(name)[0]["members"]) <= set(found[0]["members"])
    if name == "report":
        assert any(folder.glob("intervene-neuron-within-*"))
    else:
        assert found[1]["attrs"]["settings"]["within"] == "relation"


def test_saved_results_open_whole():
    files = sorted(Path("results").glob("*.nc"))
    assert len(files) == 40
    for file in files:
        opened = snapshot(ip.open_result(file))
        assert list(differences(opened, stored_values(file.stem), file.stem, unpinned=None, tolerance=0)) == []


def test_a_stored_detector_saves_again(tmp_path):
    for name in program.DETECTORS:
        detector = ip.truth.open_detector(f"detectors/{name}.safetensors")
        detector.save(tmp_path / name)
        scores = ip.truth.open_detector(tmp_path / name).score(inputs.model(), inputs.answers()[:6])
        assert list(differences(snapshot(scores), stored_values("stored_detectors")[name])) == []


@pytest.mark.parametrize(
    "use",
    [
        lambda other, _: ip.truth.open_detector("detectors/probe.safetensors").score(other, inputs.answers()),
        lambda other, _: ip.heads.ablation_check(other, inputs.stored("roles"), "previous_token", draws=2),
        lambda other, _: ip.truth.intervene(other, inputs.answers(), inputs.stored("separation")),
        lambda other, folder: ip.knockout(
            other, inputs.prompts(), key="subject", target=inputs.TARGETS, window=2, seed=2, folder=folder
        ),
    ],
    ids=["detector", "roles", "units", "folder"],
)
def test_what_was_stored_is_still_refused_for_other_weights(use, tmp_path):
    other = ip.load("llama", device="cpu")
    with torch.no_grad():
        next(other.hf.parameters()).mul_(1.5)
    with pytest.raises(ip.InterpError, match="model"):
        use(other, shutil.copytree("folders/knockout", tmp_path / "run"))


def test_the_comparison_allows_additions_and_nothing_else():
    result = inputs.stored("knockout").load()

    def found(changed):
        return list(differences(snapshot(changed), stored_values("knockout")))

    assert not found(result.assign(new=1).assign_coords(group=("example", np.arange(9))))
    assert found(result.assign(delta_p=result["delta_p"] * 1.01))
    assert found(result.drop_vars("kl"))
    assert found(result.transpose("layer", ...))
    assert found(result.isel(example=slice(1, None)))
    assert found(result.assign_attrs(kind="sweep"))
