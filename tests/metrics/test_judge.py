"""A judge that gives no verdict on some answers."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import ON_TRAINING_ROWS
from stand_in import stand_in

from ftcli import evaluate
from ftcli.errors import RunError
from ftcli.metrics.judge import JudgeClient
from ftcli.recipe.rewards import Judge


def saying(content, ending="stop", **more):
    return 200, {"choices": [{"message": {"content": content, **more}, "finish_reason": ending}]}


FILTERED = 400, {"error": {"code": "content_filter", "message": "The prompt was filtered."}}
NO_VERDICTS = [
    FILTERED,
    saying("Grade: 9", "content_filter"),
    saying(None, refusal="I cannot."),
    saying("Perhaps Grade: 9, but", "length"),
    saying("Hm."),
    (400, {"error": {"code": "context_length_exceeded", "message": "Too long."}}),
]


def samples(*rows):
    """Returns two samples of each row, whose answer is the row's number."""
    fields = {"prompt_messages": [], "completion_messages": [], "answer": None}
    return [SimpleNamespace(source=f"a:{row}", reply=SimpleNamespace(output=str(row)), **fields) for row in rows * 2]


def test_a_missing_verdict_is_none_and_only_most_rows_missing_is_a_failure():
    def answer(method, path, headers, body):
        if "temperature" in (request := json.loads(body)):
            return 400, {"error": {"message": "Unsupported value.", "param": "temperature"}}
        row = int(re.search(r"<answer>\n(\d+)", request["messages"][0]["content"])[1])
        return saying("Grade: 4") if row >= 100 else NO_VERDICTS[row % len(NO_VERDICTS)]

    warnings = []
    with stand_in(answer) as url:
        judge = JudgeClient(Judge(type="judge", url=url, model="large"), warnings.append)
        assert judge.rewards(samples(0)) == [None, None]
        assert "2 of 2 answers" in warnings[-1] and "For a:0, it answered 400 Bad Request: The prompt" in warnings[-1]
        assert judge.rewards(samples(*range(1, 6), *range(100, 106))) == ([None] * 5 + [0.4] * 6) * 2
        with pytest.raises(RunError, match=r"54% of the answers to the last 13 rows\. For a:6, .* was filtered"):
            judge.rewards(samples(6))


@pytest.mark.slow
def test_a_filtered_row_neither_ends_grpo_nor_biases_an_evaluation(project):
    asked = []

    def answer(method, path, headers, body):
        text = json.loads(body)["messages"][0]["content"]
        asked.append(is_third_row := "Question 2:" in text)
        if is_third_row and sum(asked) <= filtered:
            return FILTERED
        return saying("Grade: 10" if is_third_row else "Grade: 2")

    with stand_in(answer) as url:
        filtered = 99
        project.recipe["data"] = {"train": "rows.jsonl", "prompt": "{text}", "shuffle": False}
        project.recipe["trainer"] |= {
            "type": "grpo",
            "group_size": 2,
            "max_steps": 2,
            "sampling": {"max_new_tokens": 3},
        }
        project.recipe["trainer"]["rewards"] = [{"type": "judge", "url": url, "model": "large"}]
        assert "no verdict on 2 of 8 answers" in project.run("train", *ON_TRAINING_ROWS).stderr
        assert [line["unrewarded"] for line in project.metrics()] == [0.25, 0]
        assert [line["reward"] for line in project.metrics()] == pytest.approx([0.2, 0.2])
        asked.clear()
        filtered = 1  # the base model's answer, and not the tuned model's
        result = evaluate("run")
    assert result["unjudged_rows"] == ["rows.jsonl:3"]
    assert result["metrics"]["reward"]["change"]["value"] == 0
    assert json.loads(Path(result["predictions"]).read_text().splitlines()[2])["tuned_reward"] is None
