"""`generate --keep`: which samples become training rows, that `train` reads them, and that none is paid for twice."""

import json
import random
import threading
from collections import Counter
from pathlib import Path

import pytest
from conftest import REWARDS, ROWS, ftcli
from stand_in import stand_in
from transformers import AutoTokenizer

from ftcli import generate, preprocess
from ftcli.disk.journal import Journal
from ftcli.generation import rate_limit
from ftcli.generation.local import LocalGenerator
from ftcli.metrics import task

SUMS = [{"question": f"{i} + 1", "answer": str(i + 1), "id": i} for i in range(6)]


def made(name="made.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def trained_text(llama_folder, data, **trainer):
    """What `train` would train on in the made rows, which must give no warning."""
    recipe = {"base_model": str(llama_folder), "data": {"train": "made.jsonl", **data}, "trainer": trainer}
    facts = preprocess(recipe, dump="dump.jsonl")
    assert not [warning for warning in facts["warnings"] if "column" in warning]
    tokenizer = AutoTokenizer.from_pretrained(llama_folder)
    return [tokenizer.decode(sequence["input_ids"]) for row in made("dump.jsonl") for sequence in row["sequences"]]


class Adder:
    """A server whose four answers to a sum are right, one too many, cut off, and right again; but never right for 5."""

    def __init__(self):
        self.asked, self.lock, self.limit = Counter(), threading.Lock(), 10**6

    def __call__(self, method, path, headers, body):
        question = json.loads(body)["messages"][-1]["content"]
        with self.lock:
            if self.asked.total() >= self.limit:
                return 503, {"error": "Down."}
            turn = self.asked[question] % 4
            self.asked[question] += 1
        number = int(question.split()[0])
        text = str(number + (2 if turn == 1 or number == 5 else 1))
        choice = {"message": {"content": text}, "finish_reason": "length" if turn == 2 else "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}


def test_samples_are_chosen_by_their_reward_and_train_reads_them(project, llama_folder):
    project.write_rows(SUMS, "sums.jsonl")
    project.write_rows([{"question": "0 + 1. "}], "test.jsonl")
    with stand_in(Adder()) as url:

        def make(*flags, status=0):
            shared = "--model large --data sums.jsonl --exclude test.jsonl -o made.jsonl --overwrite --samples 4"
            return ftcli("generate", url, *shared.split(), *flags, status=status).stderr

        said = make("--keep", "passing", "--reward", "exact_match")
        assert "1 of 6 rows are in the evaluation data" in said and "200 prompt tokens and 40 answer tokens" in said
        assert "5 were cut off" in said and "6 repeat another sample" in said and "5 have a reward below 1" in said
        assert [(row["id"], row["answer"], row["messages"][-1]["content"]) for row in made()] == [
            (i, str(i + 1), str(i + 1)) for i in range(1, 5)
        ]
        made_by = made()[0]["made_by"]
        assert (made_by["source"], made_by["model"], made_by["reward"]) == ("sums.jsonl:2", "large", 1)
        assert made_by["sampling"]["temperature"] == 1 and not Path("made.jsonl.progress").exists()

        make("--keep", "best", "--reward", "exact_match")
        assert [(row["input_answer"], row["answer"]) for row in made()[-2:]] == [("5", "5"), ("6", "7")]
        as_chats = trained_text(llama_folder, {})
        assert as_chats == trained_text(llama_folder, {"prompt": "{question}", "completion": "{answer}"})
        assert as_chats[-1].endswith("user\n5 + 1<|im_end|>\n<|im_start|>assistant\n7<|im_end|>")

        make("--keep", "pairs", "--reward", "exact_match")
        assert [(row["chosen"], row["rejected"]) for row in made()] == [(str(i + 1), str(i + 2)) for i in range(1, 5)]
        assert len(trained_text(llama_folder, {}, type="dpo")) >= 4

        for flags, words in {
            "--keep best": "chooses answers by their reward",
            "--keep all --min-reward 1": "no effect with --keep all",
            "--keep passing --reward length": "no maximum score",
            "--keep all --temperature 0": "would all be the same",
            "--keep all --reward exact": "exact_match",
            "--keep all --reward gone.py:f": "does not exist",
            "--keep all --seed 3": "--seed cannot be used with a model on a server",
            "--reward json": "Give --keep too",
        }.items():
            assert words in make(*flags.split(), status=2), flags
        assert "No sample is kept" in make("--keep", "passing", "--reward", "json", status=1)
        assert len(made()) == 4


def test_a_made_row_is_known_under_any_template_and_keeps_no_old_rating(project, llama_folder):
    rows = [{"text": row["question"], "kind": "a", "label": False} for row in SUMS]
    project.write_rows(rows, "sums.jsonl")
    project.write_rows([{"prompt": "3 + 1", "completion": "4"}], "test.jsonl")
    templates = {"prompt": "{text} is what?", "completion": "{kind}", "map": {"kind": {"a": "1", "b": "2", "c": "4"}}}

    def serve(*request):
        if b"4 + 1" in request[-1]:
            return 400, {"error": {"message": "The request exceeds the available context size"}}
        status, answer = adder(*request)
        if b"5 + 1" in request[-1]:
            answer["choices"][0]["message"]["content"] = "half \ud83d"
        return status, answer

    adder = Adder()
    with stand_in(serve) as url:
        data = {"path": "sums.jsonl", **templates}
        answers = generate(url, data=data, model="large", system="Add.", keep="all", output="made.jsonl")
    assert "context size" in answers[4]["error"] and answers[5]["generated"] == "half \ufffd"
    assert [row["kind"] for row in made()] == ["a", "b", "", "c", ""] and "label" not in made()[0]
    assert len(trained_text(llama_folder, templates)) == 3
    trained = trained_text(llama_folder, {"eval": "test.jsonl"})
    assert len(trained) == 4 and not any("3 + 1" in text for text in trained)


def test_a_server_that_dies_is_not_paid_twice(project):
    project.write_rows(SUMS, "sums.jsonl")
    server = Adder()
    server.limit = 13
    with stand_in(server) as url:
        flags = "--model large --data sums.jsonl -o made.jsonl --samples 4 --keep all --concurrency 3"
        said = ftcli("generate", url, *flags.split(), status=1).stderr
        assert "Down." in said and "made.jsonl.progress" in said and not Path("made.jsonl").exists()
        assert "130 prompt tokens" in said
        server.limit = 10**6
        ftcli("generate", url, *flags.split())
    assert server.asked == {row["question"]: 4 for row in SUMS} and len(made()) == 11


def test_a_server_fills_the_training_file_of_a_recipe_and_never_replaces_it(project):
    project.write_rows([{"text": row["question"]} for row in SUMS], "sums.jsonl")
    project.write_rows([{"text": "2 + 1", "category": "3"}], "test.jsonl")
    project.recipe["data"] |= {"train": "made.jsonl", "eval": "test.jsonl"}
    flags = (
        f"--model large --like {project.save()} --data sums.jsonl -o made.jsonl --keep all --send prompt --overwrite"
    )
    with stand_in(Adder()) as url:
        ftcli("generate", url, *flags.split())
        assert "is the data itself" in ftcli("generate", url, *flags.split(), status=2).stderr
    assert [row["category"] for row in made()] == ["1", "2", "4", "5", "7"]
    assert project.report()["train"]["used"] == 5


@pytest.mark.slow
def test_a_local_model_resumes_with_the_same_samples_and_leaves_out_its_evaluation_rows(project, monkeypatch):
    (project.folder / "rewards.py").write_text(REWARDS)
    project.run("train", "data.eval=3", "trainer.max_steps=30", "optimizer.learning_rate=1e-2")
    settings = {"data": "rows.jsonl", "samples": 3, "keep": "best", "rewards": ["rewards.py:even"]}
    settings["sampling"] = {"max_new_tokens": 12}
    answers = generate("run", output="whole.jsonl", **settings)
    assert len(answers) == 3 * (len(ROWS) - 3)
    for row in made("whole.jsonl"):
        of_row = [one for one in answers if one["source"] == row["made_by"]["source"] and one["stopped"]]
        assert row["made_by"]["reward"] == max(one["generated_reward"] for one in of_row if one["generated"].strip())

    submit, parts = LocalGenerator.submit, []

    def interrupted_once(self, groups, params):
        parts.append(len(groups))
        if len(parts) == 3:
            raise KeyboardInterrupt
        return submit(self, groups, params)

    monkeypatch.setattr(task, "_AT_ONCE", 9)
    monkeypatch.setattr(LocalGenerator, "submit", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        generate("run", output="made.jsonl", **settings)
    generate("run", output="made.jsonl", **settings)
    assert parts == [3, 3, 2, 2] and made() == made("whole.jsonl")


def test_calls_reasoning_and_earlier_turns_are_kept_and_only_the_new_answer_trains(project, llama_folder):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Add"), ("assistant", "old")]
    project.write_rows(
        [{"messages": [{"role": r, "content": text} for r, text in turns], "tools": tools}], "chats.jsonl"
    )
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    said = {"content": None, "reasoning_content": "Hm.", "tool_calls": [call]}
    with stand_in(lambda *_: (200, {"choices": [{"message": said, "finish_reason": "tool_calls"}]})) as url:
        generate(url, data="chats.jsonl", model="large", keep="all", output="made.jsonl")
    (row,) = made()
    assert row["tools"] == tools and [message.get("weight") for message in row["messages"]] == [None, 0, None, None]
    call["function"]["arguments"] = {"a": 1}
    assert row["messages"][-1] == {"role": "assistant", **said, "content": ""}


def test_a_journal_that_is_cut_anywhere_gives_only_whole_results(tmp_path):
    path, rng = tmp_path / "progress", random.Random(0)
    results = {key: ["é\n" * rng.randrange(5), key] for key in range(8)}
    for key, value in results.items():
        Journal(path).put(key, value)
    whole = path.read_bytes()
    for end in rng.sample(range(len(whole)), 60):
        path.write_bytes(whole[:end])
        Journal(path).put("later", 1)
        journal = Journal(path)
        found = [journal.get(key) for key in results]
        count = sum(map(bool, found))
        assert found == [*list(results.values())[:count], *[None] * (8 - count)] and journal.get("later") == 1
        assert count >= whole[:end].count(b"\n") - 1


def test_requests_keep_to_both_limits_and_to_a_pause(monkeypatch):
    class Clock(threading.Event):
        now = 100.0

        def wait(self, seconds):
            self.now += seconds

    clock = Clock()
    monkeypatch.setattr(rate_limit, "time", type("time", (), {"monotonic": lambda: clock.now}))
    limit, starts = rate_limit.RateLimit(requests_per_minute=30, tokens_per_minute=600), []
    for tokens in (1, 100, 1, 1):
        if len(starts) == 3:
            limit.pause(7)
        assert limit.wait(tokens, clock)
        starts.append(clock.now - 100)
    assert starts == pytest.approx([0, 2, 12, 19])
