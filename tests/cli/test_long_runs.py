"""Kills, resumes and several processes, on the real command."""

import functools
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import interp as ip
from tests.cli.forked import LOOPBACK, free_port, run_forked

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::interp.InterpWarning")]

SHARDS = 10  # five of answers, and five of activations


def watch(log, stop_at):
    """Note each shard that this process computes, and kill it just before it writes the file `stop_at`."""
    replace = os.replace

    def watched(source, target):
        if str(target).endswith(".safetensors"):
            with log.open("a") as file:
                print(os.environ["RANK"], *target.parts[-2:], file=file)
        if stop_at and str(target).endswith(stop_at):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = watched


@pytest.fixture
def words(saved, tmp_path):
    data = ["--data", saved / "quiz.jsonl", "--max-new-tokens", 3, "--shard-size", 20]
    return ["pathways", "--model", saved / "small", *data, "--out", tmp_path]


@pytest.fixture
def launch(words, tmp_path):
    def run(processes=1, stop_at=""):
        """Each process's exit status, and all that they printed."""
        ended = run_forked(words, tmp_path, functools.partial(watch, tmp_path / "shards.log", stop_at), processes)
        return [status for status, _ in ended], "".join(output for _, output in ended)

    return run


@pytest.fixture(scope="module")
def uninterrupted(saved):
    model = ip.load(saved / "small")
    return ip.truth.pathways(model, ip.answer(model, saved / "quiz.jsonl", max_new_tokens=3))


def computed(folder, probes=False):
    written = [line.split() for line in (folder / "shards.log").read_text().splitlines()]
    return [row for row in written if (row[1] not in ("answers", "pathways")) == probes]


def assert_same(folder, expected):
    found = ip.open_result(folder / "pathways.nc")
    assert found["correct"].equals(expected["correct"])
    np.testing.assert_allclose(found["delta_p"], expected["delta_p"], atol=1e-2)
    assert not list(folder.glob("runs/**/.partial-*"))


def test_each_kill_costs_at_most_one_shard(launch, tmp_path, uninterrupted):
    for point in ("answers/00000040.safetensors", "pathways/00000020.safetensors", "pathways.csv"):
        assert launch(stop_at=point)[0] == [-signal.SIGKILL]
    statuses, output = launch()
    assert statuses == [0], output
    assert len(computed(tmp_path)) == SHARDS + 2
    assert len(computed(tmp_path, probes=True)) == uninterrupted.sizes["layer"]  # each fitted once
    assert_same(tmp_path, uninterrupted)


def test_two_processes_resume_the_work_of_one_and_equal_it(launch, tmp_path, uninterrupted):
    assert launch(stop_at="answers/00000020.safetensors")[0] == [-signal.SIGKILL]
    statuses, output = launch(processes=2)
    assert statuses == [0, 0], output
    assert output.count("Wrote") == 1
    assert len(computed(tmp_path)) == SHARDS + 1
    assert len(computed(tmp_path, probes=True)) == uninterrupted.sizes["layer"]  # each by one process
    assert {(rank, stage) for rank, stage, _ in computed(tmp_path)} == {
        (r, s) for r in "01" for s in ("answers", "pathways")
    }
    assert_same(tmp_path, uninterrupted)


@pytest.mark.slow
def test_so_they_do_under_torchrun(launch, words, tmp_path, uninterrupted):
    assert launch(stop_at="answers/00000020.safetensors")[0] == [-signal.SIGKILL]
    launcher = ["torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port"]
    command = map(str, [sys.executable, "-m", *launcher, free_port(), "-m", "interp", *words])
    finished = subprocess.run(list(command), env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=400)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Wrote") == 1
    assert_same(tmp_path, uninterrupted)
