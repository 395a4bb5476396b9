import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformer_lens import patching as lens

import interp as ip
from interp.prompts import Tokens
from tests import oracle, tiny

TEMPLATE = "The {subject} is located in the city of"
EIFFEL = ip.Prompts.from_template(TEMPLATE, [{"subject": "Eiffel Tower"}])
COLOSSEUM = ip.Prompts.from_template(TEMPLATE, [{"subject": "Colosseum"}])
BASE = ip.Prompts(["When Mary and John went to the store, John gave a drink to"])
SOURCE = ip.Prompts(["When Mary and John went to the store, Mary gave a drink to"])
TARGET = " Mary"


def both_engines(call):
    found = []
    for engine in ("tuned", "plain"):
        with ip.options(engine=engine):
            found.append(call())
    for name in found[0]:
        np.testing.assert_allclose(
            found[0][name], found[1][name], atol=2e-3 if name == "recovered" else 1e-4, rtol=1e-3
        )
    return found[0]


def ids_of(model, text):
    return model.tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("site", "at", "reference"),
    [
        ("resid_pre", "each", lens.get_act_patch_resid_pre),
        ("mlp_out", "each", lens.get_act_patch_mlp_out),
        ("head", "all", lens.get_act_patch_attn_head_out_all_pos),
    ],
)
def test_tuned_equals_plain_equals_transformer_lens(family, site, at, reference):
    model = tiny.model(family)
    (target,) = ids_of(model, TARGET)
    found = both_engines(lambda: ip.patch(model, base=BASE, source=SOURCE, target=TARGET, site=site, at=at))
    with torch.no_grad():
        _, cache = model.tl.run_with_cache(model.tokens(SOURCE))
        expected = reference(model.tl, model.tokens(BASE), cache, lambda out: out[0, -1].log_softmax(-1)[target])
    assert float(abs(found["delta_logp"]).max()) > 1e-3
    np.testing.assert_allclose((found["delta_logp"] + found["base_logp"])[0], expected, atol=1e-4)
    np.testing.assert_allclose(
        found["delta_p"][0], 100 * (expected.exp().numpy() - np.exp(found["base_logp"].item())), atol=1e-4
    )


@pytest.mark.parametrize("family", ["gpt2", "neox", "gemma2"])
def test_every_site_agrees_between_engines(family):
    model = tiny.model(family)
    for site in model.sites:
        found = both_engines(
            lambda site=site: ip.patch(
                model, base=BASE, source=SOURCE, target=" Mary.", site=site, at=["all", -2], window=2
            )
        )
        assert float(abs(found["delta_logp"]).max()) > 1e-4, site


@st.composite
def pairs(draw):
    tokens = st.integers(3, 400)
    found = []
    for _ in range(draw(st.integers(1, 3))):
        start, end = draw(st.lists(tokens, min_size=1, max_size=5)), draw(st.lists(tokens, max_size=6))
        subjects = [draw(st.lists(tokens, min_size=1, max_size=3)) for _ in range(2)]
        found.append([Tokens(np.array(start + s + end), {"subject": len(start) + np.arange(len(s))}) for s in subjects])
    return found


@pytest.mark.thorough
@given(
    pairs(),
    st.sampled_from(tiny.FAMILIES),
    st.sampled_from(["resid_pre", "attn_out", "v", "neuron"]),
    st.sampled_from(["subject", "all", ["subject", "last", "first"]]),
    st.integers(1, 3),
    st.integers(1, 60),
)
def test_engines_agree_over_lengths_anchors_and_batch_sizes(examples, family, site, at, window, batch_tokens):
    base, source = map(list, zip(*examples, strict=True))
    options = {"target": " the city", "contrast": " a dog.", "site": site, "at": at, "window": window}
    found = []
    for engine in ({"engine": "tuned", "batch_tokens": batch_tokens}, {"engine": "plain"}):
        with warnings.catch_warnings(), ip.options(**engine):
            warnings.simplefilter("ignore", ip.InterpWarning)
            found.append(ip.patch(tiny.model(family), base=base, source=source, **options))
    for name in ("delta_logp", "logit_diff", "kl"):
        np.testing.assert_allclose(found[0][name], found[1][name], atol=1e-4)


@pytest.mark.parametrize("engine", ["tuned", "plain"])
def test_a_run_patched_with_itself_gives_zero_and_a_warning(engine):
    with ip.options(engine=engine), pytest.warns(ip.InterpWarning, match="same probability"):
        found = ip.patch(tiny.model(), base=BASE, source=BASE, target=TARGET, contrast=" John")
    np.testing.assert_allclose(found["delta_logp"], 0, atol=1e-5)
    assert found["recovered"].isnull().all()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_whole_layer_gives_the_source(family):
    model = tiny.model(family)
    for site in {"resid_pre", "resid_mid", "resid_post"} & set(model.sites):
        found = ip.patch(model, base=BASE, source=SOURCE, target=" Mary and", contrast=" a dog", site=site, at="all")
        np.testing.assert_allclose(found["delta_logp"] + found["base_logp"] - found["source_logp"], 0, atol=1e-4)
        np.testing.assert_allclose(found["recovered"], 1, atol=1e-2)


def test_unequal_spans_align_their_ends_and_every_measure_matches_transformers():
    model, plain = tiny.model(), tiny.plain("llama3")
    (base,), (source,) = model.encode(COLOSSEUM), model.encode(EIFFEL)
    target, contrast = ids_of(model, " Paris."), ids_of(model, " the city of")
    with pytest.warns(ip.InterpWarning, match="ends are aligned"):
        found = ip.patch(
            model,
            base=COLOSSEUM,
            source=EIFFEL,
            target=" Paris.",
            contrast=" the city of",
            site="neuron",
            at="subject",
            units=[7, 2],
            metric=lambda logits, example: logits[0, 5],
        ).sel(example=0, layer=1, unit=2)
    donor = oracle.read(plain, "neuron", 1, source.ids)[source.at("subject")[-1], 2]

    def copy(x):
        x[0, base.at("subject")[-1], 2] = donor
        return x

    assert len(base.at("subject")) == 1 < len(source.at("subject"))
    with torch.no_grad():
        before = plain(torch.tensor(base.ids)[None]).logits[0, -1]
        with oracle.hooked(plain, "neuron", 1, copy):
            logp, other = oracle.logp(plain, base.ids, target), oracle.logp(plain, base.ids, contrast)
            after = plain(torch.tensor(base.ids)[None]).logits[0, -1]
    kl = torch.nn.functional.kl_div(after.log_softmax(-1), before.softmax(-1), reduction="sum")
    assert found["delta_logp"] == pytest.approx(logp - oracle.logp(plain, base.ids, target), abs=2e-5)
    assert found["logit_diff"] == pytest.approx(logp - other, abs=2e-5)
    assert found["source_logp"] == pytest.approx(oracle.logp(plain, source.ids, target), abs=2e-5)
    assert found["kl"] == pytest.approx(float(kl), abs=2e-6)
    assert found["metric"] == pytest.approx(float(after[5]), abs=2e-5)


def test_examples_of_different_lengths_equal_their_single_runs():
    model = tiny.model("mistral")
    bases, sources, targets = [*BASE.texts, "the cat sat"], [*SOURCE.texts, "the dog sat"], [TARGET, " on the mat"]
    found = ip.patch(model, base=bases, source=sources, target=targets)
    alone = ip.patch(model, base=bases[1], source=sources[1], target=targets[1])
    length = alone.sizes["position"]
    np.testing.assert_allclose(found["delta_logp"][1, :, :length], alone["delta_logp"][0], atol=2e-5)
    assert found["delta_logp"][1, :, length:].isnull().all()
    assert "".join(found["token"][1].values) == "<s>the cat sat"


def test_pairs_and_together_choose_the_cells():
    run = lambda **where: ip.patch(tiny.model(), base=BASE, source=SOURCE, target=TARGET, at="last", **where)  # noqa: E731
    every, paired = run(site="head")["delta_logp"], run(site="head", heads=[(2, 3), (0, 1)])["delta_logp"]
    assert every.dims == ("example", "layer", "head")
    assert paired.sel(layer=2, head=3).item() == pytest.approx(every.sel(layer=2, head=3).item(), abs=1e-5)
    assert np.isnan(paired.sel(layer=2, head=1).item())
    whole = run(site="head", together=True)["delta_logp"]
    np.testing.assert_allclose(whole, run(site="attn_out")["delta_logp"], atol=1e-5)


def test_causal_tracing_restores_the_clean_run_and_ignores_the_batch():
    model = tiny.model("gemma1")
    prompts = ip.Prompts.from_template(TEMPLATE, [{"subject": "Colosseum"}, {"subject": "Eiffel Tower"}])

    def trace(chosen, **options):
        return ip.patch(
            model, base=ip.noise(chosen, "subject", **options), source=chosen, target=" Paris", at=["subject", "last"]
        )

    found = both_engines(lambda: trace(prompts))
    np.testing.assert_allclose(found["source_logp"], ip.run(model, prompts, target=" Paris")["logp"], atol=1e-5)
    restored = found["delta_logp"].sel(layer=0, anchor="subject") + found["base_logp"]
    np.testing.assert_allclose(restored, found["source_logp"], atol=1e-5)
    np.testing.assert_allclose(trace(prompts[1])["delta_logp"][0], found["delta_logp"][1], atol=1e-5)
    assert abs(trace(prompts, seed=1)["base_logp"] - found["base_logp"]).min() > 1e-4


def test_a_result_survives_a_folder_and_a_file(tmp_path):
    run = lambda source, **more: ip.patch(tiny.model(), base=BASE, source=source, target=TARGET, **more)  # noqa: E731
    stored = run(SOURCE, folder=tmp_path / "run")
    assert stored.identical(run(SOURCE))
    ip.save(stored, tmp_path / "patch.nc")
    assert ip.open_result(tmp_path / "patch.nc").identical(stored)
    with pytest.raises(ip.InterpError, match="other settings"):
        run(SOURCE.texts[0].replace("drink", "dog"), folder=tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": COLOSSEUM, "source": EIFFEL}, "cannot be aligned: example 0"),
        ({"base": COLOSSEUM, "source": EIFFEL, "site": "pattern", "at": "last"}, "patch 'head' instead"),
        ({"source": ["a", "b"]}, "1 base prompts but 2 sources"),
        ({"at": "subject"}, "missing in example 0"),
        ({"site": "resid"}, "Unknown site"),
        ({"heads": [1]}, "has no heads"),
        ({"site": "head", "heads": [4]}, "no head 4"),
        ({"site": "head", "heads": [(1, 1)], "window": 2}, "cannot take a window"),
        ({"layers": [3]}, "no layer 3"),
        ({"window": 0}, "window must be"),
        ({"metric": "kl"}, "must be a function"),
        ({"metric": lambda logits, example: logits}, "one number"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ip.InterpError, match=message):
        ip.patch(tiny.model(), **{"base": BASE, "source": SOURCE, "target": TARGET} | options)
