"""gkd, grpo and CHORD from a recipe to a run folder; and the rewards."""

import json

import psutil
import pytest
from conftest import JUDGED, ON_TRAINING_ROWS, REWARDS, ROWS
from reading import BYTES, interpret
from toys import save_model, tiny_model, toy_tokenizer
from transformers import AutoModelForSequenceClassification

from ftcli.data.records import DataError
from ftcli.recipe.data import Task
from ftcli.rewards.functions import BUILT_IN, RewardSample
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401

SAMPLING = {"max_new_tokens": 6}
METHODS = {
    "gkd": {"type": "gkd", "teacher": "teacher", "sampling": SAMPLING},
    "gkd on prompts": {"type": "gkd", "teacher": "teacher", "sampling": SAMPLING, "teacher_samples": True},
    "grpo": {"type": "grpo", "rewards": ["rewards.py:even"], "group_size": 3, "sampling": SAMPLING},
}
METHODS["grpo, two updates"] = METHODS["grpo"] | {"updates": 2, "beta": 0.1}
METHODS["chord"] = METHODS["grpo"] | {"chord": {"decay": 3, "batch_size": 3}}


@pytest.fixture
def use(project):
    (project.folder / "rewards.py").write_text(REWARDS)
    save_model(tiny_model("qwen3", hidden_size=16), project.folder / "teacher")
    project.recipe["optimizer"] = {"learning_rate": 0.01}
    project.recipe["data"]["eval"] = 3

    def use(method, **keys):
        project.recipe["trainer"] |= METHODS[method] | keys
        if method == "gkd on prompts" or keys.get("on_policy") == 1:
            del project.recipe["data"]["completion"]

    return use


def samples(project, output="run"):
    return [json.loads(line) for line in (project.folder / output / "samples.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow_after(1)
def test_stop_and_resume_is_bit_exact_and_the_micro_batch_changes_nothing(project, use, stop, method):  # noqa: F811
    use(method, max_steps=6, eval_every=2, save_every=2)
    stop(3)
    assert project.state()["last_step"] == (4 if "updates" in method else 3)
    project.run("train")
    project.run("train", "--resume-from", "run/checkpoints/step-4")
    assert result(project) == unbroken(project) and samples(project) == samples(project, "unbroken")
    sgd = "optimizer={type: sgd, learning_rate: 0.05}"
    whole, cut = (unbroken(project, sgd, f"trainer.micro_batch_tokens={budget}")[0] for budget in (4096, 1))
    for key in ("loss", "grad_norm", "reward", "sample_length"):
        assert [line.get(key, 0) for line in cut] == pytest.approx(
            [line.get(key, 0) for line in whole], rel=1e-5, abs=1e-6
        )


@pytest.mark.parametrize(
    ("keys", "by"),
    [({}, {"student"}), ({"on_policy": 1}, {"student"}), ({"on_policy": 0, "teacher_samples": True}, {"teacher"})],
)
@pytest.mark.slow_after(1)
def test_gkd_brings_the_student_nearer(project, use, keys, by):
    use("gkd on prompts" if "teacher_samples" in keys else "gkd", max_steps=12, **keys)
    project.run("train")
    before, after = project.metrics("eval")
    assert after["divergence"] < 0.8 * before["divergence"] and {one["by"] for one in samples(project)} == by
    assert {line["on_policy"] for line in project.metrics()} == ({keys["on_policy"]} if keys else {0, 1})
    for line in project.metrics():
        assert "sample_length" not in line or line["scored_tokens"] == round(line["sample_length"] * 4)


@pytest.mark.parametrize(
    ("student", "teacher"), [({"vocab_size": 480}, {}), ({}, {"family": "bloom", "vocab_size": 480})]
)
@pytest.mark.slow
def test_heads_padded_to_other_sizes_and_a_teacher_that_needs_padding(project, use, student, teacher):
    use("gkd on prompts", teacher="other", max_steps=6)
    save_model(tiny_model(**teacher), project.folder / "other")
    project.run("train", f"base_model={save_model(tiny_model('qwen3', **student), project.folder / 'student')}")
    assert project.state()["layout"] == ("padded" if teacher else "tree")
    assert project.metrics("eval")[-1]["loss"] < project.metrics("eval")[0]["loss"]


def test_a_teacher_with_two_ids_swapped_is_refused(project, use):
    use("gkd")
    path = project.folder / "teacher/tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    assert (
        "another vocabulary than the model that is trained (they differ at a, b"
        in project.run("preprocess", status=2).stderr
    )


def test_grpo_raises_the_reward_and_logs_what_it_drew(project, use):
    use("grpo", rewards=["rewards.py:even", {"type": "length", "weight": 0.01}], max_steps=25, group_size=8)
    project.run("train", *ON_TRAINING_ROWS)
    (before, after), line = project.metrics("eval"), project.metrics()[0]
    assert after["reward"] > before["reward"] + 0.25 and after["loss"] == -after["reward"]
    assert line["reward"] == pytest.approx(line["reward/even"] + 0.01 * line["reward/length"])
    assert {"reward_std", "no_signal", "sample_length", "cut_off", "entropy", "clip_fraction"} <= line.keys()
    group = [one for one in samples(project) if (one["split"], one["step"]) == ("train", 1)]
    assert len({one["source"] for one in group}) == 1 and sum(one["advantage"] for one in group) == pytest.approx(
        0, abs=1e-9
    )


@pytest.mark.parametrize("start", ["full", "lora", "continued"])
@pytest.mark.slow_after(1)
def test_the_first_kl_is_zero_and_then_moves(project, use, start):
    if start == "continued":
        project.run("train", "adapter.r=2", "output_dir=sft")
    use("grpo", beta=0.1, max_steps=3, sampling=SAMPLING | {"temperature": 0.7})
    project.run("train", *{"full": [], "lora": ["adapter.r=2"], "continued": ["adapter.path=sft/model"]}[start])
    first, _, last = (line["kl"] for line in project.metrics())
    assert first == pytest.approx(0, abs=1e-9) and last > 1e-3


def test_samples_without_signal_cost_no_pass_and_are_warned_about(project, use):
    use("grpo", rewards=[{"type": "regex", "pattern": "^"}], max_steps=11)
    assert project.run("train").stderr.count("no group had samples with different rewards") == 1
    assert {(m["scored_tokens"], m["grad_norm"], m["no_signal"], m["reward"]) for m in project.metrics()} == {
        (0, 0, 1, 1)
    }


def test_samples_that_are_cut_off_can_be_masked(project, use):
    use("grpo", max_steps=1, beta=0.1, group_size=40)
    whole, masked = (unbroken(project, f"trainer.mask_cut_off={mask}")[0][1] for mask in (False, True))
    assert (
        0 < whole["cut_off"] < 1
        and whole["scored_tokens"] - masked["scored_tokens"] == round(160 * whole["cut_off"]) * 6
    )


def test_a_sample_ends_at_the_length_limit(project, use):
    use("grpo", max_steps=1, batch_size=1, group_size=2)
    project.write_rows(ROWS[:1])
    cap = len(project.dump("data.eval=null")[0]["sequences"][0]["input_ids"]) + 2
    said = project.run("train", "data.eval=null", f"preprocessing.global_max_sequence_length={cap}").stderr
    assert project.metrics()[0]["sample_length"] == 2 and "truncated" in said


def test_chord_never_imitates_a_held_out_row(project, use):
    use("chord")
    report = project.report()
    assert (report["expert"]["used"], report["train"]["used"]) == (8, 8)
    project.write_rows([{"text": "Other", "category": "one two"}], "expert.jsonl")
    project.run("train", "trainer.chord.expert=expert.jsonl", "trainer.chord.peak=1")
    first = project.metrics()[0]
    assert (first["mu"], first["scored_tokens"], first["loss"]) == (
        1,
        len(BYTES.encode("one two")),
        first["expert_loss"],
    )


def test_a_function_gets_trls_arguments_and_the_rows_columns(project, use):
    use("grpo", rewards=["seen.py:record", "seen.py:later"], max_steps=1, batch_size=1)
    (project.folder / "seen.py").write_text(
        "import json\n"
        "def record(trainer_state, log_metric, log_extra, **given):\n"
        "    print('noise'); log_metric('steps', 0); log_metric('steps', 2 * trainer_state.max_steps)\n"
        f"    json.dump(given, open({str(project.folder / 'seen.json')!r}, 'w'))\n"
        "    return [None] * len(given['prompts'])\n"
        "async def later(category):\n"
        "    return map(len, category)\n"
    )
    project.write_rows([ROWS[1] | {"extra": [1, {"a": 2.5}]}])
    project.run("validate")
    assert not (project.folder / "seen.json").exists()
    project.run("preprocess", "data.eval=null")
    assert json.loads((project.folder / "seen.json").read_text())["completions"] == ["one two"]
    project.run("train", "data.eval=null", "data.system=Hello", "trainer.rewards.0.messages=true")
    seen, line = json.loads((project.folder / "seen.json").read_text()), project.metrics()[0]
    assert (
        seen["prompts"] == [[{"role": "system", "content": "Hello"}, {"role": "user", "content": ROWS[1]["text"]}]] * 3
    )
    assert seen["completions"] == [[{"role": "assistant", "content": one["completion"]}] for one in samples(project)]
    assert (seen["extra"], len(seen["completion_ids"])) == ([[1, {"a": 2.5}]] * 3, 3)
    assert (line["reward"], line["record/steps"], "reward/record" in line) == (len("one two"), 1, False)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 1 / 0", "raised ZeroDivisionError at bad.py:2"),
        ("return [float('nan')] * len(completions)", "returned nan for rows.jsonl:"),
        ("return [1e200] * len(completions)", "returned 1e+200 for rows.jsonl:"),
        ("return __import__('json').loads('{')", "raised JSONDecodeError at bad.py:2"),
        ("return [1.0]", "returned 1 values for"),
        ("return 1.0", "not a list"),
        ("__import__('time').sleep(99)", "no answer within its timeout of 0.5 seconds"),
        ("__import__('os')._exit(3)", "ended its process, with status 3"),
    ],
)
@pytest.mark.slow_after(2)
def test_a_faulty_reward_is_named_with_its_cause(project, use, body, words):
    use("grpo", rewards=[{"type": "python", "function": "bad.py:judge", "timeout": 0.5 if "sleep" in body else 60}])
    (project.folder / "bad.py").write_text(f"def judge(completions, **_):\n    {body}\n")
    for command, status in ("preprocess", 2), ("train", 1):
        said = project.run(command, status=status).stderr
        assert "The reward judge " in said and words in said
    assert not [child for child in psutil.Process().children() if "ftcli.rewards.hosts" in child.cmdline()]


def test_the_dry_run_tries_each_reward_on_the_rows_answers(project, use):
    use("grpo", rewards=["exact_match", "math", {"type": "regex", "pattern": "two"}])
    project.write_rows(
        [{"text": "1 + 1", "category": "It is two.\n#### 2"}, {"text": "Root", "category": "$2\\sqrt{3}$"}]
    )
    assert project.report("data.eval=null")["rewards"] == {"exact_match": 1, "math": 1, "regex": 0.5}
    assert (
        "needs each row's right answer"
        in project.run("train", "data={train: rows.jsonl, prompt: '{text}'}", status=2).stderr
    )


def test_a_reward_model_from_ftcli_gives_its_own_scores(project, use):
    project.write_rows(JUDGED, "pairs.jsonl")
    other = save_model(tiny_model(), project.folder / "other", toy_tokenizer("pieces"))
    project.run("train", f"base_model={other}", "data={train: pairs.jsonl}", "trainer.type=reward", "output_dir=judge")
    use("grpo", rewards=[{"type": "model", "name": "judge/model"}], max_steps=1)
    project.run("train")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained("judge/model"), toy_tokenizer("pieces")
    for one in (one for one in samples(project) if "<" not in one["completion"]):
        asked = ROWS[int(one["source"].partition(":")[2]) - 1]["text"]
        chat = [{"role": "user", "content": asked}, {"role": "assistant", "content": one["completion"]}]
        assert one["reward"] == pytest.approx(
            model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item(), abs=1e-5
        )
    (path := project.folder / "judge/model/config.json").write_text(path.read_text().replace(": 512", ": 16"))
    assert "more than this model's context length" in project.run("preprocess", status=2).stderr
    assert "is not a reward model" in project.run("preprocess", "trainer.rewards.0.name=other", status=2).stderr


@pytest.mark.parametrize(
    ("kind", "options", "text", "answer", "expected"),
    [
        ("math", {}, "So she has $1,000 left.", "500 * 2 = <<500*2=1000>>1000\n#### 1,000", 1),
        ("math", {}, "#### -3\nAnd 4 more", "-3", 1),
        ("math", {}, "It is 2.", "2\\sqrt{3}", 0),
        ("math", {}, "\\boxed{\\sqrt{12}}", "2\\sqrt{3}", 1),
        ("math", {}, "0.5", "Halve it: $\\boxed{\\frac{1}{2}}$", 1),
        ("math", {}, "The sum is 31.", "12 + 19 = 31", 1),
        ("math", {}, "12 + 19 = 30", "12 + 19 = 31", 0),
        ("math", {}, "#### Step 2: add\n9+9 gives\n\\boxed{18}", "18", 1),
        ("math", {}, "#### Step 2: add\n9+9 gives 18", "2", 0),
        ("math", {}, "#### 2\\sqrt{3}", "2", 0),
        ("math", {}, "2\\sqrt{3}", "2\\sqrt{3} \\text{ units}", 1),
        ("math", {}, "It costs 18.9 dollars", "\\$18.90", 1),
        ("math", {}, "0.00001", "1e-05", 1),
        ("math", {}, "12 + 19 = 31", "31", 1),
        ("math", {}, "12", None, None),
        ("exact_match", {"pattern": None}, " yes\n", "yes", 1),
        ("exact_match", {"pattern": None}, "Yes", "yes", 0),
        ("exact_match", {"pattern": "<a>(.*?)</a>"}, "<a>no</a> <a>yes</a>", "yes", 1),
        ("exact_match", {"pattern": "<a>(.*?)</a>"}, "yes", "yes", 0),
        ("json", {"keys": ["a"]}, ' {"a": 1}', None, 1),
        ("json", {"keys": ["b"]}, '{"a": 1}', None, 0),
        ("json", {"keys": []}, "12", None, 0),
        ("json", {"keys": []}, "[NaN]", None, 0),
        ("length", {"target": 2, "max_new_tokens": 10}, "", None, -0.3),
    ],
)
def test_the_built_in_rewards(kind, options, text, answer, expected):
    assert BUILT_IN[kind](options, RewardSample(text, 5, answer)) == expected


@pytest.mark.parametrize(
    ("method", "overrides", "words"),
    [
        ("grpo", "trainer.group_size=1", "at least 2"),
        ("grpo", "trainer.rewards=[mth]", "Did you mean math?"),
        ("grpo", "trainer.rewards=[gone.py:f]", "gone.py does not exist"),
        ("grpo", "trainer.rewards=[rewards.py]", "Write file.py:function"),
        ("grpo", "trainer.rewards=[regex]", "pattern: is missing"),
        ("grpo", "trainer.rewards=[regex] trainer.rewards.0.pattern=(", "not a regular expression"),
        ("grpo", "trainer.rewards.0.target=3", "type to length"),
        ("grpo", "trainer.clip_high=0.3", "unless updates is above 1"),
        ("grpo", "trainer.reference=a/b", "when beta is 0"),
        ("grpo", "trainer.sampling.temperature=0", "would all be alike"),
        ("grpo", "trainer.updates=2 trainer.max_steps=3", "a multiple of trainer.updates"),
        ("grpo", "trainer={type:\tgrpo}", "trainer.rewards: is missing"),
        ("grpo", "trainer.chord.expert=gone.csv", "gone.csv"),
        ("gkd", "trainer.on_policy=0", "when nothing is sampled"),
        ("gkd", "trainer.on_policy=1", "data.completion: has no effect on gkd"),
        ("gkd", "trainer.beta=2", "Write a number that is at most 1."),
        ("gkd", "trainer={type:\tgkd}", "trainer.teacher: is missing"),
    ],
)
def test_a_mistake_in_the_recipe_is_reported_once(project, use, method, overrides, words):
    use(method)
    said = project.run("validate", *(word.replace("\t", " ") for word in overrides.split(" ")), status=2).stderr
    assert words in said and said.count("error:") == 1


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        (
            "gkd",
            "beta=0.1 temperature=2 on_policy=0.01 sft_weight=1",
        ),
        ("grpo", "sampling.temperature=0.5 sampling.top_k=3 sampling.top_p=0.5 loss=dr_grpo scale_rewards=none"),
        (
            "grpo, two updates",
            "clip_low=0.01 clip_high=0.01 ratio=sequence reference=teacher group_size=2",
        ),
        ("chord", "chord.phi=true chord.warmup=2 chord.valley=0.5 chord.batch_size=1"),
    ],
)
@pytest.mark.slow
def test_a_key_takes_effect(project, use, method, keys):
    use(method, max_steps=4, sampling={"max_new_tokens": 20 if method == "grpo" else 6})  # so that lengths differ
    overrides = [[], *([f"trainer.{key}"] for key in keys.split())]
    assert len({unbroken(project, "data.eval=null", *given)[1][0] for given in overrides}) == len(overrides)
    assert "already finished" in project.run("train", "data.eval=null", *overrides[-1], "output_dir=unbroken").stdout


def said(*turns):
    return [{"role": role, "content": text} for role, text in map(str.split, turns)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": said("user q"), "completion": said("assistant 42?", "user sure?", "assistant 42")},
        {"messages": said("user q", "assistant 42?", "assistant 42")},
        {"messages": said("user q"), "answer": 42},
    ],
)
def test_no_part_of_the_answer_is_in_the_prompt(row):
    found = interpret(row, Task.REWARDED)
    assert ([message.content for message in found.prompt.messages], found.answer, found.listed) == (["q"], "42", True)
    with pytest.raises(DataError, match="ends with an answer"):
        interpret({"prompt": said("user q", "assistant Let")}, Task.REWARDED)


def test_a_reward_that_abstains_or_fails_in_mid_run(project, use):
    use("grpo", rewards=["odd.py:one", "odd.py:penalty"], max_steps=3)
    code = "def one(prompts): return [1] * len(prompts)\ndef penalty(prompts, trainer_state):\n    {}\n"
    code += "    return [None if i % 2 else -5 for i in range(len(prompts))]\n"
    (project.folder / "odd.py").write_text(code.format("assert trainer_state.global_step < 2"))
    project.run("train", status=1)
    (project.folder / "odd.py").write_text(code.format("pass"))
    message = project.run("train").stderr
    assert "Resuming after step 2" in message and "has changed since this run stopped" in message
    assert {line["reward"] for line in project.metrics() + project.metrics("eval")} == {-4}


def test_grpo_has_a_constant_rate_and_a_run_from_before_that_default_resumes_with_its_schedule(project):
    (project.folder / "rewards.py").write_text(REWARDS)
    project.recipe["optimizer"] = {"learning_rate": 1e-3, "warmup": 0}
    project.recipe["trainer"] |= {"type": "grpo", "rewards": ["rewards.py:even"], "max_steps": 2, "batch_size": 1}
    project.recipe["trainer"]["sampling"] = {"max_new_tokens": 2}
    project.run("train", "optimizer.schedule=cosine")
    assert [line["learning_rate"] for line in project.metrics()] == pytest.approx([1e-3, 5e-4])
    project.run("train")  # a changed schedule would be refused
    assert project.state()["recipe"]["optimizer"]["schedule"] == "cosine"
    project.run("train", "--overwrite")
    assert [line["learning_rate"] for line in project.metrics()] == [1e-3, 1e-3]


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["grpo", "gkd"])
def test_plain_prompts_that_are_drawn_ahead_are_those_of_the_weights_that_stood_then(project, trainer):
    (project.folder / "rewards.py").write_text(REWARDS)
    teacher = str(save_model(tiny_model("qwen3"), project.folder / "teacher"))
    own = {"rewards": ["rewards.py:even"]} if trainer == "grpo" else {"teacher": teacher, "on_policy": 1}
    project.recipe["trainer"] |= {"type": trainer, "max_steps": 3, "sampling": {"max_new_tokens": 6}} | own
    del project.recipe["data"]["completion"]
    project.run("train", "trainer.sampling.ahead=2", "optimizer.learning_rate=0.1")
    project.run("train", "optimizer.learning_rate=1e-12", "output_dir=unmoved")
    drawn, unmoved = ([line["completion"] for line in samples(project, run)] for run in ("run", "unmoved"))
    assert drawn == unmoved
