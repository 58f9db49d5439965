"""gkd, grpo and CHORD against formulas written out over stock forward passes, and against TRL."""

import copy
import math
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from toys import example, tiny_model, uneven_examples

from ftcli.data.dataset import FixedDataset
from ftcli.data.example import Example
from ftcli.data.packing import Packer
from ftcli.forward.head import chunks
from ftcli.forward.head.readouts import Distillation, divergence
from ftcli.forward.scorer import Scores
from ftcli.recipe.trainers import Chord, Grpo
from ftcli.trainers.chord import Expert, mu_at
from ftcli.trainers.gkd import Divergence
from ftcli.trainers.grpo import advantages, combined
from ftcli.trainers.policy_gradient import PolicyGradient
from ftcli.trainers.teachers import WholeTeacher
from ftcli.training.trainer import Term
from tests.sampling.test_sampler import runner_of
from tests.trainers.test_preference_losses import PAIRS, WAYS, assert_equal, nudged, ours


def planned(*terms):
    return lambda _: SimpleNamespace(plan=lambda step: list(terms))


def logits_at_targets(model, sequence):
    return model(input_ids=torch.tensor(sequence.ids).long()[None]).logits[0, :-1][sequence.weights[1:] > 0]


def log_probs(model, sequence, temperature=1):
    ids = torch.tensor(sequence.ids[sequence.weights > 0]).long()
    return (logits_at_targets(model, sequence) / temperature).log_softmax(-1).gather(1, ids[:, None])[:, 0]


@pytest.mark.parametrize(
    ("beta", "expected"), [(0, 0.36806), (0.1, 0.03360), (0.5, 0.10175), (0.9, 0.04307), (1, 0.51083)]
)
def test_the_divergences_right_answers(beta, expected):
    teacher, student = torch.tensor([0.9, 0.1]).log(), torch.tensor([0.5, 0.5]).log()
    assert divergence(teacher, student, beta).item() == pytest.approx(expected, abs=1e-5)
    assert divergence(teacher, teacher, beta).item() == pytest.approx(0, abs=1e-7)


def teacher():
    """Another width, a soft-cap, and a head that is padded further."""
    model = nudged(tiny_model("gemma2", hidden_size=24, vocab_size=416))
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_gkd_is_its_formula_and_trls(beta, way, monkeypatch):
    from trl.experimental.gkd import GKDTrainer

    monkeypatch.setattr(chunks, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunks, "CHUNK_ROWS_AT_LEAST", 7)
    rows = uneven_examples()[:4] + uneven_examples()[5:]
    objective = Divergence(WholeTeacher(runner_of(teacher()).head), Distillation(beta, 1.5, 0.2), {})
    found, sequences = ours(tiny_model(), planned(Term(objective, rows)), *way), [s for e in rows for s in e.sequences]
    for source in ("formula", "trl"):
        stock = tiny_model()
        ours_, theirs_ = (
            torch.cat([logits_at_targets(model, s)[:, :400] for s in sequences]) for model in (stock, teacher())
        )
        s, t = (ours_ / 1.5).softmax(-1), (theirs_.detach() / 1.5).softmax(-1)
        m = beta * t + (1 - beta) * s
        terms = {0: t * (t / s).log(), 1: s * (s / t).log()}.get(
            beta, beta * t * (t / m).log() + (1 - beta) * s * (s / m).log()
        )
        loss = terms.sum() / len(s)
        if source == "trl":
            labels = torch.zeros(1, len(s), dtype=torch.long)
            loss = GKDTrainer.generalized_jsd_loss(ours_[None], theirs_.detach()[None], labels, beta, 1.5)
        assert found[0]["divergence"] == pytest.approx(loss.item(), rel=1e-5)
        assert_equal(found, loss - 0.2 * torch.cat([log_probs(stock, s) for s in sequences]).mean(), stock)


def table(*rows):
    return np.array(rows, np.float64)


@pytest.mark.parametrize("scaling", ["group", "batch", "none"])
@pytest.mark.parametrize("value", [0.7, float(np.float32(0.7)), 0.1 + 0.2, -1e9 / 3])
def test_equal_rewards_give_exactly_no_advantage(scaling, value):
    for size in (3, 7, 8):
        assert not advantages(combined([table([value] * size, range(size))]), scaling)[0].any()


def test_advantages_are_relative_to_the_group():
    rewards = table([1, 0, 0, 3], [5, 5, 7, 5])
    centred = rewards - rewards.mean(1, keepdims=True)
    assert advantages(rewards, "none") == pytest.approx(centred)
    assert advantages(rewards, "group") == pytest.approx(centred / (rewards.std(1, ddof=1, keepdims=True) + 1e-4))
    assert advantages(rewards, "batch") == pytest.approx(centred / (rewards.std(ddof=1) + 1e-4))


def test_a_missing_reward_is_not_zero():
    assert advantages(combined([table([5, None, 7])]), "none").tolist() == [[-1, 0, 1]]
    assert advantages(combined([table([5, None, 5]), table([1, 1, 1])]), "group").tolist() == [[0, 0, 0]]
    assert advantages(combined([table([None, None]), table([0, 1])]), "none").tolist() == [[-0.5, 0.5]]
    assert advantages(combined([table([None, None])]), "batch").tolist() == [[0, 0]]


def grpo(**options):
    return Grpo(type="grpo", rewards=["json"], **{"sampling": {"max_new_tokens": 8, "temperature": 0.7}} | options)


@pytest.mark.parametrize(("loss", "expected"), [("grpo", 0), ("dapo", 0.6), ("dr_grpo", 0.375)])
def test_length_weighting(loss, expected):
    rows = [
        Example("", (example([5] * (n + 1)).sequences[0].having(advantage=a, length=n, sampled=-np.ones(n)),))
        for n, a in ((2, 1), (8, -1))
    ]
    objective, batch = PolicyGradient(grpo(loss=loss), 2, 10, {}), Packer("rows", 0).batch(rows)
    total = objective.sums(lambda *_: Scores(-torch.ones(10), torch.ones(10), torch.ones(10)), batch)["loss"]
    assert total.item() / objective.count(rows) == pytest.approx(expected, abs=1e-7)


PROMPT = [9, 8, 7, 6]
ANSWERS = [[11, 12, 13], [11, 12, 40, 41, 42, 43, 44, 45], [20], [11, 30, 31, 32, 33], [50, 51]]
LEADS = [1.2, -0.7, 0.0, 0.4, 0.9]
SAMPLES = [example(PROMPT + answer, skip=4).sequences[0] for answer in ANSWERS]
CASES = [
    {"loss": loss, "beta": beta, "ratio": ratio, "clip_low": 0.1, "clip_high": 0.25}
    for loss, beta, ratio in [
        ("grpo", 0, "token"),
        ("grpo", 0.3, "sequence"),
        ("dapo", 0.3, "token"),
        ("dapo", 0, "sequence"),
        ("dr_grpo", 0.3, "token"),
        ("cispo", 0.3, "token"),
    ]
]


def earlier():
    """The log-probabilities of the policy that drew the samples, and of the reference."""
    return ([log_probs(model, s, 0.7).detach() for s in SAMPLES] for model in (tiny_model(), tiny_model("qwen3")))


def policy_term(options, fresh):
    columns = zip(SAMPLES, LEADS, *earlier(), strict=True)
    rows = [
        Example("", (s.having(advantage=a, length=s.targets, sampled=old, reference=ref),))
        for s, a, old, ref in columns
        if a or options["beta"]
    ]
    return Term(PolicyGradient(grpo(**options), 5, 19, {}, fresh), rows)


def written_out(model, options, fresh):
    losses, clipped, kls = [], 0, 0
    for sequence, lead, old, reference in zip(SAMPLES, LEADS, *earlier(), strict=True):
        now = log_probs(model, sequence, 0.7)
        moved = now - (now.detach() if fresh else old)
        ratio = (moved.mean().expand_as(moved) if options["ratio"] == "sequence" else moved).exp()
        kl = ((reference - now).exp() - (reference - now) - 1) * moved.exp()
        gain = torch.min(ratio * lead, ratio.clamp(0.9, 1.25) * lead)
        is_clipped = (ratio > 1.25) * (lead > 0) + (ratio < 0.9) * (lead < 0)
        if options["loss"] == "cispo":
            gain, is_clipped = ratio.detach().clamp(max=1.25) * lead * now, (ratio > 1.25) * (lead != 0)
        losses.append(-gain + options["beta"] * kl)
        clipped, kls = clipped + is_clipped.sum().item(), kls + kl.sum().item()
    total = torch.cat(losses).sum()
    loss = {"grpo": sum(map(torch.mean, losses)) / 5, "dr_grpo": total / 40}.get(options["loss"], total / 19)
    return loss, clipped / 19, kls / 19


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.parametrize("options", CASES)
def test_grpo_is_its_formula(options, fresh, way):
    found, stock = ours(nudged(tiny_model()), planned(policy_term(options, fresh)), *way), nudged(tiny_model())
    loss, clipped, kl = written_out(stock, options, fresh)
    assert_equal(found, loss, stock)
    assert (found[0]["clip_fraction"], found[0].get("kl", kl)) == pytest.approx((clipped, kl), rel=1e-5)
    assert (0 < clipped < 1) != fresh


@pytest.mark.parametrize("options", [*CASES, CASES[2] | {"correction": "mask"}, CASES[2] | {"correction": "truncate"}])
def test_grpo_equals_trl_on_the_same_samples(options, tmp_path):
    from datasets import Dataset
    from reading import BYTES
    from trl import GRPOConfig, GRPOTrainer

    stock = nudged(tiny_model())
    settings = {
        "loss_type": options["loss"],
        "importance_sampling_level": options["ratio"],
        "epsilon": 0.1,
        "epsilon_high": 1.25 if options["loss"] == "cispo" else 0.25,  # for cispo, TRL's is the limit itself
    }
    settings |= {"per_device_train_batch_size": 5, "num_generations": 5, "max_completion_length": 8, "temperature": 0.7}
    config = GRPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to="none", activation_checkpointing=False, **settings
    )
    trainer = GRPOTrainer(
        stock, lambda **_: [], config, Dataset.from_list(PAIRS), processing_class=copy.deepcopy(BYTES)
    )
    trainer.beta, trainer.current_gradient_accumulation_steps = (
        options["beta"],
        1,
    )  # or it would load a reference by name
    old, reference = (pad_sequence(values, True) for values in earlier())
    answers, prompts = pad_sequence(list(map(torch.tensor, ANSWERS)), True), torch.tensor([PROMPT] * 5)
    batch = {"prompt_ids": prompts, "prompt_mask": torch.ones_like(prompts), "advantages": torch.tensor(LEADS)}
    batch |= {
        "completion_ids": answers,
        "completion_mask": (answers > 0).long(),
        "num_items_in_batch": torch.tensor(19.0),
    }
    batch |= {"old_per_token_logps": old, "ref_per_token_logps": reference}
    term = policy_term(options, False)
    if "correction" in options:  # the sampler is a third model
        sampled = [log_probs(nudged(nudged(tiny_model())), s, 0.7).detach() for s in SAMPLES]
        batch["sampling_per_token_logps"] = pad_sequence(sampled, True)
        trainer.use_vllm, trainer.vllm_importance_sampling_mode = True, f"token_{options['correction']}"
        trainer.vllm_importance_sampling_clip_max = 2
        trainer.vllm_importance_sampling_clip_min = 0.5 if options["correction"] == "mask" else None
        pairs = zip((row.sequences[0] for row in term.examples), sampled, strict=True)
        rows = [Example("", (s.having(before=s.columns["sampled"], sampled=q),)) for s, q in pairs]
        term = Term(term.objective, rows)
    found = ours(nudged(tiny_model()), planned(term))
    # Terms of about 1 nearly cancel in the loss, so it has their rounding in fp32.
    assert_equal(found, trainer.compute_loss(stock.train(), batch), stock, rounding=2 * torch.finfo().eps)
    assert 0 < found[0].get("masked", found[0].get("truncated", 0.5)) < 1


def centered_term(sampler, samples=SAMPLES, leads=LEADS, **options):
    """The samples as if `sampler` had drawn them. Two of them share their first tokens."""
    rows = []
    for sequence, lead in zip(samples, leads, strict=True):
        top = (logits_at_targets(sampler, sequence) / 0.7).log_softmax(-1).topk(20)
        likeliest = [
            dict(zip(*pair, strict=True)) for pair in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
        columns = {"sampled": log_probs(sampler, sequence, 0.7).detach(), "likeliest": likeliest}
        columns["reference"] = log_probs(tiny_model("qwen3"), sequence, 0.7).detach()
        rows.append(Example("", (sequence.having(advantage=lead, length=sequence.targets, **columns),)))
    return Term(PolicyGradient(grpo(loss="score_centering", **options), 5, 19, {}), rows)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("beta", [0, 0.3])
def test_score_centering_equals_trls_asynchronous_trainer(beta, way):
    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer

    term, stock = centered_term(tiny_model(), correction="mask", beta=beta), nudged(tiny_model())
    columns = [row.sequences[0].columns for row in term.examples]
    places = [place for column in columns for place in column["likeliest"]]
    listed = torch.tensor([list(place) for place in places])
    everywhere = (torch.cat([logits_at_targets(stock, s) for s in SAMPLES]) / 0.7).log_softmax(-1)
    now = torch.cat([log_probs(stock, s, 0.7) for s in SAMPLES])
    outputs = SimpleNamespace(log_probs=now, entropy=now, score_log_probs=everywhere.gather(1, listed)[None])
    inputs = defaultdict(lambda: torch.ones(1)) | {
        **dict.fromkeys(
            ("input_ids", "position_ids", "shift_labels", "segment_id", "sampling_mask_counts", "sampler_ids"),
            torch.zeros(1, 19).long(),
        ),
        "attention_mask": torch.ones(1, 19),
        "token_index": torch.arange(19)[None],
        "old_log_probs": torch.cat([column["sampled"] for column in columns])[None],
        "advantages": torch.tensor([lead for lead, s in zip(LEADS, SAMPLES, strict=True) for _ in range(s.targets)])[
            None
        ],
        "sampler_log_probs": torch.tensor([list(place.values()) for place in places])[None],
    }
    trainer = MagicMock(aux_loss_enabled=False, epsilon_low=0.2, epsilon_high=0.2)
    trainer.accelerator = SimpleNamespace(num_processes=1, reduce=lambda x, **_: x, gather=lambda x: x)
    trainer.args.vllm_importance_sampling_clip_min, trainer.args.vllm_importance_sampling_clip_max = 0.5, 2
    with patch("trl.trainer.async_grpo_trainer.unpad_tree", return_value={}):
        loss = AsyncGRPOTrainer.compute_loss(
            trainer, lambda **_: outputs, inputs, num_items_in_batch=torch.tensor(19.0)
        )
    gap = torch.cat([column["reference"] for column in columns]) - now
    kl = ((gap.exp() - gap - 1) * (now - now.detach()).exp()).sum() / 19
    found = ours(nudged(tiny_model()), planned(term), *way)
    assert_equal(found, loss + beta * kl, stock)
    assert 0 < found[0]["masked"] < 1 and found[0].get("kl", 0) == pytest.approx(kl.item() * bool(beta), rel=1e-5)


@pytest.mark.parametrize("correction", ["none", "truncate", "mask"])
def test_centered_a_constant_reward_does_not_move_the_policy_whatever_the_sampler(correction):
    """Each token of a small vocabulary is a sample, with its probability under the sampler as its advantage."""
    samples = [example([9, 8, token], skip=2).sequences[0] for token in range(20)]
    leads = np.random.RandomState(0).dirichlet(np.ones(20))
    rows = []
    for sequence, lead in zip(samples, leads, strict=True):
        columns = {"sampled": np.log([lead]), "likeliest": [dict(enumerate(np.log(leads)))]}
        rows.append(Example("", (sequence.having(advantage=lead, length=1, **columns),)))
    norms = {}
    for loss in ("dapo", "score_centering"):
        term = Term(PolicyGradient(grpo(loss=loss, correction=correction), 20, 20, {}), rows)
        norms[loss] = torch.nn.utils.get_total_norm(ours(tiny_model(vocab_size=20), planned(term))[1].values())
    assert norms["score_centering"] < 1e-5 * norms["dapo"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("phi", [False, True])
def test_chord_is_two_terms_each_with_its_own_count(phi, way):
    rows, stock = uneven_examples()[:4], nudged(tiny_model())
    expert = Expert(Chord(peak=0.3, phi=phi), FixedDataset(rows))
    found = ours(nudged(tiny_model()), planned(*expert.mixed(policy_term(CASES[2], True), 1)), *way)
    each = torch.cat([log_probs(stock, row.sequences[0]) for row in rows])
    imitation = -(each * (each.exp() * (1 - each.exp())).detach() if phi else each).mean()
    policy, _, kl = written_out(stock, CASES[2], True)
    assert_equal(found, 0.7 * policy + 0.3 * imitation, stock)
    assert [found[0][key] for key in ("mu", "expert_loss", "kl")] == pytest.approx(
        [0.3, imitation.item(), kl], rel=1e-5
    )


def test_mu_rises_linearly_and_falls_by_a_cosine():
    options = Chord(peak=0.9, valley=0.1, warmup=2, decay=4)
    expected = [0, 0.45, 0.9, 0.5 + 0.4 * math.sqrt(0.5), 0.5, 0.5 - 0.4 * math.sqrt(0.5), 0.1, 0.1]
    assert [mu_at(options, step) for step in range(1, 9)] == pytest.approx(expected)
