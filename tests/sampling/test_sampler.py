"""The sampler against `generate`, against stock logits, and against itself however the work is cut."""

from functools import partial

import numpy as np
import pytest
import torch
from families import shrunk_model
from family_table import log_probs
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scoring import packer_of, scorer_of
from toys import OTHER_FAMILIES, TREE_FAMILIES, VOCABULARY, example, long_rope, randomise_lora, tiny_model
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ftcli.build.forward import optimization_table
from ftcli.engines.ranks import Ranks
from ftcli.forward.head import readouts
from ftcli.forward.head.readouts import AsSampled, allowed
from ftcli.forward.probe import Probe
from ftcli.forward.verify import RunFacts, verify
from ftcli.generation import decode_loop, sampler
from ftcli.generation.batching import CacheBudget, generation_batches
from ftcli.generation.episodes import one_turn_episodes
from ftcli.generation.local import LocalGenerator
from ftcli.generation.sampler import TokenSampler
from ftcli.generation.types import Prompt, SamplingParams
from ftcli.recipe.sampling import Sampling
from ftcli.training.runner import ModelRunner

_ids = np.random.RandomState(0).randint(4, VOCABULARY, 40).astype(np.int32)
# They share a beginning, one lies inside another, one comes twice, and one is a lone token.
PROMPTS = [_ids[:17], np.concatenate([_ids[:5], _ids[20:40]]), _ids[:9], _ids[:17], _ids[30:31]]
STOPS = range(0, VOCABULARY, 12)


LEFT_OUT = ("token_dedup", "fused_layers", "last_layer", "prefix_cache")


def runner_of(model, budget=2048, without=()):
    """After the self-check, but with the stock layers, and with no prefix carried from pass to pass."""
    scorer = scorer_of(model, dropout=False)
    table = [entry for entry in optimization_table(scorer.extensions) if entry.name not in (*LEFT_OUT, *without)]
    verify(Probe(scorer, list(range(10, 34))), RunFacts(scorer.config, scorer.extensions), table)
    return ModelRunner(scorer, scorer, Ranks(scorer.device), False, packer_of(scorer, budget))


def sample(runner, count=3, prompts=PROMPTS, stops=STOPS, **options):
    sampling = Sampling(max_new_tokens=14, **options)
    asked = [Prompt(ids, [(0, 1, len(ids), i) for i in range(count)], 14) for ids in prompts]
    samples = LocalGenerator(runner).submit(one_turn_episodes(asked), SamplingParams(sampling, stops))()
    return [samples[first : first + count] for first in range(0, len(samples), count)]


def ids_of(groups):
    return [[one.ids for one in group] for group in groups]


@pytest.mark.parametrize("family", [*TREE_FAMILIES, *OTHER_FAMILIES, "long rope"])
def test_greedy_sampling_equals_generate(family):
    make = long_rope if family == "long rope" else partial(tiny_model, family)
    runner, stock = runner_of(make()), make()
    stock.set_attn_implementation("eager")
    assert ("kv_cache" in runner.scorer.optimizations) == (family in TREE_FAMILIES)
    for ids, (found,) in zip(PROMPTS, ids_of(sample(runner, 1, temperature=0)), strict=True):
        ids = torch.tensor(ids).long()[None]
        options = {"max_new_tokens": 14, "do_sample": False, "eos_token_id": list(STOPS)}
        assert found == stock.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6, "top_k": 20}, {"temperature": 1.3, "top_p": 0.7, "top_k": 99}]
)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_what_is_drawn_does_not_depend_on_batching_or_the_path(family, options):
    expected = ids_of(sample(runner_of(tiny_model(family)), **options))
    assert len({len(ids) for group in expected for ids in group}) > 3 and expected[0][0] != expected[0][1]
    assert ids_of(sample(runner_of(tiny_model(family), budget=3), **options)) == expected
    assert ids_of(sample(runner_of(tiny_model(family)), 2, PROMPTS[1:2], **options)) == [expected[1][:2]]
    model = tiny_model(family)
    model.set_attn_implementation("eager")
    model.generation_config.update(
        repetition_penalty=9.0, do_sample=True, top_k=2, min_new_tokens=9, eos_token_id=expected[0][0][0]
    )
    assert ids_of(sample(runner_of(model, without=["prefix_tree"]), **options)) == expected
    assert model.generation_config.repetition_penalty == 9


@pytest.mark.parametrize(
    "options", [{"temperature": 0.5}, {"temperature": 0.8, "top_p": 0.6}, {"top_k": 5, "top_p": 0.9}]
)
def test_the_distribution_that_is_scored_is_the_one_that_was_sampled(options):
    stock = tiny_model("mistral")
    get_peft_model(stock, LoraConfig(target_modules=["v_proj", "lm_head"]))
    randomise_lora(stock.eval())
    runner, settings = runner_of(stock), Sampling(**options)
    (group,) = sample(runner, 3, PROMPTS[:1], **options)
    scored = runner.log_probs([example([*PROMPTS[0], *one.ids], skip=17) for one in group], AsSampled(settings))
    runner.scorer.stock_model()
    for one, found in zip(group, scored, strict=True):
        logits = stock(torch.tensor([[*PROMPTS[0], *one.ids]])).logits[0, 16:-1].detach() / settings.temperature
        logits = TopPLogitsWarper(settings.top_p)(None, TopKLogitsWarper(settings.top_k or VOCABULARY)(None, logits))
        shares = torch.distributions.Categorical(logits=logits)
        expected = pytest.approx(shares.log_prob(torch.tensor(one.ids)).tolist(), abs=1e-5)
        assert one.log_probs == expected and found.tolist() == expected
        assert one.entropy == pytest.approx(shares.entropy().sum().item(), rel=1e-5)


def test_logits_of_2_and_0_at_half_temperature():
    first = torch.zeros(1, dtype=torch.long)
    log_prob, _ = AsSampled(Sampling(temperature=0.5)).read(torch.tensor([[2.0, 0.0]]), first)
    assert log_prob.item() == pytest.approx(-0.01815, abs=1e-5)


def test_a_target_that_is_no_longer_allowed_has_a_finite_score():
    log_prob, _ = AsSampled(Sampling(top_k=1)).read(torch.tensor([[2.0, 0.0, 1.0]]), torch.tensor([1]))
    assert log_prob.item() == pytest.approx(torch.tensor([2.0, 0.0]).log_softmax(0)[1].item())


@given(st.floats(0.05, 0.99), st.sampled_from([None, 3, 30]), st.integers(0, 99))
def test_top_k_and_top_p_are_those_of_transformers(top_p, top_k, seed):
    logits = torch.randn(4, 50, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 2
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 50)(None, logits)).isfinite()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readouts, "_LIKELIEST", 8)
        assert torch.equal(allowed(logits, Sampling(top_p=top_p, top_k=top_k)), expected)


def test_tokens_are_drawn_as_often_as_they_are_likely():
    draws = TokenSampler(
        [Prompt(PROMPTS[0], [(i,) for i in range(4000)], 1)], SamplingParams(Sampling(), [], vocabulary=4)
    )
    draws.draw(torch.tensor([0.0, 0.5, 0.3, 0.2, 9.0]).log().expand(4000, -1), range(4000))
    assert np.bincount([one.ids[0] for one in draws.samples]) / 4000 == pytest.approx([0, 0.5, 0.3, 0.2], abs=0.025)


def test_every_stop_id_ends_a_sample_and_finished_rows_and_shared_prompts_cost_nothing():
    runner = runner_of(tiny_model())
    samples = [one for group in sample(runner, 8) for one in group]
    assert all(not set(one.ids[:-1]) & set(STOPS) and one.stopped == (one.ids[-1] in STOPS) for one in samples)
    assert len({one.ids[-1] for one in samples if one.stopped}) > 5 and all(
        one.stopped or len(one.ids) == 14 for one in samples
    )
    assert runner.measured_tokens == (17 + 20 + 1) + sum(len(one.ids) - 1 for one in samples)


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=9),
    st.integers(1, 3),
    st.integers(1, 300),
)
def test_waves_hold_every_sample_once_within_the_bound(shapes, ranks, tokens):
    prompts = [Prompt(np.zeros(size), [(i, j) for j in range(count)], 10) for i, (size, count) in enumerate(shapes)]
    seeds, found = [seed for prompt in prompts for seed in prompt.seeds], {}
    for batch in (
        batch for own in generation_batches(prompts, ranks, CacheBudget(tokens, tokens), True) for batch in own
    ):
        found |= dict(zip(batch.slots, (seed for prompt in batch.prompts for seed in prompt.seeds), strict=True))
        assert len(batch.slots) == 1 or sum(len(p.ids) + 10 * len(p.seeds) for p in batch.prompts) <= tokens
    assert found == dict(enumerate(seeds))


def test_waves_are_as_few_as_fit_and_of_even_size():
    prompts = [Prompt(np.zeros(100), [(i, j) for j in range(8)], 512) for i in range(32)]
    each = 100 + 8 * 512

    def sizes(room):
        return [len(batch.prompts) for batch in generation_batches(prompts, 1, room, True)[0]]

    assert sizes(CacheBudget(32 * each, 10**6)) == [32]
    assert sizes(CacheBudget(31 * each, 10**6)) == [16, 16]
    assert sizes(CacheBudget(10**9, 1500)) == [11, 11, 10]


def test_on_a_gpu_the_cache_gets_half_of_the_free_memory(monkeypatch):
    runner = runner_of(tiny_model())
    (generator := LocalGenerator(runner)).cache_budget()
    answers = {"memory_allocated": 3 << 20, "memory_reserved": 5 << 20, "mem_get_info": (6 << 20, 99 << 20)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    runner.scorer.device = torch.device("cuda")
    token = 2 * 2 * 2 * 8 * 4  # keys and values, layers, key heads, their width, bytes
    assert generator.cache_budget().cached == (4 << 20) // token
    runner.capacity = 5 << 20
    assert generator.cache_budget().cached == (1 << 20) // token


def test_reading_tokens_one_step_late_draws_the_same_and_computes_one_more_for_a_row_that_stops(monkeypatch):
    prompt, late = runner_of(tiny_model()), runner_of(tiny_model())
    expected = sample(prompt, 4)
    monkeypatch.setitem(decode_loop.LAG, "cpu", 1)
    assert ids_of(sample(late, 4)) == ids_of(expected)
    stopped_early = sum(len(one.ids) < 14 for group in expected for one in group)
    assert stopped_early and late.measured_tokens == prompt.measured_tokens + stopped_early


def test_a_family_whose_generate_differs_from_its_forward_pass_is_sampled_without_it():
    """generate numbers RoBERTa's positions from 0, and the model from after its padding token."""
    runner = runner_of(model := shrunk_model("roberta"))
    assert not runner.scorer.optimizations.names & {"kv_cache", "stock_generate"}
    for prompt, group in zip(PROMPTS, sample(runner, 2), strict=True):
        for one in group:
            expected = log_probs(model, [*prompt, *one.ids])[-len(one.ids) :]
            assert one.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    assert LocalGenerator(runner).method is sampler.sample_without_cache
