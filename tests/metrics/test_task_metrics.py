"""Scoring the task on a run: choices, the user's metrics, a judge, forgetting, keep_best, and two runs compared."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from conftest import JUDGED, ROWS, ftcli
from toys import END, EOS, example, stock_loss, toy_tokenizer
from transformers import AutoModelForCausalLM

from ftcli import evaluate, generate, report

LABELS = ["one", "one two", "one two six"]
MANY = [row | {"text": f"{i} {row['text']}"} for i, row in enumerate(ROWS * 2)]
SHORT = {"max_new_tokens": 4}
LENGTHS = """
def lengths(completions, references, category, **_):
    assert references == [[one] for one in category]
    return [len(text) - len(rights[0]) for text, rights in zip(completions, references)]
"""


def predictions(result):
    return [json.loads(line) for line in Path(result["predictions"]).read_text().splitlines()]


def values(result, side):
    return {name: sides[side]["value"] for name, sides in result["metrics"].items()}


@pytest.fixture
def trained(project):
    project.write_rows(MANY)
    project.recipe["data"]["eval"] = 6
    project.run("train", "optimizer.learning_rate=3e-3")
    return project


def test_choices_are_the_softmax_of_stock_log_probabilities(trained):
    model, tokenizer = AutoModelForCausalLM.from_pretrained("run/model"), toy_tokenizer()
    result = evaluate("run", choices="auto")
    assert result["choices"] == LABELS and values(result, "base")["not_a_label"] == 0
    assert sum(one["rows"] for one in result["calibration"]) == sum(one["rows"] for one in result["classes"]) == 6
    rows = predictions(result)
    answers = generate("run", [row["messages"][0]["content"] for row in rows], choices=",".join(LABELS))
    for row, answer in zip(rows, answers, strict=True):
        prompt = tokenizer.encode(row["prompt"], add_special_tokens=False)
        tails = [[*tokenizer.encode(label, add_special_tokens=False), END] for label in LABELS]
        totals = [-len(tail) * stock_loss(model, [example(prompt + tail, skip=len(prompt))]) for tail in tails]
        expected = torch.stack(totals).softmax(0).tolist()
        assert list(answer["generated_probabilities"].values()) == pytest.approx(expected, rel=1e-3)
        assert row["tuned"] == answer["generated"] == LABELS[expected.index(max(expected))]
        assert row["tuned_probability"] == pytest.approx(max(expected), rel=1e-3)
    page = report("run").read_text()
    assert "Confusion matrix" in page and "Calibration" in page and "im_start" not in page
    assert f"Still wrong: {sum(row['tuned'] != row['reference'] for row in rows)}<" in page
    assert f"Got worse: {sum(row['base'] == row['reference'] != row['tuned'] for row in rows)}<" in page


def test_a_function_general_text_and_several_references(trained):
    Path("mine.py").write_text(LENGTHS)
    Path("story.txt").write_text(story := "The parcel left the depot on Monday.")
    result = evaluate("run", metrics=["mine.py:lengths"], general="story.txt", sampling=SHORT)
    assert list(result["metrics"]) == ["loss", "perplexity", "token_accuracy", "general_loss", "lengths", "stopped"]
    assert all(row["tuned_lengths"] == len(row["tuned"]) - len(row["reference"]) for row in predictions(result))
    expected = stock_loss(
        AutoModelForCausalLM.from_pretrained("run/model"), [example([*toy_tokenizer().encode(story), EOS])]
    )
    assert values(result, "tuned")["general_loss"] == pytest.approx(expected.item(), rel=1e-5)

    rows = [{"text": "Hi", "category": "one"}, {"text": "So", "category": "six"}, {"text": "Hi", "category": "two"}]
    result = evaluate("run", data=rows, metrics=["bleu"], sampling=SHORT)
    assert result["rows"] == 3 and [row["references"] for row in predictions(result)] == [["one", "two"], ["six"]]
    for flags, words in {
        "--metrics macro_f2": "Did you mean macro_f1?",
        "--metrics tool_name": "needs tool calls",
        "--metrics log_loss": "--choices auto",
        "--metrics mine.py:nothing": "The metric nothing raised AttributeError",
        "--choices one": "two or more labels",
        "--choices auto --temperature 1": "Nothing is generated",
        "--turns first": "--turns: cannot be first",
    }.items():
        assert words in ftcli("evaluate", "run", *flags.split(), status=2).stderr, flags


class Judge(BaseHTTPRequestHandler):
    """Prefers the answer that sorts last; but as the model `biased`, whichever is first."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answers = re.findall(r"<answer_.>\n(.*?)\n</answer_.>", body["messages"][0]["content"], re.DOTALL)
        verdict = "A" if body["model"] == "biased" or answers[:1] > answers[1:] else "B"
        is_allowed = self.headers["Authorization"] == "Bearer secret" and self.path == "/v1/chat/completions"
        self.send_response(200 if is_allowed else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": f"So.\n**Verdict: {verdict}**"}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        yield {"type": "judge", "url": url, "model": "fair", "api_key_variable": "JUDGE_KEY"}
        server.shutdown()


@pytest.mark.slow
def test_a_judge_is_asked_in_both_orders(trained, judge):
    rows = predictions(evaluate("run", metrics=[judge], sampling=SHORT))
    pairs = [(row["tuned"].strip(), row["base"].strip()) for row in rows]
    assert [row["tuned_judge_wins"] for row in rows] == [
        (ours > theirs) + (ours == theirs) / 2 for ours, theirs in pairs
    ]
    assert any(ours != theirs for ours, theirs in pairs)
    assert values(evaluate("run", metrics=[judge | {"model": "biased"}], sampling=SHORT), "change")["judge_wins"] == 0
    refused = json.dumps(judge | {"api_key_variable": None})
    assert "401" in ftcli("evaluate", "run", "--metrics", refused, status=2).stderr


def test_metrics_in_training_are_those_of_evaluate_and_choose_the_model(project, judge):
    project.write_rows(MANY)
    Path("mine.py").write_text(LENGTHS)
    Path("story.txt").write_text("The parcel left the depot on Monday.")
    project.recipe["data"]["eval"] = 6
    project.recipe["trainer"] |= {"eval_every": "0.5 epochs", "keep_best": "log_loss", "epochs": 2}
    metrics = ["macro_f1", "mine.py:lengths", {"type": "general_loss", "data": "story.txt"}, judge]
    project.recipe["evaluation"] = {"choices": "auto", "metrics": metrics}
    project.run("train", "optimizer.learning_rate=3e-2")
    logged = {line["step"]: line for line in project.metrics("eval")}
    best = min((2, 4, 6, 8), key=lambda step: logged[step]["log_loss"])
    assert list(logged) == [0, 2, 4, 6, 8] and project.state()["model_step"] == best
    assert 0 <= logged[best]["judge"] <= 1
    result = evaluate("run")
    for side, step in (("base", 0), ("tuned", best)):
        for name in ("macro_f1", "log_loss", "calibration_error", "lengths", "general_loss"):
            assert values(result, side)[name] == pytest.approx(logged[step][name], rel=1e-4), name
    project.run("train", "optimizer.learning_rate=3e-2", "output_dir=plain", "evaluation={}", "trainer.keep_best=null")
    assert [line["loss"] for line in project.metrics(output=Path("plain"))] == [
        one["loss"] for one in project.metrics()
    ]


@pytest.mark.slow
def test_against_puts_another_run_on_the_same_rows_with_its_own_templates(trained):
    trained.run("train", "output_dir=other", "data.prompt=Ticket: {text}")
    own, other = evaluate("run", sampling=SHORT), evaluate("other", sampling=SHORT)
    said = ftcli("evaluate", "run", "--against", "other", "--max-new-tokens", 4, "--json")
    result = json.loads(said.stdout)
    assert result["against"] == "other" and result["rows"] == 6 and "trained on" not in said.stderr
    assert values(result, "tuned") == pytest.approx(values(own, "tuned"))
    assert values(result, "base") == pytest.approx(values(other, "tuned"))
    trained.run("train", "output_dir=fewer", "data.eval=2")
    said = ftcli("evaluate", "run", "--against", "fewer", "--json")
    assert "4 of 6 rows were trained on by fewer, and are left out" in said.stderr
    assert json.loads(said.stdout)["rows"] == 2
    same = evaluate("run", against="run", sampling=SHORT)["metrics"]
    assert {sides["change"]["value"] for sides in same.values()} == {0} == set(same["loss"]["change"].values())


@pytest.mark.slow
def test_losses_that_mean_different_things_are_not_compared(project):
    project.write_rows(JUDGED)
    project.recipe["data"] = {"train": "rows.jsonl", "eval": 4, "prompt": "{prompt}"}
    project.run("train", "trainer.type=dpo", "optimizer.learning_rate=1e-2")
    project.run("train", "trainer.type=dpo", "trainer.beta=0.5", "output_dir=other", "optimizer.learning_rate=1e-2")
    project.run("train", "data.completion={chosen}", "output_dir=sft")
    result = evaluate("run", against="other", sampling=SHORT)
    assert "loss" not in result["metrics"]
    assert values(result, "base")["accuracy"] == project.metrics("eval", Path("other"))[-1]["accuracy"]
    assert not {"loss", "accuracy"} & evaluate("run", against="sft", sampling=SHORT)["metrics"].keys()
