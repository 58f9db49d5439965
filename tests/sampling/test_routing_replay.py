"""The sampler's experts are those of the stock model, and training uses them whatever its routers now choose."""

import numpy as np
import pytest
import torch
from conftest import REWARDS
from scoring import packer_of, scorer_of
from toys import assert_same_tensors, gradients, save_model, tiny_model

from ftcli.build.forward import optimization_table
from ftcli.data.example import ROUTES, Example
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError
from ftcli.extensions.routing_replay import RoutingReplay
from ftcli.forward.probe import Probe
from ftcli.forward.verify import RunFacts, verify
from ftcli.generation import decode_loop
from ftcli.generation.routes import share_routes
from ftcli.generation.turns import Turn, sequences_of
from ftcli.model.structure import has_stacked_experts
from ftcli.training.runner import ModelRunner
from tests.sampling.test_turns import episode, play
from tests.trainers.test_preference_losses import nudged

DEEPSEEK = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "head_dim": None,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}
FAMILIES = {"mixtral": {}, "qwen3_moe": {}, "gpt_oss": {}, "deepseek_v3": DEEPSEEK}


def replaying(model, budget=2048):
    scorer = scorer_of(model, extensions=[RoutingReplay()], dropout=False)
    verify(
        Probe(scorer, list(range(10, 34))),
        RunFacts(scorer.config, scorer.extensions),
        optimization_table(scorer.extensions),
    )
    return ModelRunner(scorer, scorer, Ranks(scorer.device), False, packer_of(scorer, budget))


def sampled(model, multi_turn=True):
    """Rollouts of three turns. Those of the last group rewrite their history."""
    groups = [[episode(group, member, forgets=3 * (group == 2)) for member in range(3)] for group in range(3)]
    played = play(replaying(model, budget=30), groups, multi_turn)
    examples = [Example("", sequences_of([Turn(*turn, "", None) for turn in seen])) for seen in played]
    share_routes(examples)
    return examples


def stock_choices(model, ids):
    chosen = []
    experts = filter(has_stacked_experts, model.modules())
    hooks = [module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])) for module in experts]
    model(input_ids=torch.tensor(ids).long()[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).numpy()


@pytest.mark.parametrize(
    ("family", "multi_turn", "lag"), [*((name, True, 1) for name in FAMILIES), ("mixtral", False, 0)]
)
@pytest.mark.slow_after(2)
def test_every_token_but_the_last_has_the_stock_models_experts(family, multi_turn, lag, monkeypatch):
    monkeypatch.setitem(decode_loop.LAG, "cpu", lag)
    stock = tiny_model(family, **FAMILIES[family])
    for example in sampled(tiny_model(family, **FAMILIES[family]), multi_turn):
        for sequence in example.sequences:
            assert np.array_equal(
                np.sort(sequence.columns[ROUTES][:-1]), np.sort(stock_choices(stock, sequence.ids[:-1]))
            )


@pytest.mark.parametrize(("budget", "recomputes"), [(2048, False), (50, True)])
def test_loss_and_gradient_are_those_of_routers_that_are_told_their_experts(budget, recomputes):
    examples, stock, model = (
        sampled(tiny_model("mixtral")),
        nudged(tiny_model("mixtral")),
        nudged(tiny_model("mixtral")),
    )
    expected = changed = 0
    for sequence in (sequence for example in examples for sequence in example.sequences):
        ids, routes = torch.tensor(sequence.ids).long(), torch.tensor(sequence.columns[ROUTES][:-1]).long()
        changed += (np.sort(stock_choices(stock, sequence.ids[:-1])) != np.sort(routes)).sum()

        def told(chosen):
            def route(_, __, output):
                weights = output[0].softmax(-1).gather(1, chosen)
                return output[0], weights / weights.sum(1, keepdim=True), chosen

            return route

        hooks = [layer.mlp.gate.register_forward_hook(told(routes[:, i])) for i, layer in enumerate(stock.model.layers)]
        each = stock(input_ids=ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        expected = expected + (each * torch.tensor(sequence.weights[1:])).sum()
        for hook in hooks:
            hook.remove()
    expected.backward()

    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    runner, found = replaying(model, budget), 0
    runner.scorer.train()
    for batch, *_ in runner.micro_batches(examples, step_tokens=1):
        (total := runner.scorer(batch).log_probs.sum()).backward()
        found += total.item()
    assert changed > 10 and found == pytest.approx(expected.item(), rel=1e-5)
    assert_same_tensors(gradients(model), gradients(stock))


@pytest.mark.parametrize(
    ("family", "words"), [("llama", "has no experts"), ("phimoe", "do not choose by the top scores")]
)
def test_a_model_whose_routing_cannot_be_replayed_is_refused(family, words):
    with pytest.raises(InputError, match=words):
        replaying(tiny_model(family))


@pytest.mark.slow
def test_in_a_run_it_narrows_the_gap_of_stale_samples_and_leaves_fresh_samples_as_they_are(project):
    (project.folder / "rewards.py").write_text(REWARDS)
    project.recipe["base_model"] = str(save_model(tiny_model("mixtral"), project.folder / "mixture"))
    project.recipe["optimizer"] = {"learning_rate": 1e-3, "warmup": 0}
    project.recipe["trainer"] |= {"type": "grpo", "rewards": ["rewards.py:even"], "max_steps": 3, "beta": 0.1}
    project.recipe["trainer"]["sampling"] = {"max_new_tokens": 20, "ahead": 2}
    project.run("train", "output_dir=free")
    project.run("train", "trainer.replay_routing=true")
    free, replayed = project.metrics(output=project.folder / "free"), project.metrics()
    assert replayed[0]["grad_norm"] == pytest.approx(free[0]["grad_norm"], rel=1e-5)
    assert [line["staleness"] for line in replayed] == [0, 1, 2]
    assert all(ours["sampler_gap"] < theirs["sampler_gap"] for ours, theirs in zip(replayed[1:], free[1:], strict=True))
