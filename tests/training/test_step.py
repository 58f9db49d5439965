"""One optimizer step: the divisor, clipping, non-finite values, loss scaling and schedules."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scoring import scorer_of
from toys import assert_same_tensors, example, stock_loss, tiny_model, uneven_examples
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from ftcli.data.example import Example
from ftcli.data.packing import Packer, tree_batch
from ftcli.engines.base import Setup
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.ranks import Ranks
from ftcli.errors import RunError
from ftcli.forward.scorer import Scores, sequence_totals
from ftcli.optim.optimizers import build_optimizer
from ftcli.optim.schedules import LearningRate, in_steps
from ftcli.recipe.optimizers import AdamW, Schedule, Sgd
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.runner import ModelRunner
from ftcli.training.step import LossScale, Stepper
from ftcli.training.trainer import Term


def stepper(model, budget=60, clip=None, dtype=torch.float32, scale=None, optimizer=None, lora_plus=1, extensions=()):
    scorer = scorer_of(model, dtype=dtype, extensions=extensions)
    engine = DdpEngine(
        Setup(
            scorer,
            Ranks(scorer.device),
            partial(build_optimizer, optimizer or Sgd(type="sgd"), lora_plus=lora_plus),
            clip,
        )
    )
    return Stepper(
        engine,
        ModelRunner(scorer, engine.score, engine.ranks, False, Packer("tree", budget)),
        0,
        scale or LossScale(enabled=False),
    )


def terms(examples=None):
    return [Term(CrossEntropy(), examples or uneven_examples())]


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def test_tokens_are_averaged_over_the_step_not_over_micro_batches():
    def score(batch, summed):
        count = len(batch.targets.ids)
        return torch.tensor(-4.0 if count == 1 else -2.0 * count), torch.tensor(count), torch.zeros(count)

    steps = stepper(tiny_model(), budget=1)
    steps.runner.score = score
    assert steps.evaluate(0, *terms([example([5, 6]), example([7] * 8)]))["loss"] == 2.25


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("options", [Sgd(type="sgd", momentum=0.9), AdamW(betas=(0.5, 0.7), epsilon=1e-3)])
def test_three_steps_equal_a_plain_torch_loop(clip, options):
    model, stock = tiny_model(), tiny_model()
    steps = stepper(model, clip=clip, optimizer=options.model_copy(update={"weight_decay": 0.1}))
    groups = [
        {"params": [p for name, p in stock.named_parameters() if ("norm" in name) == exempt], "weight_decay": decay}
        for exempt, decay in ((False, 0.1), (True, 0.0))
    ]
    is_sgd = options.type == "sgd"
    optimizer = torch.optim.SGD(groups, 0.01, 0.9) if is_sgd else torch.optim.AdamW(groups, 0.01, (0.5, 0.7), 1e-3)
    for step in range(1, 4):
        loss = stock_loss(stock, uneven_examples())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), clip or math.inf)
        optimizer.step()
        optimizer.zero_grad()
        line = steps.train(step, terms(), 0.01)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        assert norm > 0.5
    assert_same_tensors(weights(model), weights(stock), 1e-6)


def test_evaluation_metrics_equal_their_definitions():
    model, row = tiny_model(), [5, 9, 14]
    row += model.generate(torch.tensor([row]), max_new_tokens=2, do_sample=False)[0, 3:].tolist()
    examples = [example(row), example([8, 7, 6], skip=2)]
    loss = stock_loss(model, examples).item()
    expected = {"loss": loss, "perplexity": math.exp(loss), "token_accuracy": 2 / 5}
    assert stepper(model).evaluate(0, *terms(examples)) == pytest.approx(expected, rel=1e-5)


def test_a_non_finite_loss_names_the_step_and_the_records_and_is_not_applied():
    model = tiny_model()
    model.model.embed_tokens.weight.data[9] = math.inf
    before = weights(model)
    rows = [Example(f"rows.csv:{i}", example([5, i, 6, 7]).sequences) for i in (8, 9)]
    with pytest.raises(RunError, match=r"Step 3: the loss is not finite, on rows\.csv:9\."):
        stepper(model, budget=1).train(3, terms(rows), 1.0)
    assert all(torch.equal(before[name], after) for name, after in weights(model).items())


@pytest.mark.parametrize("fp16", [False, True])
def test_a_gradient_that_no_scale_makes_finite_is_an_error(fp16):
    model, scale = tiny_model(), LossScale(enabled=fp16, value=4)
    model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(RunError, match="Step 1: the gradient is not finite, on toy"):
        stepper(model, scale=scale).train(1, terms(), 1.0)
    assert scale.factor == 1
    assert_same_tensors(weights(model), weights(tiny_model()), 0)


def test_an_fp16_overflow_halves_the_scale_and_redoes_the_step():
    model, exact, scale = tiny_model(), tiny_model(), LossScale(enabled=True, value=2.0**24)
    line = stepper(model, dtype=torch.float16, scale=scale).train(1, terms(), 1.0)
    expected = stepper(exact).train(1, terms(), 1.0)
    assert 1 < scale.value < 2.0**24
    assert line == pytest.approx(expected, rel=5e-3)
    start = weights(tiny_model())
    moved, should = ({name: after - start[name] for name, after in weights(m).items()} for m in (model, exact))
    assert_same_tensors(moved, should, 5e-3)


@pytest.mark.parametrize(
    ("schedule", "theirs"), [("cosine", get_cosine_schedule_with_warmup), ("linear", get_linear_schedule_with_warmup)]
)
def test_schedules_warm_up_from_the_first_step_and_then_equal_transformers(schedule, theirs):
    factor = theirs(torch.optim.SGD([torch.zeros(1)], 1), 4, 13).lr_lambdas[0]
    rate = LearningRate(2.0, Schedule(schedule), total=13, warmup=4, decay=0)
    expected = [0.5, 1, 1.5, 2] + [2 * factor(done) for done in range(4, 13)]
    assert [rate.at(step) for step in range(1, 14)] == pytest.approx(expected)


def test_constant_and_wsd_schedules():
    assert [LearningRate(1, Schedule.CONSTANT, 4, 2, 0).at(step) for step in range(1, 5)] == [0.5, 1, 1, 1]
    assert [LearningRate(1, Schedule.WSD, 6, 0, 4).at(step) for step in range(1, 7)] == [1, 1, 1, 0.75, 0.5, 0.25]
    assert [in_steps(0.07, 100), in_steps(0.05, 3), in_steps(7, 3), in_steps(0.0, 3)] == [7, 1, 7, 0]


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=6))
def test_each_sequences_total_is_the_sum_of_its_own_scores(rows):
    batch = tree_batch([example(row, skip=1 + index % len(row)) for index, row in enumerate(rows)])
    values = torch.arange(1.0, len(batch.targets.ids) + 1, requires_grad=True)
    totals = sequence_totals(Scores(values, values, torch.full_like(values, 2)), batch)
    assert totals.tolist() == [2 * values[batch.targets.sequence == index].sum().item() for index in range(len(rows))]
    (totals * torch.arange(len(rows))).sum().backward()
    assert values.grad.tolist() == (2 * batch.targets.sequence).tolist()
