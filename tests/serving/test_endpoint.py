"""`ftcli evaluate --endpoint`, against a stand-in that answers as OpenAI's API does."""

import json
import re
import threading
from pathlib import Path

import pytest
from conftest import ROWS, ftcli
from stand_in import stand_in

from ftcli import evaluate
from ftcli.processes import free_port

RIGHT = {f"Ticket: {row['text']}": row["category"] for row in ROWS}


@pytest.fixture
def project(project):
    project.recipe["data"] |= {
        "eval": "rows.jsonl",
        "on_overlap": "keep",
        "system": "Sort.",
        "prompt": "Ticket: {text}",
    }
    project.run("train", "trainer.max_steps=1")
    return project


class Large:
    """A hosted model that is right where the question's number is even. It is busy once for each prompt."""

    def __init__(self):
        self.bodies, self.keys, self.busy = [], set(), set(RIGHT)

    def __call__(self, method, path, headers, body):
        self.keys.add(headers["Authorization"])
        if path == "/v1/models":
            return 200, {"data": [{"id": "large"}]}
        self.bodies.append(body := json.loads(body))
        if "max_tokens" in body:
            return 400, {"error": {"message": "Use max_completion_tokens.", "param": "max_tokens"}}
        text = body["messages"][-1]["content"]
        if text in self.busy:
            self.busy.remove(text)
            return 429, {"error": {"message": "Busy."}}
        answer = RIGHT[text] if text in RIGHT and int(text.split()[2][:-1]) % 2 == 0 else "no idea"
        choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 1}}


def test_another_model_gets_whole_prompts_and_is_scored_beside_the_run(project, monkeypatch):
    monkeypatch.setenv("OURS", "sk-secret")
    with stand_in(large := Large()) as url:
        result = ftcli("evaluate", "run", "--endpoint", url, "--api-key-variable", "OURS", "--json")
    summary = json.loads(result.stdout)
    assert summary["metrics"]["exact_match"]["base"]["value"] == pytest.approx(6 / 11)
    assert summary["metrics"]["exact_match"]["tuned"] == evaluate("run")["metrics"]["exact_match"]["tuned"]
    assert summary["endpoint"] == {"url": f"{url}/v1", "model": "large", "sent": "prompt", "same_prompt_length": 0}
    assert "loss" not in summary["metrics"] and summary["same_answers"] == 0
    assert large.bodies[-1]["messages"][0] == {"role": "system", "content": "Sort."}
    assert large.bodies[-1]["temperature"] == 0 and large.keys == {"Bearer sk-secret"}
    assert not any(b"sk-secret" in path.read_bytes() for path in project.output.rglob("*") if path.is_file())


def test_requests_overlap_and_openais_key_goes_to_nobody_else(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-openai")
    keys, everyone = set(), threading.Barrier(len(ROWS), timeout=60)

    def answer(method, path, headers, body):
        keys.add(headers["Authorization"])
        everyone.wait()
        (message,) = json.loads(body)["messages"]
        said = {"content": RIGHT[f"Ticket: {message['content']}"], "reasoning_content": "Hm."}
        return 200, {"choices": [{"message": said, "finish_reason": "stop"}]}

    with stand_in(answer) as url:
        result = evaluate("run", endpoint=url, model="baked", send="text", concurrency=len(ROWS))
    assert result["metrics"]["exact_match"]["base"]["value"] == 1 and keys == {None}


def test_a_refused_row_is_left_out_for_both_models_and_most_refused_is_a_failure(project):
    refusals = {
        0: (400, {"error": {"code": "content_filter", "message": "Blocked."}}),
        1: (200, {"choices": [{"message": {"content": ""}, "finish_reason": "guardrail_intervened"}]}),
        2: (200, {"choices": [{"message": {"content": None, "refusal": "I cannot."}, "finish_reason": "stop"}]}),
    }

    def answer(method, path, headers, body):
        text = json.loads(body)["messages"][-1]["content"]
        right = 200, {"choices": [{"message": {"content": RIGHT.get(text, "")}, "finish_reason": "stop"}]}
        return refusals.get(int(re.search(r"\d+", text)[0]), right)

    with stand_in(answer) as url:
        arguments = "evaluate", "run", "--endpoint", url, "--model", "large", "--json"
        result = ftcli(*arguments)
        refusals |= dict.fromkeys((3, 4, 5), (200, {"choices": [{"text": "", "finish_reason": "content_filter"}]}))
        assert "refused 6 of 11 prompts" in ftcli(*arguments, status=1).stderr
    summary = json.loads(result.stdout)
    assert summary["refused_rows"] == [f"rows.jsonl:{line}" for line in (1, 2, 3)] and "Blocked" in result.stderr
    assert summary["metrics"]["exact_match"]["base"]["value"] == 1 and summary["generated_rows"] == 8
    rows = map(json.loads, Path(summary["predictions"]).read_text().splitlines())
    assert [(row["source"], row["base"]) for row in rows] == [
        (f"rows.jsonl:{line}", row["category"]) for line, row in enumerate(ROWS[3:], 4)
    ]


def test_a_server_that_fails_gets_a_short_message_and_loses_no_answer(project):
    def said(url, status, *more):
        return ftcli("evaluate", "run", "--endpoint", url, *more, status=status).stderr

    assert "does not answer" in said(f"http://127.0.0.1:{free_port()}", 1)
    assert "not a URL" in said("localhost:8080", 2)
    assert "--choices cannot be used with a model on a server" in said("http://127.0.0.1:1", 2, "--choices", "auto")
    assert "sk-typed" not in said("http://127.0.0.1:1", 2, "--api-key-variable", "sk-typed")
    for answer, expected in (
        ((401, {"error": {}}), "needs a key"),
        ((200, b"<html>Welcome</html>"), "/v1"),
        ((200, {"data": [{"id": "a"}, {"id": "b"}]}), "has a, b"),
    ):
        with stand_in(lambda *_, answer=answer: answer) as url:
            assert expected in said(url, 2)
    answered, room = [], [4]

    def dying(method, path, headers, body):
        with lock:
            if len(answered) == room[0]:
                return 500, {"error": "Down."}
            answered.append(text := json.loads(body)["messages"][-1]["content"])
        return 200, {"choices": [{"message": {"content": RIGHT[text]}, "finish_reason": "stop"}]}

    lock, flags = threading.Lock(), ("--model", "large", "--send", "prompt")
    with stand_in(dying) as url:
        assert "Down." in said(url, 1, *flags) and not Path("run/evaluations").exists()
        room[0] = 100
        said(url, 0, *flags, "--limit", 1)  # another command, which must leave those answers alone
        answered.pop()
        said(url, 0, *flags)
    assert sorted(answered) == sorted(RIGHT)


@pytest.mark.slow
def test_a_grpo_runs_rewards_score_the_servers_answers(project):
    sampling = "sampling: {max_new_tokens: 3}, group_size: 2, max_steps: 1"
    project.run("train", f"trainer={{type: grpo, rewards: [exact_match], {sampling}}}", "--overwrite")
    with stand_in(Large()) as url:
        assert evaluate("run", endpoint=url)["metrics"]["reward"]["base"]["value"] == pytest.approx(6 / 11)
