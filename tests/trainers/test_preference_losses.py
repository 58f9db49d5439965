"""dpo, kto and reward against formulas written out over stock forward passes, and against TRL."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from conftest import JUDGED
from reading import BYTES, merge
from scoring import packer_of, scorer_of
from torch import sigmoid
from torch.nn.utils.rnn import pad_sequence
from toys import CHATML, assert_same_tensors, example, gradients, long_rope, tiny_config, tiny_model, toy_tokenizer
from transformers import AutoModelForSequenceClassification

from ftcli.data.dataset import FixedDataset
from ftcli.data.example import Example
from ftcli.data.packing import Packer
from ftcli.engines.base import Setup
from ftcli.engines.ddp import DdpEngine
from ftcli.engines.ranks import Ranks
from ftcli.forward.scorer import Scores
from ftcli.model.positions import rope_group
from ftcli.optim.optimizers import build_optimizer
from ftcli.recipe.data import Task
from ftcli.recipe.optimizers import Sgd
from ftcli.recipe.trainers import Dpo, Kto
from ftcli.trainers.dpo import DpoObjective, pair_loss
from ftcli.trainers.kto import KtoTrainer, Mismatched
from ftcli.trainers.pairs import PairTrainer
from ftcli.trainers.reward import BradleyTerry
from ftcli.training.runner import ModelRunner
from ftcli.training.step import LossScale, Stepper

ROWS = JUDGED[:7]
NONE = FixedDataset()
MARGINS = [0.5 * i for i in range(len(ROWS))]
BETA = 0.3
WAYS = [("tree", 4096), ("tree", 1), ("padded", 90), ("single", 0)]


def examples(task):
    rows = [row | {"completion": row["chosen"]} if task == Task.LABELLED else row for row in ROWS]
    merged = [merge(row, task=task).examples[0].sequences for row in rows]
    ratings = [row["label"] for row in rows] if task == Task.LABELLED else MARGINS
    return [Example("", tuple(s.having(rating=r) for s in sides)) for sides, r in zip(merged, ratings, strict=True)]


def nudged(model):
    """A policy that has moved away from its reference."""
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def classifier():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1)).eval()


def log_prob(model, sequence):
    ids = torch.tensor(sequence.ids).long()
    each = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return each[torch.tensor(sequence.weights[1:]) > 0].sum()


def with_reference(rows, model):
    return [Example(e.source, tuple(s.having(reference=log_prob(model, s).item()) for s in e.sequences)) for e in rows]


def ours(model, trainer, layout="tree", budget=4096):
    """A step's metrics and gradient."""
    scorer = scorer_of(model, layout, dropout=False)
    engine = DdpEngine(Setup(scorer, Ranks(scorer.device), partial(build_optimizer, Sgd(type="sgd")), None))
    packer = packer_of(scorer, budget)
    runner, found = ModelRunner(scorer, engine.score, engine.ranks, False, packer), {}
    engine.step = lambda *_: found.update(gradients(model)) or 1.0
    line = Stepper(engine, runner, 0, LossScale(False)).train(1, trainer(runner).plan(1), 0.0)
    return line, found


def dpo(reference, **options):
    options, pairs = Dpo(type="dpo", beta=BETA, **options), with_reference(examples(Task.PAIRS), reference)
    return lambda runner: PairTrainer(FixedDataset(pairs), NONE, runner, partial(DpoObjective, options))


def kto(reference):
    rows, options = examples(Task.LABELLED), Kto(type="kto", beta=BETA, good_weight=1.5, bad_weight=0.7)
    own, others = with_reference(rows, reference), with_reference(Mismatched(rows, None), reference)
    return lambda runner: KtoTrainer(FixedDataset(own), NONE, FixedDataset(others), NONE, runner, options)


def reward():
    pairs = examples(Task.SCORED_PAIRS)
    return lambda runner: PairTrainer(FixedDataset(pairs), NONE, runner, lambda _: BradleyTerry(0.05))


def assert_equal(found, loss, model, rounding=1e-12):
    loss.backward()
    assert found[0]["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=rounding)
    assert_same_tensors(found[1], gradients(model))


def odds(mean):
    return mean.exp() / (1 - mean.exp())


# p has the log-probabilities (c, r), those less the reference's (x, y) and the lengths (m, n).
FORMULAS = {
    "sigmoid": ({}, lambda p: -sigmoid(BETA * (p.x - p.y)).log()),
    "smoothed": (
        {"loss": "sigmoid", "label_smoothing": 0.1},
        lambda p: -0.9 * sigmoid(BETA * (p.x - p.y)).log() - 0.1 * sigmoid(BETA * (p.y - p.x)).log(),
    ),
    "with sft": ({"loss": "sigmoid", "sft_weight": 0.4}, lambda p: -sigmoid(BETA * (p.x - p.y)).log() + 0.4 * p.nll),
    "hinge": ({}, lambda p: (1 - BETA * (p.x - p.y)).clamp(min=0)),
    "ipo": ({}, lambda p: (p.x / p.m - p.y / p.n - 1 / (2 * BETA)) ** 2),
    "robust": (
        {"label_smoothing": 0.1},
        lambda p: (-0.9 * sigmoid(BETA * (p.x - p.y)).log() + 0.1 * sigmoid(BETA * (p.y - p.x)).log()) / 0.8,
    ),
    "apo_zero": ({}, lambda p: 1 - sigmoid(BETA * p.x) + sigmoid(BETA * p.y)),
    "apo_down": ({}, lambda p: sigmoid(BETA * p.x) + 1 - sigmoid(BETA * (p.x - p.y))),
    "simpo": ({}, lambda p: -sigmoid(BETA * (p.c / p.m - p.r / p.n) - 0.5).log()),
    "orpo": ({}, lambda p: p.nll - BETA * sigmoid((odds(p.c / p.m) / odds(p.r / p.n)).log()).log()),
}


def written_out(model, reference):
    sides = list(zip(*(example.sequences for example in examples(Task.PAIRS)), strict=True))
    c, r = (torch.stack([log_prob(model, s) for s in side]) for side in sides)
    a, b = (torch.stack([log_prob(reference, s) for s in side]).detach() for side in sides)
    m, n = (torch.tensor([s.targets for s in side]) for side in sides)
    return SimpleNamespace(c=c, r=r, x=c - a, y=r - b, m=m, n=n, nll=-c.sum() / m.sum())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FORMULAS)
def test_a_dpo_loss_is_its_formula_on_every_layout(name, way):
    (options, formula), stock = FORMULAS[name], nudged(tiny_model())
    found = ours(nudged(tiny_model()), dpo(tiny_model(), **{"loss": name} | options), *way)
    p = written_out(stock, tiny_model())
    assert_equal(found, formula(p).mean(), stock)
    good, bad = (BETA * p.c / p.m, BETA * p.r / p.n) if name in ("simpo", "orpo") else (BETA * p.x, BETA * p.y)
    metrics = {"accuracy": (good > bad).float(), "margin": good - bad, "chosen_reward": good, "rejected_reward": bad}
    for key, values in (metrics | {"chosen_log_prob": p.c, "rejected_log_prob": p.r}).items():
        assert found[0][key] == pytest.approx(values.mean().item(), rel=1e-5, abs=1e-5), key


def test_a_pair_whose_sides_need_different_rope_frequencies():
    config, stock = long_rope().config, nudged(long_rope())
    groups = [{rope_group(config, len(s)) for s in example.sequences} for example in examples(Task.PAIRS)]
    assert {len(group) for group in groups} == {1, 2}
    found = ours(nudged(long_rope()), dpo(long_rope()))
    assert_equal(found, FORMULAS["sigmoid"][1](written_out(stock, long_rope())).mean(), stock)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("moved", ["policy", "reference"])
@pytest.mark.slow_after(2)
def test_kto_is_its_formula_with_one_baseline_for_the_step(way, moved):
    policy, reference = (lambda: nudged(tiny_model()), tiny_model)[:: 1 if moved == "policy" else -1]
    found, stock, rows = ours(policy(), kto(reference()), *way), policy(), examples(Task.LABELLED)
    crossed = [row | {"completion": ROWS[(i + 3) % 7]["chosen"]} for i, row in enumerate(ROWS)]
    x, others = (
        torch.stack([log_prob(stock, e.sequences[0]) - log_prob(reference(), e.sequences[0]).detach() for e in some])
        for some in (rows, [merge(row, task=Task.LABELLED).examples[0] for row in crossed])
    )
    z, good = others.mean().clamp(min=0).detach(), torch.tensor([row["label"] for row in ROWS])
    assert abs(others.mean()) > 0.01  # so one way round it is clamped, and the other way not
    assert_equal(
        found, torch.where(good, 1.5 * (1 - sigmoid(BETA * (x - z))), 0.7 * (1 - sigmoid(BETA * (z - x)))).mean(), stock
    )
    expected = [z, ((x > z) == good).float().mean(), BETA * (x[good].mean() - x[~good].mean())]
    assert [found[0][key] for key in ("kl", "accuracy", "margin")] == pytest.approx(
        [v.item() for v in expected], abs=1e-5
    )


def chat(row, *sides):
    said = [{"role": "user", "content": row["prompt"]}]
    return said + [{"role": "assistant", "content": row[side]} for side in sides]


@pytest.mark.parametrize("way", WAYS)
def test_the_reward_loss_is_its_formula(way):
    found, stock = ours(classifier(), reward(), *way), classifier()
    c, r = (
        torch.cat([stock(**BYTES.apply_chat_template(chat(row, side), return_tensors="pt")).logits[0] for row in ROWS])
        for side in ("chosen", "rejected")
    )
    assert_equal(found, (-sigmoid(c - r - torch.tensor(MARGINS)).log() + 0.05 * (c + r) ** 2).mean(), stock)
    assert [found[0]["accuracy"], found[0]["margin"]] == pytest.approx(
        [(c > r).float().mean().item(), (c - r).mean().item()], rel=1e-5
    )


@pytest.mark.parametrize(("margin", "expected"), [(-100, 100), (0, 0.6931), (10, 4.54e-5)])
def test_extreme_margins_give_exact_losses_and_finite_gradients(margin, expected):
    lead, zero = torch.tensor([float(margin)], requires_grad=True), torch.zeros(1)
    pair = PairTrainer(NONE, NONE, SimpleNamespace(separates=lambda _: False, totals=lambda _: torch.empty(0)), str)
    pair = pair._term(examples(Task.SCORED_PAIRS)[:1]).examples
    batch = Packer("rows", 0, shift=0).batch(pair)
    through_reward = BradleyTerry(0).sums(lambda _: Scores(torch.cat([lead, zero]), zero, torch.ones(2)), batch)["loss"]
    for loss in (pair_loss(Dpo(type="dpo", beta=1), lead, zero), through_reward):
        assert loss.item() == pytest.approx(expected, rel=1e-3)
        assert torch.autograd.grad(loss, lead)[0].item() == pytest.approx(-1 / (1 + math.exp(margin)), rel=1e-3)


def test_orpo_is_finite_on_an_answer_that_is_certain():
    sure = torch.zeros(1, requires_grad=True)
    loss = pair_loss(Dpo(type="dpo", loss="orpo"), sure - 1, sure)
    assert loss.isfinite() and torch.autograd.grad(loss, sure)[0].isfinite()


@pytest.fixture
def theirs(tmp_path):
    """A TRL trainer and one batch of all the rows. The template ends at its last stop token, as we train."""
    from datasets import Dataset

    def theirs(trainer, config, rows, model, reference=None, whole=False, **options):
        tokenizer = toy_tokenizer(
            template=CHATML
            if whole
            else CHATML.replace(
                "<|im_end|>\n", "<|im_end|>{{ '' if loop.last and not add_generation_prompt else '\n' }}"
            )
        )
        settings = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
        arguments = config(str(tmp_path), per_device_train_batch_size=len(rows), **settings, **options)
        extra = {"ref_model": reference} if reference else {}
        made = trainer(
            model=model, args=arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **extra
        )
        return made, made.data_collator(list(made.train_dataset))

    return theirs


PAIRS = [
    {"prompt": chat(row), "chosen": chat(row, "chosen")[1:], "rejected": chat(row, "rejected")[1:]} for row in ROWS
]


@pytest.mark.parametrize("name", ["sigmoid", "with sft", "hinge", "ipo", "robust", "apo_zero", "apo_down"])
@pytest.mark.slow_after(2)
def test_dpo_equals_trl(theirs, name):
    from trl import DPOConfig, DPOTrainer

    options, stock = FORMULAS[name][0], nudged(tiny_model())
    settings = (
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.4]}
        if name == "with sft"
        else {"loss_type": name} | options
    )
    trainer, batch = theirs(DPOTrainer, DPOConfig, PAIRS, stock, tiny_model(), beta=BETA, **settings)
    assert_equal(
        ours(nudged(tiny_model()), dpo(tiny_model(), **{"loss": name} | options)),
        trainer.compute_loss(stock, batch),
        stock,
    )


def pair_batch():
    """Our tokens, as the collator of TRL's CPO and ORPO trainers would give them. Their own tokenising adds markers."""
    batch = {}
    for name, side in zip(
        ("chosen", "rejected"), zip(*(e.sequences for e in examples(Task.PAIRS)), strict=True), strict=True
    ):
        ids, weights = (
            pad_sequence([torch.tensor(getattr(s, what)) for s in side], True).long() for what in ("ids", "weights")
        )
        mask = pad_sequence([torch.ones(len(s)) for s in side], True).long()
        batch |= {
            f"{name}_input_ids": ids,
            f"{name}_attention_mask": mask,
            f"{name}_labels": ids.where(weights > 0, -100),
        }
    return batch


def test_simpo_equals_trl(theirs):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    stock, options = nudged(tiny_model()), {"beta": BETA, "label_smoothing": 0.1}
    trainer, _ = theirs(
        CPOTrainer, CPOConfig, PAIRS, stock, loss_type="simpo", cpo_alpha=0.2, simpo_gamma=0.7, **options
    )
    found = ours(
        nudged(tiny_model()), dpo(tiny_model(), loss="simpo", label_smoothing=0.1, target_margin=0.7, sft_weight=0.2)
    )
    assert_equal(found, trainer.compute_loss(stock, pair_batch()), stock)


def test_orpos_odds_term_equals_trls(theirs):
    """TRL's cross-entropy term also trains the prompt, which ours does not."""
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    stock = nudged(tiny_model())
    trainer, _ = theirs(ORPOTrainer, ORPOConfig, PAIRS, stock, beta=BETA)
    loss = -trainer.odds_ratio_loss(*trainer.concatenated_forward(stock, pair_batch())[:2])[0].mean()
    assert_equal(ours(nudged(tiny_model()), dpo(tiny_model(), loss="orpo", sft_weight=0)), loss, stock)


@pytest.mark.parametrize("moved", ["policy", "reference"])
def test_kto_equals_trl_on_the_same_mismatched_rows(theirs, moved):
    from trl import KTOConfig, KTOTrainer

    policy, reference = (lambda: nudged(tiny_model()), tiny_model)[:: 1 if moved == "policy" else -1]
    rows = [
        {"prompt": p["prompt"], "completion": p["chosen"], "label": r["label"]}
        for p, r in zip(PAIRS, ROWS, strict=True)
    ]
    stock, weights = policy(), {"desirable_weight": 1.5, "undesirable_weight": 0.7}
    trainer, _ = theirs(KTOTrainer, KTOConfig, rows, stock, reference(), beta=BETA, **weights)
    rows = sorted(trainer.train_dataset, key=lambda row: BYTES.decode(row["prompt_ids"]))  # it shuffles them
    batch = trainer.data_collator(
        [row | {"KL_completion_ids": rows[(i + 3) % 7]["completion_ids"]} for i, row in enumerate(rows)]
    )
    assert_equal(ours(policy(), kto(reference())), trainer.compute_loss(stock, batch), stock)


def test_the_reward_loss_equals_trl(theirs):
    from trl import RewardConfig, RewardTrainer

    rows, stock = [pair | {"margin": margin} for pair, margin in zip(PAIRS, MARGINS, strict=True)], classifier()
    trainer, batch = theirs(RewardTrainer, RewardConfig, rows, stock, whole=True, center_rewards_coefficient=0.05)
    assert_equal(ours(classifier(), reward()), trainer.compute_loss(stock, batch), stock)


@pytest.mark.parametrize("period", range(2, 12))
def test_a_mismatched_row_is_never_a_real_one_however_prompts_repeat(period):
    rows = [example([5, 10 + i % period, 100 + i], skip=2) for i in range(24)]
    assert all((row.sequences[0].ids[2] - 100 - i) % period for i, row in enumerate(Mismatched(rows, None)))
