"""Episodes of several turns get the stock model's distribution, whatever is kept of them between turns."""

import threading
from concurrent.futures import Future

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scoring import switch_on
from toys import TREE_FAMILIES, tiny_model

from ftcli.generation import cache_append, decode_loop, decoder, episodes
from ftcli.generation.kv_cache import StepSize
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import Prompt, SamplingParams
from ftcli.recipe.sampling import Sampling
from tests.forward.test_families import checked
from tests.sampling.test_decoder import SYSTEM, assert_stock_log_probs
from tests.sampling.test_sampler import runner_of

STOPS = range(0, 400, 4)


def done(value=None):
    (future := Future()).set_result(value)
    return future


def episode(group, member, results=(5, 9), forgets=0, tool=done):
    """After each turn it drops the last `forgets` tokens, as a template may, and adds a result of that many tokens."""
    ids, seen = [*SYSTEM, *[7 + group] * (1 + group)], []
    limit = len(ids) + 40
    for turn, length in enumerate([*results, None]):
        prompt = Prompt(np.array(ids, np.int32), [(group, member, turn)], limit - len(ids))
        seen.append((prompt.ids, sample := (yield prompt)))
        if length is None or len(ids) + len(sample.ids) + length >= limit:
            return seen
        yield tool()
        ids = [*ids, *sample.ids][: -forgets or None] + list(range(201, 201 + length))
    return seen


def play(runner, groups, multi_turn=True):
    return LocalGenerator(runner).submit(groups, SamplingParams(Sampling(), STOPS, multi_turn=multi_turn))()


def assert_stock(stock, played):
    assert max(map(len, played)) > 1
    for prompt, sample in (turn for seen in played for turn in seen):
        assert_stock_log_probs(stock, prompt, sample)


@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_oss", "lfm2", "bloom", *sorted({*TREE_FAMILIES} - {"gemma2", "gpt_oss", "lfm2"})]
)
@pytest.mark.slow_after(3)
def test_every_turn_is_drawn_from_the_stock_model(family, monkeypatch):
    monkeypatch.setattr(cache_append, "_MAX_SEGMENT", 4)
    monkeypatch.setattr(cache_append, "_PAIRS_AT_ONCE", 500)
    runner, stock = runner_of(tiny_model(family)), tiny_model(family)
    runner.warn = pytest.fail
    assert ("kv_reuse" in runner.scorer.optimizations) == (family not in ("bloom", "lfm2", "mamba"))
    stock.set_attn_implementation("eager")
    assert_stock(stock, play(runner, [[episode(group, member) for member in range(3)] for group in range(3)]))


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.lists(st.integers(1, 9), max_size=3), st.sampled_from([0, 0, 3, 30])),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([6, 25, 2048]),
    st.booleans(),
    st.integers(0, 1),
)
@pytest.mark.slow
def test_pausing_rewriting_little_room_and_replayed_steps_change_no_sample(shapes, budget, is_static, lag):
    def groups():
        return [[episode(g, m, *how) for m in range(size)] for g, (size, *how) in enumerate([(2, [1, 2], 0), *shapes])]

    runner, stock = runner_of(tiny_model("mistral"), budget=budget), tiny_model("mistral")
    switch_on(runner.scorer, "prefix_cache", *["compiled_decoding"] * is_static)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "SMALLEST_STEP", StepSize(4, 16, 4))
        patch.setitem(decode_loop.LAG, "cpu", lag)
        patch.setattr(episodes, "MAX_EPISODES", 9)
        played = play(runner, groups())
    assert_stock(stock, played)
    in_rounds = play(runner, groups(), multi_turn=False)
    assert [[s.ids for _, s in one] for one in played] == [[s.ids for _, s in one] for one in in_rounds]


def test_no_token_is_computed_twice_and_equal_turns_share_what_follows_them():
    runner = runner_of(tiny_model())
    played = play(runner, [[episode(0, member) for member in range(4)]])
    own = [len(seen[-1][0]) + len(seen[-1][1].ids) - 1 - len(seen[0][0]) for seen in played]
    assert runner.measured_tokens == len(SYSTEM) + 1 + sum(own)
    runner.measured_tokens = 0
    seen, _ = play(runner, [[episode(0, 0), episode(0, 0)]])
    results = sum(1 + length for length in (5, 9)[: len(seen) - 1])  # each after the stop token before it
    assert len(seen) == 3 and runner.measured_tokens == len(SYSTEM) + 1 + 2 * own[0] - results


@pytest.mark.parametrize(("family", "budget"), [("llama", 2048), ("llama", 5), ("lfm2", 2048)])
def test_a_slow_tool_holds_up_no_other_episode(family, budget, monkeypatch):
    """It answers only when all the others have ended. With little room, they even need its row."""
    monkeypatch.setattr("ftcli.generation.turn_scheduler.PATIENCE", 0.01)
    slow, ended = Future(), []

    def other(member):
        ended.append((yield from episode(1, member)))
        if len(ended) == 3:
            slow.set_result(None)
        return ended[-1]

    (rescue := threading.Timer(60, slow.set_exception, [TimeoutError()])).start()
    runner = runner_of(tiny_model(family), budget=budget)
    played = play(runner, [[episode(0, 0, tool=lambda: slow)], list(map(other, range(3)))])
    rescue.cancel()
    assert len(played[0]) == 3
    assert_stock(tiny_model(family), played)


def test_a_faulty_extension_is_caught_and_left(monkeypatch):
    monkeypatch.setattr(cache_append, "unseen_keys", lambda positions, *_: torch.zeros_like(positions).bool())
    assert_stock(tiny_model(), play(runner_of(tiny_model()), [[episode(0, 0)]]))
    assert "cannot be kept between turns" in checked(tiny_model())[1].sampling_warnings[0]


def test_running_out_of_memory_between_turns_loses_no_episode(monkeypatch):
    def cramped(self, resumed, extend=decoder.Decoder.extend):
        if self.cache.capacity.rows > 2:
            raise torch.OutOfMemoryError("out of memory")
        return extend(self, resumed)

    monkeypatch.setattr(decoder.Decoder, "extend", cramped)
    runner = runner_of(tiny_model())
    assert_stock(tiny_model(), play(runner, [[episode(0, member) for member in range(6)]]))
