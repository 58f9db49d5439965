"""Every pair of features meets in some recipe, which is refused at `validate` or gives the plain run's result.

The recipes are drawn from a seed. Those that train hold no refused pair, so a refusal hides no other pair.
They all train on one launch of two ranks.
"""

import json
import random
import sys
from itertools import combinations, product
from typing import NamedTuple

import pytest
import rank_worker
import torch
import vision
import yaml
from conftest import JUDGED, REWARDS, ftcli
from families import shrunk_model
from toys import END, EOS, assert_same_tensors, save_model, tiny_model
from transformers import AutoConfig, AutoModelForImageTextToText

from ftcli.engines.launch import launch
from ftcli.recipe.compatibility import INCOMPATIBLE
from tests.engines.test_engines import approximately, result_in

pytestmark = pytest.mark.slow
SEED = 0


class Case(NamedTuple):
    trainer: str = "sft"
    adapter: str = "none"
    engine: str = "ddp"
    images: bool = False
    streaming: bool = False
    experts: bool = False
    hybrid: bool = False
    sequence_parallel: bool = False
    compile: bool = False
    resume: bool = False
    max_drift: bool = False

    def __str__(self):
        return "-".join(name if value is True else value for name, value in self._asdict().items() if value)


TRAINERS = {
    "sft": {},
    "dpo": {"sft_weight": 0.1},
    "kto": {"bad_weight": 2},
    "reward": {"centring": 0.1},
    "gkd": {"teacher": "./teacher", "sampling": {"max_new_tokens": 3}},
    "grpo": {"group_size": 2, "beta": 0.1, "rewards": ["rewards.py:even"], "sampling": {"max_new_tokens": 3}},
}
ENGINES = {
    "ddp": {"type": "ddp"},
    "fsdp": {"type": "fsdp"},
    "zero2": {"type": "deepspeed", "zero_stage": 2},
    "zero3": {"type": "deepspeed", "zero_stage": 3},
}
VALUES = dict.fromkeys(Case._fields, (False, True))
VALUES |= {"trainer": tuple(TRAINERS), "adapter": ("none", "lora", "qlora"), "engine": tuple(ENGINES)}
REFUSED = [
    {"trainer": "reward", "images": True},
    {"trainer": "gkd", "images": True},
    {"trainer": "kto", "streaming": True},
    {"adapter": "qlora", "engine": "zero2"},
    {"adapter": "qlora", "engine": "zero3"},
    {"engine": "zero3", "compile": True},
    {"images": True, "streaming": True},
    {"images": True, "sequence_parallel": True},
    {"hybrid": True, "sequence_parallel": True},
]


def pairs_in(case):
    return set(map(frozenset, combinations(case._asdict().items(), 2)))


def is_refused(case):
    return any(pair.items() <= case._asdict().items() for pair in REFUSED)


def draw_cases():
    """Returns recipes that are not refused, and that together have every pair of values that such a recipe can."""
    allowed = [case for case in map(Case._make, product(*VALUES.values())) if not is_refused(case)]
    random.Random(SEED).shuffle(allowed)
    candidates = {case: pairs_in(case) for case in allowed[:1000]}
    uncovered = set().union(*candidates.values())
    cases = []
    while uncovered:
        # Compiling and resuming take most of the time, so each must cover some more pairs to be chosen.
        useful = [case for case in candidates if not uncovered.isdisjoint(candidates[case])]
        cases.append(max(useful, key=lambda case: len(candidates[case] & uncovered) - 2 * case.compile - case.resume))
        uncovered -= candidates[cases[-1]]
    return cases


TRAINED = draw_cases()
NOT_TRAINED = [Case(**pair) for pair in REFUSED]


def text_model(experts, hybrid):
    if hybrid:
        layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        return shrunk_model("qwen3_next" if experts else "qwen3_5_text", **layers)
    if experts:
        return tiny_model("qwen3_moe", num_hidden_layers=1, mlp_only_layers=[])
    return tiny_model(num_hidden_layers=1)


def save_vision_model(experts, hybrid, folder):
    family = "qwen3_5" if hybrid else "qwen3_vl"
    model, processor = vision.tiny_vlm(family)
    if experts:
        config = model.config.to_dict()
        for section in (config, config["text_config"], config["vision_config"]):
            del section["model_type"]
        config["text_config"] |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        config["text_config"] |= {"shared_expert_intermediate_size": 16} if hybrid else {}
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(f"{family}_moe", **config))
        model.generation_config.eos_token_id = [END, EOS]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def model_name(images, experts, hybrid):
    return f"./model-{images:d}{experts:d}{hybrid:d}"


def recipe_of(case, processes):
    rows = "images" if case.images else "text"
    answer = "chosen" if case.trainer in ("dpo", "reward") else "completion"
    data = {"train": {"path": f"{rows}.jsonl", "streaming": case.streaming}, "eval": f"{rows}-eval.jsonl"}
    data |= {"prompt": "{prompt}", answer: "{chosen}", "images": "images" if case.images else None}
    # Three rows do not divide between two ranks, and the budget cuts them into several micro-batches.
    trainer = {"type": case.trainer, "max_steps": 2, "batch_size": 3, "micro_batch_tokens": 60, "precision": "fp32"}
    if case.trainer != "reward":
        trainer |= {"measure_drift": case.max_drift, "max_drift": 0.01 if case.max_drift else None}
    adapter = None
    if case.adapter != "none":
        adapter = {"r": 3, "experts": case.experts}
    elif case.experts:
        trainer["router_balancing"] = 0.1
    engine = {"processes": processes, "compile": case.compile, "sequence_parallel": 1 + case.sequence_parallel}
    return {
        "base_model": {
            "name": model_name(case.images, case.experts, case.hybrid),
            "quantization": "nf4" if case.adapter == "qlora" else None,
        },
        "adapter": adapter,
        "data": data,
        "trainer": trainer | TRAINERS[case.trainer],
        # SGD shows a gradient of the wrong scale, and its momentum is a state that resuming must restore.
        "optimizer": {"type": "sgd", "learning_rate": 0.02, "momentum": 0.5, "schedule": "constant", "warmup": 0},
        "engine": ENGINES[case.engine] | engine,
    }


def write_recipe(folder, name, case, processes=2):
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(recipe_of(case, processes) | {"output_dir": name}))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joints")
    with_images = [{"chosen": row["answer"]} | row for row in vision.ROWS]
    for name, rows in (("text", JUDGED), ("images", with_images)):
        rows = [{key: value for key, value in row.items() if key != "answer"} for row in rows]
        vision.write_rows(folder, rows[:4] + rows[5:], f"{name}.jsonl")
        vision.write_rows(folder, rows[4:5], f"{name}-eval.jsonl")
    (folder / "rewards.py").write_text(REWARDS)
    save_model(tiny_model("qwen3", num_hidden_layers=1), folder / "teacher")
    for experts, hybrid in product((False, True), repeat=2):
        torch.manual_seed(0)
        save_model(text_model(experts, hybrid), folder / model_name(False, experts, hybrid))
        save_vision_model(experts, hybrid, folder / model_name(True, experts, hybrid))
    return folder


@pytest.fixture(scope="module")
def on_two_ranks(folder, request):
    """Trains the cases that were selected. One that resumes is stopped after its first step, and started again."""
    items = [item for item in request.session.items if "on_two_ranks" in item.fixturenames]
    jobs = []
    for case in (item.callspec.params["case"] for item in items if item.module is request.module):
        job = {"recipe": str(write_recipe(folder, str(case), case)), "overrides": [], "fails": True}
        job["report"] = str(folder / f"{case}.json")
        if case.resume:
            jobs.append(job | {"stop_after": 1})
        jobs.append(job)
    (folder / "jobs.json").write_text(json.dumps(jobs))
    assert launch([sys.executable, rank_worker.__file__, str(folder / "jobs.json")], 2, lambda: None) == 0


def near_zero(line):
    """grpo's loss and kl are differences that nearly cancel, so their rounding goes by the size of their parts.

    The loss sums advantages of about 1. kl is half the square of a gap between log-probabilities, each good to 5e-7.
    """
    if "no_signal" not in line or "kl" not in line:
        return {}
    gap = (2 * abs(line["kl"])) ** 0.5
    return {"loss": pytest.approx(line["loss"], abs=1e-7), "kl": pytest.approx(line["kl"], abs=(gap + 1e-5) * 1e-6)}


def test_every_pair_of_values_is_trained_or_is_itself_refused():
    every_pair = {
        frozenset({(first, first_value), (second, second_value)})
        for first, second in combinations(VALUES, 2)
        for first_value, second_value in product(VALUES[first], VALUES[second])
    }
    trained = set().union(*map(pairs_in, TRAINED))
    assert every_pair - trained == {frozenset(pair.items()) for pair in REFUSED}


@pytest.mark.parametrize("case", NOT_TRAINED, ids=str)
def test_validate_refuses_the_pair_by_the_table(folder, case):
    result = json.loads(ftcli("validate", write_recipe(folder, str(case), case), "--json", status=2).stdout)
    (problem,) = result["recipes"][0]["problems"]
    assert (problem["message"], problem["suggestion"]) in {(row.reason, row.fix) for row in INCOMPATIBLE}


@pytest.mark.parametrize("case", TRAINED, ids=str)
def test_the_run_equals_the_plain_one_and_can_be_used(folder, on_two_ranks, case):
    run = folder / str(case)
    ftcli("validate", folder / f"{case}.yaml")
    assert [report["error"] for report in json.loads((folder / f"{case}.json").read_text())] == [None, None]
    state = json.loads((run / "run.json").read_text())
    assert (state["status"], state["world_size"], state["compiled"]) == ("finished", 2, case.compile)
    assert (run / "checkpoints/step-1").is_dir() == case.resume

    plain = case._replace(engine="ddp", sequence_parallel=False, compile=False, resume=False)
    ftcli("train", write_recipe(folder, f"{case}-plain", plain, processes=1))
    lines, weights = result_in(folder / f"{case}-plain")
    assert any(line.get("grad_norm") for line in lines)
    found_lines, found_weights = result_in(run)
    assert found_lines == [approximately(line, 1e-5) | near_zero(line) for line in lines]
    assert_same_tensors(found_weights, weights, 1e-5)
    plain_state = json.loads((folder / f"{case}-plain/run.json").read_text())
    # Among so many draws, rounding may change a token, and so one of the 24 answers.
    assert state.get("drift", -1) == pytest.approx(plain_state.get("drift", -1), rel=0.1, abs=1e-6)

    metric = "reward" if case.trainer == "grpo" else "loss"
    evaluation = json.loads(ftcli("evaluate", run, "--json").stdout)
    assert evaluation["metrics"][metric]["tuned"]["value"] == pytest.approx(lines[-1][metric], rel=1e-4)

    flags = ["--answer", "two"] if case.trainer == "reward" else ["--max-new-tokens", 3]
    flags += ["--image", folder / "a.png"] if case.images else []
    answers = [
        json.loads(ftcli("generate", trained, "Where is it?", *flags, "--json").stdout)["answers"][0]
        for trained in (run, folder / f"{case}-plain")
    ]
    if case.trainer == "reward":
        assert answers[0]["score"] == pytest.approx(answers[1]["score"], rel=1e-4)
    else:
        assert answers[0]["generated"] == answers[1]["generated"]

    assert json.loads(ftcli("export", run, "--json").stdout)["kept"] == pytest.approx(1, abs=1e-2)
