"""A step on fixed rollouts of three turns, against its formula over stock forward passes; on one process and two.

The stand-in server says the fixed turns. Everything after that is as in any run. The cases on two ranks share a launch.
"""

import json
import sys
from contextlib import ExitStack

import agents
import pytest
import rank_worker
import torch
from conftest import ROWS, TIMES, Project
from safetensors.torch import load_file
from stand_in import stand_in
from toys import assert_same_tensors
from transformers import AutoModelForCausalLM
from vllm_stand_in import Vllm

from ftcli.engines.launch import launch
from ftcli.engines.ranks import Ranks

TOKENIZER = agents.TOKENIZER
FIXED = {  # the template, the loss, and how far the server's log-probabilities are off
    "keeps": ("keeps", "dapo", 0),
    "drops": ("drops", "grpo", 0),
    "drops, by sequence, with a gap": ("drops", "dr_grpo", 0.72),
}
SHARDED = {
    "fsdp": ["engine.type=fsdp"],
    "zero3": ["engine.type=deepspeed"],
    "zero3 with lora": ["engine.type=deepspeed", "adapter.r=2"],
    "fsdp, too large to gather": ["engine.type=fsdp"],
    "zero3, too large to gather": ["engine.type=deepspeed"],
}


def encoded(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def rollout(row, member, template):
    """Each turn's context and sampled ids, and the reward."""
    words, chat, turns = row["category"].split(), [{"role": "user", "content": row["text"] + " Look."}], []
    options = {"chat_template": agents.TEMPLATES[template], "tokenize": False, "add_generation_prompt": True}
    tools = [{"type": "function", "function": agents.SCHEMA}]
    context = TOKENIZER.encode(TOKENIZER.apply_chat_template(chat, tools, **options))  # with BOS
    for (thought, said), index in zip(agents.turns_of(member), (0, 9 * (member % 2), None), strict=True):
        turns.append((context, ids := agents.spelt(f"<think>{thought}</think>{said}")))
        result = words[0] if index == 0 else "{'error': 'IndexError: list index out of range'}"
        calls = [{"function": {"name": "at", "arguments": {"i": index}}}]
        chat += [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": result}]
        between = f"\n<|im_start|>user\n<tool_response>\n{result}\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
        rewritten = TOKENIZER.apply_chat_template(chat, tools, **options)
        context = context + ids + encoded(between) if template == "keeps" else TOKENIZER.encode(rewritten)
    return turns, 2 + 0.2 - len(said) / 10


def written_out(model, template, loss, shift):
    sums, lengths = [], []
    for row in ROWS[:2]:
        group = [rollout(row, member, template) for member in range(3)]
        rewards = torch.tensor([reward for _, reward in group], dtype=torch.float64)
        for (turns, _), lead in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            log_probs, weights = [], []
            for context, ids in turns:
                logits = model(input_ids=torch.tensor([context + ids])).logits[0, len(context) - 1 : -1] / 0.8
                log_probs.append(logits.log_softmax(-1)[range(len(ids)), ids])
                weights.append((shift * (-1.0) ** torch.arange(len(ids))).exp().clamp(max=2))
            moved = torch.cat(log_probs) - torch.cat(log_probs).detach()
            sums.append(-(torch.cat(weights) * (moved.mean() if shift else moved).exp() * lead).sum())
            lengths.append(len(moved))
    if loss == "grpo":
        return sum(total / length for total, length in zip(sums, lengths, strict=True)) / 6, lengths
    return sum(sums) / (sum(lengths) if loss == "dapo" else 6 * 400), lengths


def served(folder, name, servers):
    """A project whose server is fresh."""
    template, loss, shift = FIXED[name]
    folder.mkdir(exist_ok=True)
    agents.set_up(project := Project(folder, None), template=template)
    server = Vllm(project.recipe["base_model"], agents.script)
    server.shift = shift
    project.recipe["trainer"] |= {"loss": loss, "micro_batch_tokens": 900}
    project.recipe["trainer"]["sampling"] |= {
        "engine": "vllm",
        "url": servers.enter_context(stand_in(server)),
        "temperature": 0.8,
    }
    if shift:  # a ratio by sequence needs two updates, of which the first is looked at
        project.recipe["trainer"] |= {"ratio": "sequence", "updates": 2, "max_steps": 2, "save_every": 2}
        project.recipe["optimizer"]["learning_rate"] = 1e-3
    return project


def assert_formula(project, name):
    model = AutoModelForCausalLM.from_pretrained(project.recipe["base_model"]).double()
    loss, lengths = written_out(model, *FIXED[name])
    loss.backward()
    line = project.metrics()[0]
    gradient = {key: parameter.grad for key, parameter in model.named_parameters()}
    assert line["loss"] == pytest.approx(loss.item(), abs=1e-5) and line["scored_tokens"] == sum(lengths)
    assert line["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradient.values()).item(), rel=1e-5)
    assert [line[key] for key in ("turns", "tool_calls", "tool_failures", "cut_off")] == pytest.approx([3, 2, 1 / 3, 0])
    assert line["sampler_gap"] == pytest.approx(FIXED[name][2], abs=1e-5)
    if FIXED[name][2]:
        assert line["truncated"] == pytest.approx(0.5, abs=0.02)
    else:
        after = load_file(project.output / "model/model.safetensors")
        assert_same_tensors({key: (p - after[key]) / 0.1 for key, p in model.named_parameters()}, gradient, 1e-4)


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.slow_after(1)
def test_loss_and_gradient_are_the_formula(tmp_path, name):
    with ExitStack() as servers:
        (project := served(tmp_path, name, servers)).run("train")
    assert_formula(project, name)


def talking(folder):
    folder.mkdir()
    agents.set_up(project := Project(folder, None), "Talker")
    project.recipe["trainer"] |= {"max_steps": 2, "batch_size": 3, "rewards": ["length"]}
    project.recipe["data"]["eval"] = {"path": "rows.jsonl", "limit": 1}  # so a rank has nothing to sample
    return project


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder, cases, projects = tmp_path_factory.mktemp("ranks"), [], {}

    def add(name, project, overrides=(), **more):
        projects[name] = project
        cases.append(
            {"recipe": project.save(), "overrides": list(overrides), "report": str(project.folder / "report.json")}
            | more
        )

    with ExitStack() as servers:
        for name, engine in zip(FIXED, ("ddp", "fsdp", "ddp"), strict=True):
            add(name, served(folder / name, name, servers), [f"engine.type={engine}"])
        for name, overrides in SHARDED.items():
            add(name, talking(folder / name), overrides, checked=True, gathers="too large" not in name)
        project = talking(folder / "failing")
        (project.folder / "shelf.py").write_text(
            agents.CODE.replace("self.heard = 0", "self.heard = 0 / ('4:' not in row['text'])")
        )
        add("failing", project, ["engine.type=fsdp", "trainer.save_every=null"], checked=True, fails=True)
        (folder / "cases.json").write_text(json.dumps(cases))
        assert launch([sys.executable, rank_worker.__file__, str(folder / "cases.json")], 2, lambda: None) == 0
    return projects


def reports(project):
    return json.loads((project.folder / "report.json").read_text())


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.slow
def test_on_two_ranks_too(on_two_ranks, name):
    assert on_two_ranks[name].state()["world_size"] == 2
    assert_formula(on_two_ranks[name], name)


@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.slow
def test_a_sharded_model_plays_one_processs_rollouts_and_is_gathered_once_for_them(on_two_ranks, name):
    project = on_two_ranks[name]
    alone = project.folder / "alone"
    overrides = [*SHARDED[name][1:], f"output_dir={alone}"]
    rank_worker.run_case(Ranks(torch.device("cpu")), project.save(), overrides)
    for split in ("train", "eval"):
        for ours, theirs in zip(project.metrics(split), project.metrics(split, alone), strict=True):
            keys = ours.keys() - {*TIMES, "computed_tokens", "split"}
            assert {key: ours[key] for key in keys} == pytest.approx(
                {key: theirs[key] for key in keys}, rel=1e-4, abs=1e-6
            )
    assert project.metrics()[0]["turns"] > 2
    assert [one["sharded_while_sampling"] for one in reports(project)] == ["too large" in name] * 2


@pytest.mark.slow
def test_a_failure_on_one_rank_of_a_sharded_run_is_raised_on_all_and_leaves_a_checkpoint(on_two_ranks):
    project = on_two_ranks["failing"]
    for report in reports(project):
        assert "On rows.jsonl:5, the environment's reset raised ZeroDivisionError at shelf.py:" in report["error"]
    assert [path.name for path in project.output.glob("checkpoints/*")] == ["step-1"]
