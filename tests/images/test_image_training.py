"""Training on images gives the stock processor's tokens, and the stock model's loss and gradient, row by row."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from toys import assert_same_tensors, example, gradients
from transformers import AutoModelForImageTextToText
from vision import FAMILIES, MORE_FAMILIES, ROWS, save_vlm, stock_inputs, stock_log_probs, stock_loss, write_rows

from ftcli.data import shared_prefix
from ftcli.data.encode import pixel_queue
from ftcli.data.encode.image_processor import ImageProcessor
from ftcli.data.images.file import ImageFile
from ftcli.data.images.ids import id_of, image_with
from ftcli.data.packing import padded_batch, tree_batch
from ftcli.extensions.vision import extension
from ftcli.extensions.vision.encoder import ImageEncoder
from ftcli.extensions.vision.extension import Vision
from ftcli.forward.attention import cascade, masked
from ftcli.forward.attention.dispatch import tree_attention, window_marker
from ftcli.forward.attention.plan import AttentionPlan
from ftcli.forward.attention.window import Window
from ftcli.forward.scorer import Scorer

ONE_STEP = {"type": "sgd", "learning_rate": 1.0, "momentum": 0, "schedule": "constant", "warmup": 0}
ONE_STEP |= {"weight_decay": 0, "max_grad_norm": None}


def prepared(project, family):
    model, processor = save_vlm(family, project.folder / "base")
    write_rows(project.folder)
    project.recipe |= {"base_model": "./base", "optimizer": ONE_STEP}
    project.recipe["data"] = {
        "train": "images.jsonl",
        "prompt": "{prompt}",
        "completion": "{answer}",
        "images": "images",
    }
    project.recipe["trainer"] = {"batch_size": len(ROWS), "max_steps": 1, "precision": "fp32"}
    return model, processor


def steps_taken(project, model):
    """Each weight's change, which at this learning rate is minus its gradient."""
    after = dict(AutoModelForImageTextToText.from_pretrained(project.output / "model").named_parameters())
    return {name: (weight - after[name]).detach() for name, weight in model.named_parameters()}


def stock_gradients(model, loss):
    loss.backward()
    return {name: torch.zeros_like(weight) for name, weight in model.named_parameters()} | gradients(model)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("family", "budget"), [*product(FAMILIES + MORE_FAMILIES, [40]), *product(FAMILIES, [2048])])
def test_the_loss_and_every_gradient_equal_the_stock_ones(project, family, budget):
    model, processor = prepared(project, family)
    said = project.run("train", "trainer.train_vision=tower", f"trainer.micro_batch_tokens={budget}").output
    loss = stock_loss(model, processor, project.folder)
    assert project.state()["layout"] == "tree" and "because" not in said, said
    assert project.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(steps_taken(project, model), stock_gradients(model, loss))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", ["qwen3_vl", "llava"])
@pytest.mark.parametrize(("part", "words"), [("none", ()), ("projector", ("merger", "projector"))])
def test_only_what_train_vision_names_moves(project, family, part, words):
    model, processor = prepared(project, family)
    project.run("train", f"trainer.train_vision={part}", "trainer.activation_checkpointing=true")
    expected = stock_gradients(model, stock_loss(model, processor, project.folder))
    for name in expected:
        if not any(word in name for word in ("language_model", "lm_head", *words)):
            expected[name] = torch.zeros_like(expected[name])
    assert_same_tensors(steps_taken(project, model), expected)


@pytest.fixture
def tower_calls(monkeypatch):
    """The images that go through the tower after the self-check."""
    calls = []
    encoded = ImageEncoder._encode
    monkeypatch.setattr(
        ImageEncoder, "_encode", lambda tower, i, **more: calls.append(image_with(i).name) or encoded(tower, i, **more)
    )
    return lambda: sorted(name for name in calls if name.endswith(".png"))


@pytest.mark.parametrize(("part", "times"), [("none", 1), ("tower", 2)])
def test_an_image_goes_through_the_tower_once_a_step_or_once_in_all(project, tower_calls, part, times):
    prepared(project, "gemma3")
    project.run("train", f"trainer.train_vision={part}", "trainer.micro_batch_tokens=40", "trainer.max_steps=2")
    assert tower_calls() == sorted(["a.png", "b.png", "c.png"] * times)


def test_a_steps_features_stay_when_there_is_no_room_to_keep_any(project, tower_calls, monkeypatch):
    prepared(project, "llava")
    monkeypatch.setattr(pixel_queue, "FEATURE_CACHE_BYTES", 0)
    project.run("train", "trainer.micro_batch_tokens=40")
    assert tower_calls() == ["a.png", "b.png", "c.png"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_an_image_that_several_micro_batches_share_is_computed_once(project, family, monkeypatch):
    model, processor = prepared(project, family)
    monkeypatch.setattr(shared_prefix, "SHORTEST", 8)
    rows = [{"prompt": "<image>Which?", "images": ["a.png"], "answer": f"{n} one two six " * 3} for n in range(7)]
    write_rows(project.folder, rows)
    project.run("train", "trainer.train_vision=tower", "trainer.micro_batch_tokens=60")
    rows_alone = [stock_inputs(processor, project.folder, row, row["answer"])["input_ids"].numel() for row in rows]
    prompt = stock_inputs(processor, project.folder, rows[0])["input_ids"].numel()
    assert project.metrics()[0]["computed_tokens"] <= sum(rows_alone) - 6 * (prompt - 1)
    loss = stock_loss(model, processor, project.folder, rows)
    assert_same_tensors(steps_taken(project, model), stock_gradients(model, loss))


@pytest.mark.parametrize(
    ("family", "where", "name", "fault"),
    [
        ("qwen3_vl", Vision, "_positions", lambda _, batch, __: batch.positions[None]),
        ("gemma3", extension, "_reach", lambda tokens, _: np.arange(tokens)),
    ],
)
def test_a_tree_that_gets_images_wrong_is_caught_and_rows_take_its_place(
    project, monkeypatch, family, where, name, fault
):
    model, processor = prepared(project, family)
    monkeypatch.setattr(where, name, fault)
    assert "prefix tree does not suit" in " ".join(project.run("train", "trainer.train_vision=tower").output.split())
    assert project.state()["layout"] == "shared"
    assert_same_tensors(
        steps_taken(project, model), stock_gradients(model, stock_loss(model, processor, project.folder))
    )


def test_features_that_differ_from_the_stock_ones_are_refused(project, monkeypatch):
    prepared(project, "llava")
    joined = ImageEncoder.joined
    monkeypatch.setattr(ImageEncoder, "joined", lambda tower, features: joined(tower, features[::-1]))
    assert "cannot be given images" in project.run("train", status=2).output


def pair_totals(model, processor, folder, row):
    return [stock_log_probs(model, processor, folder, row, row[side]).sum() for side in ("answer", "rejected")]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES[:5])
def test_dpo_has_the_formulas_gradient(project, family, tower_calls):
    model, processor = prepared(project, family)
    project.recipe["data"] |= {"completion": None, "chosen": "{answer}", "rejected": "{rejected}"}
    project.run("train", "trainer.type=dpo", "trainer.beta=0.5", "trainer.train_vision=tower")
    leads = torch.stack([torch.sub(*pair_totals(model, processor, project.folder, row)) for row in ROWS])
    loss = -torch.nn.functional.logsigmoid(0.5 * (leads - leads.detach())).mean()
    assert project.metrics()[0]["loss"] == pytest.approx(np.log(2), rel=1e-5)
    assert_same_tensors(steps_taken(project, model), stock_gradients(model, loss))


@pytest.mark.slow
def test_kto_has_the_formulas_gradient(project):
    model, processor = prepared(project, "qwen3_vl")
    project.run("train", "trainer.type=kto", "trainer.beta=0.5", "trainer.train_vision=tower")
    totals = torch.stack([pair_totals(model, processor, project.folder, row)[0] for row in ROWS])
    signs = torch.tensor([1.0 if row["label"] else -1.0 for row in ROWS])
    loss = torch.sigmoid(-signs * 0.5 * (totals - totals.detach())).mean()
    assert_same_tensors(steps_taken(project, model), stock_gradients(model, loss))


LOGGING_REWARD = """
import json

def even(completion_ids, images, **_):
    rewards = [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
    with open("FOLDER/samples.json", "w") as file:
        json.dump([completion_ids, rewards, images], file)
    return rewards
"""


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("family", FAMILIES[:5])
def test_grpo_has_the_formulas_gradient(project, family):
    model, processor = prepared(project, family)
    rows = ROWS[:3]
    write_rows(project.folder, rows)
    (project.folder / "rewards.py").write_text(LOGGING_REWARD.replace("FOLDER", str(project.folder)))
    trainer = {"type": "grpo", "group_size": 3, "rewards": ["rewards.py:even"], "loss": "dapo", "scale_rewards": "none"}
    project.recipe["trainer"] |= trainer | {"sampling": {"max_new_tokens": 5}, "train_vision": "tower"}
    project.run("train", "data.shuffle=false")
    samples, rewards, files = json.loads((project.folder / "samples.json").read_text())
    assert files == [[str(project.folder / name) for name in row["images"]] for row in rows for _ in range(3)]
    leads = (torch.tensor(rewards).view(3, 3) - torch.tensor(rewards).view(3, 3).mean(1, keepdim=True)).flatten()
    totals = [continued(model, processor, project.folder, rows[n // 3], ids).sum() for n, ids in enumerate(samples)]
    loss = -(leads * torch.stack(totals)).sum() / sum(map(len, samples))
    assert_same_tensors(steps_taken(project, model), stock_gradients(model, loss))


def continued(model, processor, folder, row, ids):
    """The stock log-probabilities of tokens after a prompt. With a placeholder among them, they go one at a time."""
    inputs = stock_inputs(processor, folder, row)
    if processor.image_token_id not in ids:  # a hybrid's cache has no backward pass
        for name in {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
            added = ids if name == "input_ids" else [int(name == "attention_mask")] * len(ids)
            inputs[name] = torch.cat([inputs[name], torch.tensor([added])], 1)
        return model(**inputs, use_cache=False).logits[0, -len(ids) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
    output = model(**inputs, use_cache=True)
    found = []
    for token in ids:
        found.append(output.logits[0, -1].log_softmax(-1)[token])
        output = model(input_ids=torch.tensor([[token]]), cache=output.cache, use_cache=True)
    return torch.stack(found)


def test_a_placeholder_in_a_sample_is_a_token_like_any_other(tmp_path):
    model, processor = save_vlm("llava", tmp_path)
    write_rows(tmp_path)
    ours = ImageProcessor(lambda: processor, "", processor.image_token_id, None)
    prompt = stock_inputs(processor, tmp_path, ROWS[0])["input_ids"][0].numpy()
    ids = np.where(prompt == ours.placeholder_id, id_of(ImageFile(tmp_path / "a.png", "a.png")), prompt).tolist()
    sample = [7, ours.placeholder_id, 9]
    expected = continued(model, processor, tmp_path, ROWS[0], sample)
    scorer = Scorer(model, torch.device("cpu"), torch.float32, [Vision(ours)])
    found = scorer(padded_batch([example(ids + sample, skip=len(ids))])).log_probs
    assert torch.allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_two_way_attention_in_a_tree_equals_a_written_out_mask(seed, monkeypatch):
    rng = np.random.RandomState(seed)
    monkeypatch.setattr(cascade, "LONGEST_CAUSAL", {"cpu": 5})
    monkeypatch.setattr(masked, "MERGE_UP_TO", 6)
    monkeypatch.setattr(masked, "SPLIT_ABOVE", 7)
    pieces = [[1, 2], [3], [4] * 9, [5, *[-1] * 8, 6], [5, -2, -2, 6]]
    rows = [[token for index in rng.randint(0, 5, 4) for token in pieces[index]] for _ in range(5)]
    batch = tree_batch([example(row) for row in rows])
    ids, at = batch.input_ids[0], np.arange(batch.input_ids.size)
    run = np.cumsum(np.diff(ids, prepend=0) != 0)
    together = (run[:, None] == run) & (ids < 0)
    sees = ((at <= at[:, None]) & (at[:, None] < batch.ends)) | together
    window = Window(6) if seed % 3 == 0 else None
    sees &= batch.positions > batch.positions[:, None] - (6 if window else 999)
    inputs = [torch.tensor(rng.randn(1, 2, len(ids), 8), requires_grad=True) for _ in range(3)]
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, torch.tensor(sees)).transpose(1, 2)
    layer = torch.nn.Module()
    reach = np.where(ids < 0, (together * at).max(1), at)
    tree = AttentionPlan(batch.positions, batch.ends, {"cascade"} if seed % 2 == 0 else set(), reach=reach)
    found, _ = tree_attention(layer, *inputs, window_marker(window), ftcli_tree=tree)
    assert torch.allclose(found, expected)
    for ours, theirs in zip(*(torch.autograd.grad(x.square().sum(), inputs) for x in (found, expected)), strict=True):
        assert torch.allclose(ours, theirs)
