"""Agents from a recipe to a run, and in the commands that use one; dynamic sampling; and the judge as a reward."""

import json
import re

import agents
import pytest
from conftest import REWARDS, ftcli
from stand_in import stand_in
from toys import END

from ftcli.generation.episodes import Episodes
from ftcli.generation.local import LocalGenerator
from ftcli.generation.types import Sample
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401
from tests.trainers.test_sampling_runs import samples

LOOK = agents.call(0)


@pytest.fixture
def say(monkeypatch):
    """Has every rollout say these turns, and returns the prompts that they get, as text."""

    def say(*turns):
        prompts = []

        def submit(self, groups, params):
            episodes = Episodes(groups)
            while episodes:
                episodes.poll(None)
                for number, prompt in list(episodes.asking.items()):
                    prompts.append(agents.TOKENIZER.decode(prompt.ids))
                    ids = agents.spelt(turns[min((*prompt.seeds[0], 0)[4], len(turns) - 1)])[: prompt.max_tokens]
                    episodes.answer(number, Sample(ids, [-1.0] * len(ids), 1.0, ids[-1] == END))
            return lambda: [episodes.results[number] for number in sorted(episodes.results)]

        monkeypatch.setattr(LocalGenerator, "submit", submit)
        return prompts

    return say


def test_the_dry_run_shows_the_schemas_and_tries_the_environment_and_the_rewards(project):
    agents.set_up(project)
    project.recipe["trainer"]["chord"] = {"decay": 1}
    facts = project.report()
    assert facts["tools"] == [{"type": "function", "function": agents.SCHEMA}]
    assert facts["environment"] == {
        "name": "Shelf",
        "source": "rows.jsonl:1",
        "observation": " Look.",
        "reply": None,
        "reward": 0,
    }
    assert (
        facts["rewards"]["brief"] < 0 and json.dumps(agents.SCHEMA) in facts["examples"][0]["sequences"][0][0]["text"]
    )
    assert facts["expert"]["tokens"] > facts["train"]["tokens"]  # the expert's rows have the schemas too
    (project.folder / "shelf.py").write_text(agents.CODE.replace("Reads.", "Fetches."))
    shown = project.run("preprocess").stdout
    assert shown.count("Fetches.") > 1 and "Reads." not in shown and "it adds ' Look.'" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("turns", "overrides", "ending", "counts"),
    [
        ([LOOK[:-20], "Sorry."], [], "finished", [2, 1, 1]),
        ([f"{LOOK}\n{agents.call(7)}"], ["trainer.max_turns=2"], "max_turns", [2, 4, 2]),
        ([LOOK], ["trainer.sampling.max_new_tokens=80"], "length", [1, 1, 0]),
        ([LOOK], ["trainer.sampling.max_new_tokens=30"], "length", [1, 0, 0]),
        ([LOOK, "\ufdd0<|im_end|>"], [], "finished", [2, 1, 0]),
    ],
)
@pytest.mark.slow_after(1)
def test_how_a_rollout_ends(project, say, turns, overrides, ending, counts):
    agents.set_up(project)
    prompts = say(*turns)
    project.run("train", *overrides)
    (line,), first = project.metrics(), samples(project)[0]
    assert [line[key] for key in ("turns", "tool_calls", "tool_failures")] == counts
    assert first["ending"] == ending and line["cut_off"] == (ending != "finished")
    assert line["reward"] == pytest.approx(line["reward/Shelf"] + line["reward/brief"])
    if turns[-1] == "Sorry.":  # the model sees its own words, and why they failed
        assert re.search(f"{re.escape(turns[0])}<.im_end.>.*The call cannot be read", prompts[-1], re.DOTALL)
        assert first["messages"][0] == {"role": "assistant", "content": turns[0]}


# No rollout has room for either text, but only the longer is cut in the tool's process.
REFUSES_AT_LENGTH = "raise IndexError('x' * (10**6 if len(self.words) > 1 else 2000))"


def test_a_broken_tool_stops_the_run_and_one_that_refuses_its_arguments_is_in_the_summary(project, say):
    agents.set_up(project)
    project.recipe["trainer"] |= {"max_steps": 4, "group_size": 4}
    (project.folder / "shelf.py").write_text(agents.CODE.replace("self.words[i]", "words[i]"))
    say(agents.call(9), "Done.")
    stopped = project.run("train", status=1).stderr
    assert "The tool at failed on each of its last 24 calls" in stopped and "NameError at shelf.py:14" in stopped

    (project.folder / "shelf.py").write_text(agents.CODE.replace("return self.words[i]", REFUSES_AT_LENGTH))
    resumed = project.run("train")
    assert "Resuming after step 2" in resumed.stderr
    assert "The tool at failed on each of its last 16 calls" in resumed.stdout and "IndexError" in resumed.stdout
    assert {(one["ending"], len(one["messages"][1]["content"])) for one in samples(project)[-16:]} == {("length", 1006)}


@pytest.mark.slow
def test_a_rollout_whose_environment_is_lost_has_no_reward(project, say):
    agents.set_up(project)
    (project.folder / "shelf.py").write_text(
        agents.CODE.replace("self.looks += 1", "self.words[1:] or __import__('os')._exit(1)")
    )
    say(LOOK, "Done.")
    project.run("train")
    assert [(one["ending"], one["reward"]) for one in samples(project)[2:4]] == [
        ("environment lost", None),
        ("finished", -0.5),
    ]


@pytest.mark.slow
def test_evaluate_generate_chat_and_the_report_run_the_tools(project, say):
    agents.set_up(project)
    project.recipe["data"]["eval"] = 2
    prompts = say(LOOK, "Done.")
    project.run("train")
    metrics = json.loads(ftcli("evaluate", "run", "--json", "-o", "out.jsonl").stdout)["metrics"]
    assert [metrics[name]["tuned"]["value"] for name in ("reward", "reward/Shelf", "turns")] == pytest.approx(
        [0.6, 1, 2]
    )
    row = json.loads((project.folder / "out.jsonl").read_text().splitlines()[0])
    assert [one["role"] for one in row["tuned_messages"]] == ["assistant", "tool", "assistant"]
    ftcli("report", "run")
    assert "tool: one\nassistant: Done." in (project.output / "report.html").read_text()
    ftcli("generate", "run", "--data", "rows.jsonl", "-o", "out.csv")
    assert (project.folder / "out.csv").read_text().count('""content"": ""one""') == 11
    said = ftcli("chat", "run", "--set", "category=seven", stdin="Hi\nAgain\n").stdout
    assert said.count("[at] seven\nDone.") == 2
    assert (
        prompts[-1].count("Hi Look.") == prompts[-1].count("Again<|im_end|>") == 1 and prompts[-1].count("seven") == 2
    )


@pytest.mark.slow
def test_a_resumed_run_plays_the_same_rollouts(project, stop):  # noqa: F811
    agents.set_up(project, "Talker")
    project.recipe["trainer"]["max_steps"] = 4
    stop(2)
    (moved := project.folder / "moved.py").write_text(agents.CODE)
    project.run("train", f"trainer.environment={moved}:Talker", "trainer.tool_timeout=5")
    assert result(project)[1] == unbroken(project)[1] and samples(project) == samples(project, "unbroken")
    assert [message["role"] for message in samples(project)[0]["messages"][:3]] == ["assistant", "user", "assistant"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["trainer.tools=[gone.py:f]"], "gone.py does not exist"),
        (["trainer.environment=shelf.py"], "Write file.py:Class"),
        (["trainer.environment=null"], "trainer.max_turns: has no effect without tools"),
        (["trainer={type: grpo}"], "trainer.rewards: is missing"),
        (["preprocessing.chat_template=auto"], "cannot express tools"),
        (["preprocessing.chat_template=none"], "need a chat template"),
        (["""data.tools='[{"name": "other"}]'"""], "lists the tool other, which the recipe does not provide"),
    ],
)
@pytest.mark.slow_after(4)
def test_a_recipe_that_cannot_work_is_refused(project, overrides, words):
    agents.set_up(project)
    assert words in " ".join(project.run("preprocess", *overrides, status=2).stderr.split())


ONLY_SOME = """
def some(text, completion_ids, **_):
    return [sum(ids) if int(question.split()[1][:-1]) % 3 == 0 else 1 for question, ids in zip(text, completion_ids)]
"""


def test_groups_with_equal_rewards_are_replaced_within_the_bound(project, stop):  # noqa: F811
    (project.folder / "rewards.py").write_text(REWARDS + ONLY_SOME)
    project.recipe["data"]["shuffle"] = False
    project.recipe["trainer"] |= {"type": "grpo", "rewards": ["rewards.py:some"], "group_size": 2, "max_steps": 2}
    project.recipe["trainer"] |= {"resample": 30, "sampling": {"max_new_tokens": 3}}
    stop(1)
    project.run("train")
    assert result(project) == unbroken(project)
    assert {(int(one["source"].partition(":")[2]) - 1) % 3 for one in samples(project)} == {0}
    plain, once = (unbroken(project, f"trainer.resample={times}")[0][0] for times in (0, 1))
    first = project.metrics()[0]
    assert (first["no_signal"], plain["no_signal"], once["resampled"]) == (0, 0.5, 2) and first["resampled"] > 2
    assert first["reward"] == plain["reward"] and first["scored_tokens"] == 2 * plain["scored_tokens"]


@pytest.mark.parametrize("has_answers", [True, False])
@pytest.mark.slow_after(1)
def test_the_judge_is_a_reward(project, has_answers):
    """It likes the longer answer."""

    def judge(method, path, headers, body):
        text = json.loads(body)["messages"][0]["content"]
        sizes = [len(one) for one in re.findall(r"<answer\w*>\n(.*?)\n</answer", text, re.DOTALL)] or [0]
        said = f"Grade: {sizes[0] % 11}" if len(sizes) == 1 else f"Verdict: {'AB'[sizes[0] < sizes[1]]}"
        return 200, {"choices": [{"message": {"content": said}}]}

    project.write_rows([{"text": f"Question {i}", "category": "four"} for i in range(4)])
    project.recipe["data"] |= {} if has_answers else {"completion": None}
    with stand_in(judge) as url:
        project.recipe["trainer"] |= {
            "type": "grpo",
            "group_size": 2,
            "max_steps": 1,
            "sampling": {"max_new_tokens": 3},
        }
        project.recipe["trainer"]["rewards"] = [{"type": "judge", "url": url, "model": "j", "weight": 2}]
        project.run("train")
    sizes = [len(one["completion"]) for one in samples(project)]
    expected = [1 + (size > 4) - (size < 4) if has_answers else size % 11 / 5 for size in sizes]
    assert [one["reward"] for one in samples(project)] == pytest.approx(expected) and len(set(expected)) > 1
