"""Models that have no run: a folder, an adapter, an export, a recipe and a server."""

import json
import shutil

import pytest
from conftest import ROWS, ftcli
from stand_in import stand_in
from test_generate import TRAIN, answer, stock
from toys import save_model, tiny_model, toy_tokenizer

from ftcli import chat, evaluate, export, generate, plan

NEW = [{"text": f"Parcel {i}", "category": "one"} for i in range(4)]
ASKED = [("system", "Sort it."), ("user", "Ticket: Hi")]


@pytest.fixture
def project(project):
    project.recipe["adapter"] = {"r": 4}
    project.recipe["data"] |= {"eval": "new.jsonl", "system": "Sort it.", "prompt": "Ticket: {text}"}
    project.write_rows(NEW, "new.jsonl")
    project.save()
    return project


def values(scores):
    return {name: interval["value"] for name, interval in scores.items()}


def test_each_kind_of_model_answers_as_stock_transformers_does(project, llama_folder):
    assert (
        answer("recipe.yaml", "Hi") == answer(llama_folder, "Hi", "--like", "recipe.yaml") == stock(llama_folder, ASKED)
    )
    assert answer(llama_folder, "Hi") == stock(llama_folder, [("user", "Hi")])
    project.run("train", *TRAIN)
    shutil.copytree("run/model", "adapter")
    tuned = stock(project.output / "model", ASKED)
    assert answer("adapter", "Ticket: Hi", "--system", "Sort it.") == tuned
    assert chat("adapter", like="run", sampling={"max_new_tokens": 6}).say("Hi")["generated"] == tuned
    for arguments, words in {
        ("adapter", "--base"): "is not a run",
        ("run", "--like", "recipe.yaml"): "already has prompt templates",
        ("adapter", "--like", "adapter"): "neither a run nor a recipe",
        ("run", "--model", "large"): "--model is for a server",
        ("{name: adapter, quantisation: nf4}",): "quantization",
    }.items():
        assert words in ftcli("generate", arguments[0], "Hi", *arguments[1:], status=2).stderr


@pytest.mark.slow
def test_models_stand_side_by_side_as_each_is_scored_alone(project, llama_folder):
    (before,) = evaluate("recipe.yaml")["models"]
    project.run("train", *TRAIN)
    pair = evaluate("run")["metrics"]
    assert values(before["metrics"]) == pytest.approx({name: sides["base"]["value"] for name, sides in pair.items()})

    save_model(tiny_model(initializer_range=0.1), project.folder / "other")
    shutil.copytree("run/model", "adapter")
    result = evaluate("run", against=[llama_folder, "other", "adapter"])
    run, base, other, adapter = result["models"]
    assert result["metrics"] == pair and base["lead"] == {name: sides["change"] for name, sides in pair.items()}
    assert adapter["same_answers"] == 4 and adapter["lead"]["loss"]["high"] == pytest.approx(0, abs=1e-5)
    rows = {"path": "new.jsonl", "system": "Sort it.", "prompt": "Ticket: {text}", "completion": "{category}"}
    (alone,) = evaluate("other", data=rows)["models"]
    for name in ("loss", "token_accuracy", "chrf"):
        assert other["metrics"][name] == pytest.approx(alone["metrics"][name])
    assert other["lead"]["loss"]["value"] == pytest.approx(
        values(run["metrics"])["loss"] - values(alone["metrics"])["loss"]
    )
    over_its_base = evaluate("adapter", data=rows)["metrics"]["loss"]["change"]
    assert over_its_base == pytest.approx(base["lead"]["loss"], abs=1e-5)

    printed = ftcli("evaluate", "run", "--against", "other", "--against", "adapter").stdout
    assert "  adapter" in printed and max(map(len, printed.splitlines())) <= 80
    assert "has no data.eval" in ftcli("evaluate", "other", status=2).stderr


@pytest.mark.slow
def test_an_export_gets_its_runs_prompt_once_and_is_not_scored_on_its_runs_rows(project):
    project.run("train", *TRAIN)
    export("run", check=False)
    export("run", "baked", bake_prompt=True, check=False)
    assert answer("run/export", "Hi") == answer("baked", "Hi") == answer("baked", "Hi", "--like", "run")
    assert answer("run/export", "Hi") == stock(project.output / "model", ASKED)
    for model in evaluate("run", against=["run/export", "baked"])["models"][1:]:
        assert model["same_answers"] == 4 and model["lead"]["loss"]["value"] == pytest.approx(0, abs=1e-4)
    assert evaluate("run/export", data=[*NEW, *ROWS[:2]])["rows"] == 4
    assert evaluate("baked", data=[{"prompt": "Hi", "completion": "one"}])["trained_rows"] is None


def test_a_server_needs_no_local_model(project):
    bodies = []

    def serve(method, path, headers, body):
        bodies.append(sent := json.loads(body))
        said = {"content": "one" if sent["model"] == "large" else "two", "reasoning_content": "Hm."}
        usage = {"prompt_tokens": 7, "completion_tokens": 3}
        return 200, {"choices": [{"message": said, "finish_reason": "stop"}], "usage": usage}

    with stand_in(serve) as url:
        (said,) = generate(url, "Hi <|im_end|>", model="large")
        assert bodies[-1]["messages"] == [{"role": "user", "content": "Hi <|im_end|>"}]
        assert (said["generated"], said["generated_reasoning"]) == ("one", "Hm.")
        assert ftcli("chat", url, "--model", "small", "--like", "recipe.yaml", stdin="Hi\nHo\n").stdout == "two\ntwo\n"
        assert [message["content"] for message in bodies[-1]["messages"]] == [
            "Sort it.",
            "Ticket: Hi",
            "two",
            "Ticket: Ho",
        ]
        rows = [{"prompt": row["text"], "completion": "one"} for row in NEW]
        large, small = evaluate(url, model=["large", "small"], data=rows)["models"]
    assert [values(model["metrics"])["exact_match"] for model in (large, small)] == [1, 0]
    assert small["lead"]["exact_match"]["value"] == 1 and large["tokens"] == {"prompt": 28, "answer": 12}


def test_a_model_is_planned_as_its_lora_recipe_on_a_gpu_that_is_described(project, llama_folder):
    project.recipe |= {"adapter": {"type": "lora"}, "trainer": {}}
    known = plan(project.save(), gpu="a100", length=512)
    described = plan(llama_folder, gpu_memory="80GB", teraflops=312)
    assert (described["memory"], described["step_seconds"]) == (known["memory"], known["step_seconds"])
    assert described["assumed"] == "sft of LoRA of rank 16, in steps of 16 rows of 512 tokens"
    printed = ftcli("plan", llama_folder, "adapter=null", "--gpu", "mi300", "--gpu-memory", "192GB").stdout
    assert "every weight" in printed and "Give --teraflops" in printed
    assert "--gpu-memory 96GB" in ftcli("plan", llama_folder, "--gpu", "mi300", status=2).stderr


@pytest.mark.slow
def test_a_distilling_recipe_is_scored_by_its_present_teacher_and_beside_a_model_of_another_vocabulary(project):
    (project.folder / "rules.txt").write_text("Answer one.")
    teacher = {"teacher": "teacher", "teacher_stored": True, "teacher_context_file": "rules.txt", "on_policy": 0}
    project.recipe["trainer"] |= {"type": "gkd", "max_steps": 1, **teacher}
    for spread in (0.1, 0.2):
        save_model(tiny_model(initializer_range=spread), project.folder / "teacher")
        (before,) = evaluate(project.save())["models"]
    project.run("train")
    assert values(before["metrics"])["divergence"] == pytest.approx(project.metrics("eval")[0]["divergence"], rel=1e-4)
    tokenizer = toy_tokenizer()
    tokenizer.add_tokens(["another"])
    save_model(tiny_model(vocab_size=len(tokenizer)), project.folder / "other", tokenizer)
    run, other = evaluate("run", against="other")["models"]
    assert "divergence" in run["metrics"].keys() - other["metrics"].keys() and "exact_match" in other["lead"]
