"""Changes that the checked rows of a folder would miss, since they touch one example."""

import importlib
import os
import sys

import numpy as np
import pytest

import interp as ip
from tests import tiny

TEXTS = [f"the cat {'sat ' * (n % 4)}on mat {n}" for n in range(6)]


def captured(fn, folder):
    return ip.capture(tiny.model(), TEXTS, "resid_post", edits=ip.Edit("mlp_out", fn, context=True), folder=folder)


def test_a_helper_that_is_imported_inside_the_function(tmp_path, monkeypatch):
    def scaled(x, context):
        from late_helper import factor

        return x * factor(context.example)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "late_helper.py").write_text("def factor(example): return 1\n")
    assert captured(scaled, tmp_path / "run").equals(captured(scaled, tmp_path / "run"))
    (tmp_path / "late_helper.py").write_text("def factor(example): return 1 + (example == 3)\n")
    importlib.reload(sys.modules["late_helper"])
    with pytest.raises(ip.InterpError, match="other settings"):
        captured(scaled, tmp_path / "run")


def test_a_setting_in_a_dict_that_the_function_adds_to(tmp_path):
    def make(factor):
        config = {"factor": factor}

        def scaled(x, context):
            config[f"seen {context.example}"] = True
            return x * (config["factor"] if context.example == 3 else 1)

        return scaled

    used = make(2)
    assert captured(used, tmp_path).equals(captured(used, tmp_path))
    assert captured(make(2), tmp_path).equals(captured(used, tmp_path))
    with pytest.raises(ip.InterpError, match="factor was 2"):
        captured(make(3), tmp_path)


def test_another_end_of_text(tmp_path):
    model = ip.load(tiny.plain("llama3"), tokenizer=tiny.tokenizer())
    ip.generate(model, TEXTS, max_new_tokens=2, folder=tmp_path)
    model.hf.generation_config.eos_token_id = [1, 77]
    with pytest.raises(ip.InterpError, match="end_ids"):
        ip.generate(model, TEXTS, max_new_tokens=2, folder=tmp_path)


@pytest.mark.parametrize("in_folder", [False, True])
def test_whole_numbers_in_the_first_rows_do_not_round_the_rest(in_folder, tmp_path):
    experiment = ip.Experiment(tiny.model(), TEXTS, reads={"x": ip.Where("resid_post")})
    with ip.options(shard_size=2):
        found = experiment.tabulate(
            lambda one: {"v": 0 if one.example < 3 else 0.5}, folder=tmp_path if in_folder else None
        )
    assert np.asarray(found["v"]).tolist() == [0, 0, 0, 0.5, 0.5, 0.5]
    with pytest.raises(ip.InterpError, match="one shape for all"):
        experiment.tabulate(lambda one: {"v": np.zeros(1 if one.example else 2)})


def test_a_folder_that_was_begun_with_a_full_cache_resumes_with_an_empty_one(tmp_path, monkeypatch):
    def make(factor):
        cache = {}

        def scaled(x, context):
            shift = cache.setdefault(context.example, float(os.environ["SHIFT"]))
            return x * (factor if context.example == 3 else 1) + shift

        return scaled

    monkeypatch.setenv("SHIFT", "1")
    expected = captured(warm := make(2), None)
    captured(warm, tmp_path)
    with pytest.raises(ip.InterpError, match="factor was 2"):
        captured(make(3), tmp_path)
    cold = make(2)
    for again in (cold, cold, warm):
        np.testing.assert_allclose(captured(again, tmp_path), expected, atol=1e-5)
    monkeypatch.setenv("SHIFT", "2")
    with pytest.raises(ip.InterpError, match="another result"):
        captured(make(2), tmp_path)
