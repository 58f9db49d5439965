"""A run's drift from its base, against stock transformers, and the limit on it."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from conftest import ftcli, untimed
from safetensors.torch import load_file
from toys import assert_same_tensors, toy_tokenizer
from transformers import AutoModelForCausalLM

from ftcli.build import drift, drift_prompts
from tests.runs.test_resume import stop  # noqa: F401

PROMPTS = [{"prompt": f"Where is account {word}?"} for word in ("one", "two", "three", "four", "five", "six", "one")]


@pytest.fixture
def project(project):
    project.write_rows(PROMPTS, "general.jsonl")
    project.recipe["trainer"] |= {"measure_drift": True, "max_steps": 2}
    project.recipe["optimizer"] = {"learning_rate": 0.01, "warmup": 0}
    return project


@pytest.fixture
def answers(monkeypatch):
    """Has a list of the base's answers for measuring, and then one of those for training."""
    made = []
    answer = drift._answers

    def recording(*arguments):
        made.append(answer(*arguments))
        return made[-1]

    monkeypatch.setattr(drift, "_answers", recording)
    return made


def stock_drift(base, tuned, examples, listed=64):
    """KL(base || tuned) for each token of the answers, with all but the base's likeliest tokens as one."""
    divergences = []
    for (sequence,) in (example.sequences for example in examples):
        ids = torch.tensor(sequence.ids[None]).long()
        is_answer = torch.tensor(sequence.weights[1:] > 0)
        p, q = (model(ids).logits[0, :-1][is_answer].double().softmax(-1) for model in (base, tuned))
        top = p.topk(listed).indices
        p, q = (torch.cat([x.gather(1, top), 1 - x.gather(1, top).sum(1, keepdim=True)], 1) for x in (p.detach(), q))
        divergences.append((p * (p / q).log()).sum(1))
    return torch.cat(divergences).mean()


def prompt_of(example):
    (sequence,) = example.sequences
    return toy_tokenizer().decode(sequence.ids[sequence.weights == 0])


def test_the_drift_is_the_kl_from_the_base_and_is_shown_everywhere(project, llama_folder, answers):
    summary = json.loads(project.run("train", "--json").stdout)
    base, tuned = (AutoModelForCausalLM.from_pretrained(folder) for folder in (llama_folder, project.output / "model"))
    (measured,) = answers
    expected = stock_drift(base, tuned, measured).item()
    assert summary["drift"] == project.state()["drift"] == pytest.approx(expected, rel=1e-4) and expected > 0.01
    assert prompt_of(measured[0]).endswith("fridge?<|im_end|>\n<|im_start|>assistant\n")
    assert prompt_of(measured[-1]).startswith("<s>Im neunzehnten") and len(measured) == 24

    ftcli("export", "run")
    ftcli("report", "run")
    texts = [(project.output / name).read_text() for name in ("model/README.md", "export/README.md", "report.html")]
    for text in (*texts, " ".join(project.run("train").stdout.split())):
        assert f"{expected:.3f} nats a token" in text

    project.run("train", "trainer.measure_drift=false", "output_dir=unmeasured")
    assert "drift" not in json.loads((project.folder / "unmeasured/run.json").read_text())
    weights = (load_file(project.folder / name / "model/model.safetensors") for name in ("run", "unmeasured"))
    assert_same_tensors(*weights, 0)


def test_a_step_under_max_drift_adds_the_kl_on_other_prompts(project, llama_folder, answers):
    project.recipe["trainer"] |= {"max_drift": 0.1, "drift_prompts": "general.jsonl", "batch_size": 11}
    project.recipe["optimizer"] = {"type": "sgd", "learning_rate": 0.1, "warmup": 0, "schedule": "constant"}
    project.recipe["optimizer"] |= {"max_grad_norm": None, "weight_decay": 0}
    project.run("train")
    measured, trained = ([example for example in made if example.sequences[0].targets] for made in answers)
    prompts = [set(map(prompt_of, examples)) for examples in (measured, trained)]
    assert len(prompts[0]) == len(measured) == 3 and prompts[0].isdisjoint(prompts[1]) and len(trained) == 4

    # The KL has no gradient in step 1, where the model is its base. So step 2 alone differs from a plain run's.
    plain = ["trainer.max_drift=null", "trainer.drift_prompts=null", "trainer.measure_drift=false"]
    project.run("train", *plain, "output_dir=plain")
    project.run("train", *plain, "output_dir=first", "trainer.max_steps=1")
    base, first = (AutoModelForCausalLM.from_pretrained(path) for path in (llama_folder, "first/model"))
    order = drift.Order(((len(answers[1]), 1.0),), 2, 0)
    kl = stock_drift(base, first, [answers[1][row] for row in order.rows_of(2)])
    kl.backward()
    expected = load_file("plain/model/model.safetensors")
    for name, parameter in first.named_parameters():
        expected[name] -= 0.1 * parameter.grad
    assert_same_tensors(load_file("run/model/model.safetensors"), expected, 1e-5)
    line, plain_line = project.metrics()[1], project.metrics(output=project.folder / "plain")[1]
    assert line["drift_loss"] == pytest.approx(kl.item(), rel=1e-4)
    assert line["loss"] == pytest.approx(plain_line["loss"] + kl.item(), rel=1e-4)


@pytest.mark.slow
def test_max_drift_holds_the_limit_and_resumes_exactly(project, stop):  # noqa: F811
    project.recipe["trainer"] |= {"max_steps": 60}
    project.recipe["optimizer"]["learning_rate"] = 0.002
    project.run("train", "output_dir=free")
    project.recipe["trainer"]["max_drift"] = limit = json.loads(Path("free/run.json").read_text())["drift"] / 3
    project.run("train", "output_dir=unbroken")
    stop(37)
    assert "trainer.max_drift was" in project.run("train", "trainer.max_drift=9", status=2).stderr
    project.run("train")
    lines = project.metrics()
    assert list(map(untimed, lines)) == list(map(untimed, project.metrics(output=project.folder / "unbroken")))
    assert project.state()["drift"] == json.loads(Path("unbroken/run.json").read_text())["drift"] < limit
    assert lines[36]["drift_weight"] != 1 and lines[-1]["loss"] < lines[0]["loss"]


@pytest.mark.parametrize(
    ("command", "overrides", "words"),
    [
        ("validate", "trainer.measure_drift=false trainer.max_drift=1", "no effect when measure_drift is false"),
        ("validate", "trainer.type=classify trainer.max_drift=1", "on classify, which writes no text"),
        ("validate", "trainer.drift_prompts=gone.jsonl", "trainer.drift_prompts"),
        ("preprocess", "trainer.max_drift=1 trainer.drift_prompts={path:~general.jsonl,first:~1}", "two or more"),
    ],
)
def test_keys_that_cannot_take_effect_are_refused(project, command, overrides, words):
    result = project.run(command, *(text.replace("~", " ") for text in overrides.split()), status=2)
    assert words in " ".join(result.output.split())


def test_no_built_in_prompt_both_measures_and_trains():
    written = yaml.safe_load(Path(drift_prompts.__file__).with_suffix(".yaml").read_bytes())
    prompts = [text for kinds in written.values() for texts in kinds.values() for text in texts]
    assert all(isinstance(text, str) for text in prompts) and len(set(prompts)) == len(prompts)
