"""Rows that are refilled, steps of a few sizes, merged adapters and a conversation's cache change no sample."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scoring import switch_on
from toys import tiny_model

from ftcli.forward.fused import lora as fused_lora
from ftcli.generation import decoder
from ftcli.generation.batching import CacheBudget, GenerationBatch, generation_batches
from ftcli.generation.decode_loop import sample_with_cache
from ftcli.generation.kv_cache import StepSize
from ftcli.generation.types import ChatCache, Prompt, SamplingParams
from ftcli.recipe.sampling import Sampling
from tests.forward.test_families import checked, with_lora
from tests.sampling.test_sampler import PROMPTS, STOPS, ids_of, runner_of, sample

SYSTEM = np.arange(100, 130, dtype=np.int32)


def assert_stock_log_probs(stock, prompt, one):
    with torch.no_grad():
        logits = stock(torch.tensor([[*prompt, *one.ids]])).logits[0, len(prompt) - 1 : -1]
    assert one.log_probs == pytest.approx(logits.log_softmax(-1)[range(len(one.ids)), one.ids].tolist(), abs=2e-5)


def drawn(scorer, prompts, at_once=None, chat_cache=None):
    with torch.no_grad():
        options = SamplingParams(Sampling(), STOPS, chat_cache=chat_cache)
        return sample_with_cache(scorer, GenerationBatch(prompts, [], at_once), options)


@pytest.fixture(scope="module")
def mistral():
    return checked(tiny_model("mistral"))[0], tiny_model("mistral")


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3), st.integers(1, 12)), min_size=2, max_size=7),
    st.integers(1, 3),
    st.booleans(),
)
def test_waiting_prompts_take_freed_rows_and_their_shared_start_is_computed_once(mistral, shapes, at_once, is_static):
    scorer, stock = mistral
    prompts = [
        Prompt(np.array([*SYSTEM, *[4 + i] * own], np.int32), [(i, j) for j in range(count)], most)
        for i, (own, count, most) in enumerate(shapes)
    ]
    # No layer is compiled here, so that changes only the sizes of the steps.
    scorer.optimizations.use(scorer.optimizations.names - {"compiled_decoding"})
    switch_on(scorer, *["compiled_decoding"] * is_static)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "SMALLEST_STEP", StepSize(2, 16, 4))
        samples, computed = drawn(scorer, prompts, at_once)
    owners = [prompt for prompt in prompts for _ in prompt.seeds]
    for prompt, one in zip(owners, samples, strict=True):
        assert_stock_log_probs(stock, prompt.ids, one)
        assert one.stopped or len(one.ids) == prompt.max_tokens
    assert computed == len(SYSTEM) + sum(own for own, _, _ in shapes) + sum(len(one.ids) - 1 for one in samples)


def test_refilling_takes_fewer_steps_than_one_batch_after_another(mistral, monkeypatch):
    scorer, steps, step = mistral[0], [], decoder.Decoder.step
    monkeypatch.setattr(decoder.Decoder, "step", lambda self: steps.append(len(self)) or step(self))
    prompts = [Prompt(np.array([4 + i], np.int32), [(i,)], 40) for i in range(32)]
    samples, _ = drawn(scorer, prompts, at_once=4)
    in_turn = sum(max(len(one.ids) - 1 for one in samples[first : first + 4]) for first in range(0, 32, 4))
    assert max(steps) == 4 and len(steps) < 0.7 * in_turn


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.integers(1, 4), st.integers(100, 900))
def test_chained_batches_hold_every_sample_once_within_the_bound(lengths, count, tokens):
    prompts = [Prompt(np.zeros(size), [(i, j) for j in range(count)], 10) for i, size in enumerate(lengths)]
    (batches,) = generation_batches(prompts, 1, CacheBudget(tokens, tokens), together=True, refills=True)
    found = {}
    for batch in batches:
        found |= zip(batch.slots, (seed for prompt in batch.prompts for seed in prompt.seeds), strict=True)
        most = batch.capacity
        assert most.prompts * most.prompt_tokens + most.rows * most.row_tokens <= tokens
    assert found == dict(enumerate(seed for prompt in prompts for seed in prompt.seeds))


def test_prompts_of_one_length_make_one_chain():
    prompts = [Prompt(np.zeros(100), [(i,)], 50) for i in range(100)]
    ((batch,),) = generation_batches(prompts, 1, CacheBudget(20 * 150, 10**6), together=True, refills=True)
    assert batch.at_once == 20


def test_a_conversations_next_turn_computes_only_what_is_new(mistral):
    scorer, stock = mistral
    chat_cache = ChatCache()
    (first,), _ = drawn(scorer, [Prompt(SYSTEM, [(0,)], 6)], chat_cache=chat_cache)
    longer = np.array([*SYSTEM, *first.ids, 7, 8, 9], np.int32)
    edited = np.array([*longer[:25], 5, 6], np.int32)  # as when a template drops earlier reasoning
    for ids, new in ((longer, 1 + 3), (edited, 2), (edited, 1)):
        (one,), computed = drawn(scorer, [Prompt(ids, [(1,)], 6)], chat_cache=chat_cache)
        assert_stock_log_probs(stock, ids, one)
        assert computed == new + len(one.ids) - 1


def test_an_adapter_is_merged_for_sampling_in_fp32_only_and_the_weights_come_back():
    model = with_lora(tiny_model(tie_word_embeddings=True), target_modules=["q_proj", "down_proj"])
    stock, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    runner, scales = runner_of(model), []
    layer = model.model.layers[0].mlp.down_proj
    layer.register_forward_pre_hook(lambda *_: scales.append(layer.scaling["default"]))
    groups = sample(runner)
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for one in group:
            assert_stock_log_probs(stock, prompt, one)
    assert set(scales) == {0} and layer.scaling["default"] and ids_of(sample(runner)) == ids_of(groups)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with fused_lora.merged(model.bfloat16()):
        assert layer.scaling["default"]
