"""grpo on the user's own agent, which calls the policy through the real openai package."""

import json
import os
import sys
from pathlib import Path

import agents
import psutil
import pytest
import torch
from conftest import ftcli, untimed
from safetensors.torch import load_file
from toys import assert_same_tensors
from transformers import AutoModelForCausalLM

from ftcli.generation.rollout import Rollout
from ftcli.processes import LOOPBACK, free_port, started
from tests.runs.test_resume import stop  # noqa: F401
from tests.trainers.test_sampling_runs import samples

CODE = """
import json, os, subprocess, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

client = openai.OpenAI(max_retries=0)
HERE = Path(__file__).parent


def user(text):
    return {"role": "user", "content": text}


def ask(*messages, **more):
    return [choice.message for choice in client.chat.completions.create(model="x", messages=messages, **more).choices]


def branching(messages):
    "Two turns, two sub-agents at once that go on from the first, and a turn that has only a summary."
    (first,) = ask(*messages, temperature=0)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(ask, *messages, first, user("Go on."), stop=["e", "a"])
        others = pool.submit(ask, *messages, first, user("Look."), n=2)
    said = [message.content for message in (first, *second.result(), *others.result())]
    stream = client.chat.completions.create(model="x", messages=[user(f"Summary: {len(said[1])}")], stream=True)
    said.append("".join(chunk.choices[0].delta.content or "" for chunk in stream))
    with open(HERE / "said.jsonl", "a") as log:
        print(json.dumps(sorted(said)), file=log)
    return len("".join(said)) / 10


def refused(messages, base_url, api_key):
    def outcome(*messages, key=api_key, **more):
        try:
            openai.OpenAI(base_url=base_url, api_key=key).chat.completions.create(model="x", messages=messages, **more)
        except openai.APIStatusError as error:
            return [type(error).__name__, error.status_code, error.code]

    found = {
        "wrong": outcome(*messages, key="ftcli-guess"),
        "large": outcome(user("x" * 17_000_000)),
        "long": outcome(user("x!" * 1500)),
        "calls": [outcome(*messages) for _ in range(3)],
    }
    if (HERE / "key").exists():
        found["finished"] = outcome(*messages, key=(HERE / "key").read_text())
        (HERE / "found.json").write_text(json.dumps(found))
    (HERE / "key").write_text(api_key)
    return time.time() % 1


def unreliable(messages, row):
    (answer,) = ask(*messages)
    number = int(row["text"].split()[1][:-1])
    if number == 0:
        raise KeyError("gone")
    if number == 1:
        (HERE / f"{subprocess.Popen(['sleep', '60']).pid}.pid").touch()
        time.sleep(60)
    if number == 2:
        os._exit(3)
    return len(answer.content)


def elsewhere():
    return 1.0
"""
COMMAND = """
import json, os, sys, urllib.request

given = json.load(sys.stdin)
body = json.dumps({"messages": given["messages"]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
print("thinking")
print(json.load(urllib.request.urlopen(request))["usage"]["completion_tokens"] if given["row"]["category"] else "")
sys.exit(sys.argv[1] if sys.argv[1:] else 0)
"""


@pytest.fixture
def own(project):
    agents.set_up(project)
    (project.folder / "agent.py").write_text(CODE)
    for key in ("environment", "rewards", "max_turns"):
        del project.recipe["trainer"][key]
    project.recipe["trainer"] |= {"agent": "agent.py:branching", "sampling": {"max_new_tokens": 30, "temperature": 0.8}}
    return project


def said(result):
    return " ".join(result.stderr.split())


@pytest.mark.parametrize("ranks", [None, "engine.type=ddp", "engine.type=fsdp"])
@pytest.mark.slow_after(1)
def test_loss_and_gradient_are_the_formula_on_each_call_alone(own, ranks, monkeypatch):
    recorded, of = [], Rollout.of
    monkeypatch.setattr(Rollout, "of", lambda *given: recorded.append(given) or of(*given))
    own.run("train", "trainer.micro_batch_tokens=150")
    seen = sorted(map(json.loads, (own.folder / "said.jsonl").read_text().splitlines()))
    assert seen == sorted(sorted(turn.text.lstrip() for turn in turns) for _, turns, _ in recorded)
    if ranks:
        own.run("train", "--overwrite", "engine.processes=2", ranks)

    model = AutoModelForCausalLM.from_pretrained(own.recipe["base_model"]).double()
    loss = tokens = continued = 0
    for source in {row.source for row, _, _ in recorded}:
        group = [(turns, transcript.outcome.reward) for row, turns, transcript in recorded if row.source == source]
        rewards = torch.tensor([reward for _, reward in group], dtype=torch.float64)
        for (turns, _), lead in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            first = [*turns[0].prompt, *turns[0].sample.ids]
            continued += sum(list(turn.prompt[: len(first)]) == first for turn in turns)
            for prompt, sample, _, _ in turns:
                logits = model(input_ids=torch.tensor([[*prompt, *sample.ids]])).logits[0, len(prompt) - 1 : -1] / 0.8
                log_probs = logits.log_softmax(-1)[range(len(sample.ids)), sample.ids]
                loss, tokens = loss - (lead * (log_probs - log_probs.detach()).exp()).sum(), tokens + len(sample.ids)
    (loss / tokens).backward()
    (line,) = own.metrics()
    assert line["loss"] == pytest.approx(loss.item() / tokens, abs=1e-5) and line["scored_tokens"] == tokens
    assert line["turns"] == 5 and line["sampler_gap"] < 1e-5 and continued > 9
    after = load_file(own.output / "model/model.safetensors")
    gradient = {key: parameter.grad for key, parameter in model.named_parameters()}
    assert_same_tensors({key: (p - after[key]) / 0.1 for key, p in model.named_parameters()}, gradient)
    shown = samples(own)[0]
    assert shown["prompt"][0]["content"].startswith("Summary") and [len(chat) for chat in shown["branches"]] == [4] * 3


def test_bad_requests_get_the_apis_errors_and_the_run_goes_on(own):
    own.run("train", "trainer.agent={function: agent.py:refused, at_once: 1, max_calls: 2}", "trainer.batch_size=1")
    assert json.loads((own.folder / "found.json").read_text()) == {
        "wrong": ["AuthenticationError", 401, "invalid_api_key"],
        "finished": ["AuthenticationError", 401, "invalid_api_key"],
        "large": ["APIStatusError", 413, "request_too_large"],
        "long": ["BadRequestError", 400, "context_length_exceeded"],
        "calls": [None, None, ["BadRequestError", 400, "max_calls_exceeded"]],
    }
    assert (own.metrics()[0]["turns"], own.metrics()[0]["failed_rollouts"]) == (2, 0)


@pytest.mark.slow
def test_rollouts_that_crash_or_hang_are_left_out_and_stop_the_run_if_they_are_most(own):
    keys = ["trainer.agent={function: agent.py:unreliable, timeout: 2}", "trainer.beta=0.1"]
    warning = said(own.run("train", *keys, "trainer.batch_size=8"))
    assert "On rows.jsonl:1, it raised KeyError at agent.py:" in warning
    (line,) = own.metrics()
    assert line["failed_rollouts"] == line["unrewarded"] == 3 / 8
    assert line["cut_off"] == sum(row["ending"] == "length" for row in samples(own)) / 8
    assert not any(
        psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
        for pid in (int(path.stem) for path in own.folder.glob("*.pid"))
    )
    faults = [row["fault"] for row in samples(own)]
    assert "nor ended for 2 seconds" in faults[3] and "ended its process" in faults[6]
    ftcli("report", "run")
    assert "The agent failed. On rows.jsonl:1, it raised KeyError" in (own.output / "report.html").read_text()
    own.write_rows([{"text": f"Order {number}?"} for number in (0, 5)], "asked.jsonl")
    result = ftcli("generate", "run", "--data", "asked.jsonl", "--json")
    failed, answered = json.loads(result.stdout)["answers"]
    assert "it raised KeyError" in failed["error"] and "generated" not in failed and "error" not in answered
    assert "The agent failed in 1 of 2 rollouts" in said(result)

    error = said(own.run("train", *keys, "trainer.batch_size=4", "trainer.group_size=4", "--overwrite", status=1))
    assert "The agent failed in 12 of the last 16 rollouts. On rows.jsonl:1, it raised KeyError" in error
    assert "made no call to the model" in said(
        own.run("train", "trainer.agent=agent.py:elsewhere", "--overwrite", status=1)
    )


@pytest.mark.slow
def test_a_command_runs_in_the_recipes_folder_and_prints_its_reward(own, monkeypatch, tmp_path_factory):
    (own.folder / "command.py").write_text(COMMAND)
    own.recipe["trainer"]["agent"] = {"command": f"'{sys.executable}' command.py"}
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    own.run("train")
    assert own.metrics()[0]["reward"] == pytest.approx(own.metrics()[0]["sample_length"])
    own.recipe["trainer"]["agent"]["command"] += " 'No database'"
    assert "it ended with status 1: No database" in said(own.run("train", "--overwrite", status=1))


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_the_other_commands_open_it(own, stop):  # noqa: F811
    keys = ["trainer.max_steps=3", "data.eval=2", "adapter.r=2"]
    own.run("preprocess", *keys)
    own.run("train", *keys, "output_dir=unbroken")
    stop(1, *keys)
    own.run("train", *keys)
    for ours, theirs in zip(own.metrics(), own.metrics(output=own.folder / "unbroken"), strict=True):
        assert untimed(ours) | {"computed_tokens": 0} == pytest.approx(
            untimed(theirs) | {"computed_tokens": 0}, abs=1e-5
        )
    scores = json.loads(ftcli("evaluate", "run", "--json").stdout)
    assert f"{own.metrics('eval')[-1]['reward']}" in json.dumps(scores)
    assert "Summary" not in ftcli("chat", "run", stdin="Hi\n").stdout
    assert json.loads(ftcli("generate", "run", "Hi", "--json").stdout)["answers"][0]["generated_messages"]
    ftcli("export", "run")
    ftcli("report", "run")


@pytest.mark.slow
def test_ahead_rollouts_of_later_steps_go_on_meanwhile_and_are_weighted(own):
    own.run(
        "train", "trainer.max_steps=4", "trainer.sampling.ahead=2", "data.train={path: rows.jsonl, streaming: true}"
    )
    lines = own.metrics()
    assert all(line["staleness"] <= 2 and "truncated" in line for line in lines)
    assert lines[1]["staleness"] > 0 and lines[1]["sampler_gap"] > 1e-4 > lines[0]["sampler_gap"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.agent={timeout: 5}", "needs either a function or a command"),
        ("trainer.agent={command: no-such-program}", "no-such-program cannot be run"),
        ("trainer.agent=gone.py:run", "does not exist"),
        ("trainer.environment=shelf.py:Shelf", "has no effect with trainer.agent"),
        ("trainer.loss=cispo", "cispo is the same as dapo unless updates is above 1"),
        ("trainer.sampling.min_importance=0.1", "has no effect without a trainer.correction"),
        ("trainer.tools=[{only: [a]}]", "needs either a command or a url"),
    ],
)
def test_settings_that_cannot_work_are_refused(own, override, words):
    assert words in " ".join(own.run("validate", override, status=2).output.split())


@pytest.mark.parametrize("name", ["verifiers", "openenv"])
@pytest.mark.slow
def test_the_examples_train_with_the_real_libraries_in_environments_of_their_own(own, name, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    ftcli("init", "--example", name)
    keys = [
        f"base_model={own.recipe['base_model']}",
        "trainer.max_steps=1",
        "trainer.batch_size=1",
        "trainer.group_size=2",
    ]
    keys += ["output_dir=run", "trainer.precision=fp32"]
    if name == "verifiers":
        ftcli("train", "verifiers.yaml", *keys)
    else:
        port = free_port()
        with started(["uv", "run", "guessing_server.py", str(port)], own.folder, {}) as (server, log):
            while not any(link.laddr.port == port and link.status == "LISTEN" for link in psutil.net_connections()):
                assert server.poll() is None, log.read_text()
                psutil.wait_procs([psutil.Process(server.pid)], timeout=0.2)
            ftcli(
                "train", "openenv.yaml", *keys, f"trainer.agent.command=uv run with_openenv.py http://{LOOPBACK}:{port}"
            )
    (line,) = own.metrics()
    assert line["failed_rollouts"] == 0 and line["reward"] > 0 and line["turns"] >= 1
