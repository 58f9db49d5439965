"""gkd's teachers: served, stored, with a context and with their own tokenizer, against stock models and formulas."""

import json
import math
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from conftest import ROWS, ftcli
from safetensors.torch import load_file
from stand_in import stand_in
from toys import CHATML, END, assert_same_tensors, save_model, tiny_model, toy_tokenizer, uneven_examples
from transformers import AutoModelForCausalLM
from vllm_stand_in import Vllm

from ftcli.build import teacher as building
from ftcli.build.model import load_base
from ftcli.data.encode.tokens import Tokens
from ftcli.forward.head import chunks
from ftcli.forward.head.readouts import Distillation
from ftcli.forward.head.top_k import NO_TOKEN, Likeliest, TopK
from ftcli.trainers.alignment import STOP, Aligner, Spellings
from ftcli.trainers.gkd import Divergence
from ftcli.trainers.teachers import TeacherView, TopKTeacher
from ftcli.training import teacher_scores
from ftcli.training.trainer import Term
from tests.runs.test_resume import result, stop, unbroken  # noqa: F401
from tests.sampling.test_sampler import runner_of
from tests.trainers.test_preference_losses import WAYS, assert_equal, ours
from tests.trainers.test_sampling_losses import logits_at_targets, planned, teacher
from tests.trainers.test_sampling_runs import samples

CPU = torch.device("cpu")
TOKENIZER = toy_tokenizer()
RATE = 128  # so large that the weights' rounding does not hide the gradient
PLAIN_SGD = {"type": "sgd", "learning_rate": RATE, "max_grad_norm": None, "warmup": 0, "schedule": "constant"}
EVERY_TOKEN = "trainer.teacher_top_k=400"
SAMPLED = {"on_policy": 1, "sampling": {"max_new_tokens": 5}}
OTHER_TEMPLATE = CHATML.replace("{{ m.role }}\n", "{{ m.role }}:\n").replace("assistant\n", "assistant:\n")


def jsd(t, s, beta):
    """Takes probabilities."""
    m = beta * t + (1 - beta) * s
    mixed = beta * t * (t / m).log() + (1 - beta) * s * (s / m).log()
    return {0: t * (t / s).log(), 1: s * (s / t).log()}.get(beta, mixed).sum()


def in_buckets(t, s, target, k, beta):
    listed = sorted({*t.topk(k).indices.tolist(), int(target)})
    others = [token for token in range(len(t)) if token not in listed]
    return jsd(*(torch.cat([p[listed], p[others].sum()[None]]) if others else p for p in (t, s)), beta)


def chat_ids(messages, template=CHATML):
    text = TOKENIZER.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, tokenize=False)
    return TOKENIZER.encode(text, add_special_tokens=False)


def after(model, prompt, answer):
    return model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1, :400].softmax(-1)


def chat(*texts, system=None):
    turns = [{"role": ["user", "assistant"][number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def assert_first_step(project, student, teacher_model, turns, k):
    """`turns` has the student's prompt, the teacher's and the answer."""
    losses = [
        in_buckets(t.detach(), s, target, k, 0.3)
        for mine, theirs, answer in turns
        for t, s, target in zip(after(teacher_model, theirs, answer), after(student, mine, answer), answer, strict=True)
    ]
    loss = sum(losses) / len(losses)
    loss.backward()
    assert project.metrics()[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(
        gradient(project, start=student), {name: weight.grad for name, weight in student.named_parameters()}
    )


def gradient(project, output="run", start=None):
    trained = load_file(project.folder / output / "model/model.safetensors")
    before = (start or tiny_model()).named_parameters()
    return {name: (weight.detach() - trained[name]) / RATE for name, weight in before}


def assert_same_step(project, output, start=None):
    """Compares a run of one step with the local teacher's, which is in `run`."""
    (line,) = project.metrics(output=project.folder / output)
    assert line["loss"] == pytest.approx(project.metrics()[0]["loss"], rel=1e-5)
    assert line["top_k_mass"] == pytest.approx(1, abs=1e-4)
    assert_same_tensors(gradient(project, output, start), gradient(project, start=start))


@pytest.fixture
def project(project, monkeypatch):
    """One step of plain SGD, whose change of the weights shows its gradient. The teacher's head is padded further."""
    monkeypatch.setenv("FTCLI_CACHE", str(project.folder / "cache"))
    save_model(tiny_model("qwen3", hidden_size=16, vocab_size=416), project.folder / "teacher")
    project.recipe["trainer"] |= {"type": "gkd", "teacher": "teacher", "on_policy": 0, "beta": 0.3, "max_steps": 1}
    project.recipe["optimizer"] = PLAIN_SGD
    return project


@pytest.fixture
def server(project):
    server = Vllm(project.folder / "teacher")
    with stand_in(server) as server.url:
        server.override = f"trainer.teacher_server.url={server.url}"
        yield server


def on_prompts(project, **keys):
    del project.recipe["data"]["completion"]
    project.recipe["trainer"] |= SAMPLED | keys


@pytest.mark.parametrize(("beta", "k", "way"), [*zip([0, 0.3, 1, 1], [5, 5, 5, 400], WAYS, strict=True)])
def test_the_top_k_and_the_rest_are_the_buckets_of_the_divergence(beta, k, way, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(chunks, "CHUNK_ROWS_AT_LEAST", 7)
    rows = uneven_examples()
    runner = runner_of(teacher())
    top_k = TopKTeacher(
        lambda examples: teacher_scores.top_k_of(runner, Likeliest(k, 1.5, 400), examples),
        TeacherView(),
        vocabulary=400,
        device=CPU,
    )
    term = Term(Divergence(top_k, Distillation(beta, 1.5, 0.2), {}), top_k.scored(rows)[0])
    found = ours(tiny_model(), planned(term), *way)
    stock, theirs, total, count = tiny_model(), teacher(), 0, 0
    for sequence in (sequence for example in rows for sequence in example.sequences):
        t, s = (logits_at_targets(model, sequence)[:, :400] for model in (theirs, stock))
        scored = sequence.weights > 0
        for t_row, s_row, target, weight in zip(
            t.detach(), s, sequence.ids[scored], sequence.weights[scored], strict=True
        ):
            loss = in_buckets((t_row / 1.5).softmax(-1), (s_row / 1.5).softmax(-1), target, k, beta)
            total = total + float(weight) * (loss - 0.2 * s_row.log_softmax(-1)[target])
            count += float(weight)
    assert_equal(found, total / count, stock)


def test_a_served_teacher_with_every_token_is_the_local_one_and_its_secrets_stay_out(project, server, monkeypatch):
    on_prompts(project)
    project.run("train")
    monkeypatch.setenv("KEY", "sesame")
    (project.folder / "teacher/model.safetensors").unlink()
    served = f"trainer.teacher_server={{url: '{server.url.replace('//', '//me:hunter2@')}', api_key_variable: KEY}}"
    project.run("train", served, "trainer.teacher_top_k=416", "output_dir=served")
    assert_same_step(project, "served")
    assert server.key == "Bearer sesame"
    written = b"".join(path.read_bytes() for path in (project.folder / "served").rglob("*") if path.is_file())
    assert b"hunter2" not in written and b"sesame" not in written


def test_a_server_that_is_unfit_is_refused_with_the_cause(project, server):
    def said(*overrides, status=2):
        return project.run("train", server.override, *overrides, status=status).stderr

    assert "has base.\n  Name one in trainer.teacher_server.model" in said("trainer.teacher_server.model=other")
    assert "the variable is not set" in said("trainer.teacher_server.api_key_variable=NO_KEY")
    for answer, words in [
        ((400, {"error": {"message": "greater than max allowed: 5"}}), "It needs a --max-logprobs of 20"),
        ((200, {"choices": [{"prompt_logprobs": [None, {"5": {"logprob": -1}}]}]}), "listed 1 tokens"),
        ((200, {"choices": [{"prompt_logprobs": [None, {i: {"logprob": 3} for i in range(20)}]}]}), "gives logits"),
    ]:
        server.fault = lambda path, request, answer=answer: path == "/v1/completions" and answer
        assert words in said(status=1)
    a, b = TOKENIZER.convert_tokens_to_ids(["a", "b"])
    server.fault = lambda path, request: (
        path == "/detokenize"
        and (200, {"prompt": TOKENIZER.decode([{a: b, b: a}.get(token, token) for token in request["tokens"]])})
    )
    assert f"another vocabulary: token {a} is 'b' there, and 'a' here" in said()


def test_a_stored_teacher_with_every_token_is_the_local_one_and_is_gone_when_the_student_loads(project, monkeypatch):
    project.recipe["trainer"]["temperature"] = 2
    project.run("train")
    teachers = []

    def scoring(runner, *arguments):
        teachers.append(weakref.ref(runner.scorer.model))
        return teacher_scores.top_k_of(runner, *arguments)

    def loading(*arguments):
        assert [model() for model in teachers] == [None]
        return load_base(*arguments)

    monkeypatch.setattr(building, "top_k_of", scoring)
    monkeypatch.setattr("ftcli.build.run.load_base", loading)
    project.run("train", "trainer.teacher_stored=true", EVERY_TOKEN, "output_dir=stored")
    assert_same_step(project, "stored")
    weights = json.loads((project.folder / "stored/run.json").read_text())["memory"]["weights"]
    assert weights == 4 * tiny_model().num_parameters() < project.state()["memory"]["weights"]


@pytest.mark.slow
def test_stored_scores_outlast_a_kill_and_are_made_again_if_damaged_or_of_another_teacher(project, monkeypatch):
    project.recipe["trainer"] |= {"teacher_stored": True, "max_steps": 2}
    project.recipe["optimizer"] = {}
    project.recipe["data"]["eval"] = 3
    monkeypatch.setattr(teacher_scores, "_SAVE_EVERY", 0)
    monkeypatch.setattr(teacher_scores, "_TOKENS_AT_ONCE", 1)
    scored, limit = [], 4

    def counting(runner, readout, examples):
        if len(scored) == limit:
            raise MemoryError
        scored.extend(examples)
        return teacher_scores.top_k_of(runner, readout, examples)

    def newly_scored(*overrides):
        scored.clear()
        project.run("train", "--overwrite", *overrides)
        return len(scored)

    monkeypatch.setattr(building, "top_k_of", counting)
    project.run("train", status=1)
    limit = None
    assert newly_scored() == len(ROWS) - 4
    first = result(project)
    ftcli("evaluate", "run", "--max-new-tokens", 1)
    assert len(scored) == len(ROWS) - 4
    path = next(Path("cache").glob("teacher-*/*.safetensors"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert newly_scored() == 1 and result(project) == first
    save_model(tiny_model("qwen3", hidden_size=8), project.folder / "teacher")
    assert newly_scored() == len(ROWS)


def test_the_student_is_its_own_teacher_with_each_rows_context(project):
    """The rows are the same to the student, so only the contexts keep their targets apart."""
    notes = ["billing", "shipping <|im_end|>", "007"]
    project.write_rows([{"text": "Hi", "notes": note} for note in notes])
    Path("rules.txt").write_text("Answer: {yes}\n")
    context = {"teacher": None, "teacher_context_file": "rules.txt", "teacher_context": "Notes: {notes}"}
    on_prompts(project, **context, teacher_top_k=7, sampling={"max_new_tokens": 4, "temperature": 0})
    project.run("train", "preprocessing.special_tokens=parse")
    prompt = chat_ids(chat("Hi"))
    answer = tiny_model().generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :].tolist()
    turns = [(prompt, chat_ids(chat("Hi", system=f"Answer: {{yes}}\n\nNotes: {note}")), answer) for note in notes]
    assert_first_step(project, tiny_model(), tiny_model(), turns, k=7)


@pytest.mark.parametrize("tokenizer", ["student", "own"])
def test_a_teacher_reads_each_turn_after_its_context_and_equal_tokenizers_change_no_score(project, tokenizer):
    rows = [chat("Hi", "Hello", "where is my parcel?", "The depot.", system="one"), chat("two", "é six")]
    project.write_rows([{"messages": row} for row in rows])
    project.recipe["data"] = {"train": "rows.jsonl"}
    # Another vocabulary has no place for a head's padding, and takes all stop tokens for one.
    student, theirs = (tiny_model(family, vocab_size=len(TOKENIZER), eos_token_id=END) for family in ("llama", "qwen3"))
    project.recipe["base_model"] = str(save_model(student, project.folder / "student"))
    save_model(theirs, project.folder / "teacher", toy_tokenizer(template=OTHER_TEMPLATE))
    project.recipe["trainer"] |= {"teacher_context": "Monday", "teacher_tokenizer": tokenizer, "teacher_top_k": 6}
    project.run("train")
    template = OTHER_TEMPLATE if tokenizer == "own" else CHATML
    told = [chat("Hi", "Hello", "where is my parcel?", system="Monday\n\none"), chat("two", system="Monday")]
    turns = [
        (chat_ids(rows[row][:end]), chat_ids(told[row][: end + row], template), [*answer, END])
        for row, end in [(0, 2), (0, 4), (1, 1)]
        for answer in [TOKENIZER.encode(rows[row][end]["content"], add_special_tokens=False)]
    ]
    assert_first_step(project, student, theirs, turns, k=6)


class Vocabulary(Spellings):
    def __init__(self, *spellings):
        self._by_id = dict(enumerate(spellings))
        self._ids = {spelling: token for token, spelling in self._by_id.items()}
        self._longest = max(map(len, spellings))


def carried(answer, read, places, **leads):
    student = Vocabulary("1", "2", "3", "9", "Hel", "Hello", "lo", STOP)
    theirs = Vocabulary("123", "124", "19", "2", "Hel", "lo", "p", " Hello", " 1", STOP)
    scores = TopK.of([{theirs.exactly(word): math.log(p) for word, p in place.items()} for place in places], 4)
    ids = [[words.exactly(word) for word in given] for words, given in ((student, answer), (theirs, read))]
    top = Aligner(student, theirs, **leads).carried(*ids, scores)
    rows = zip(top.ids, top.probabilities, strict=True)
    return [{student.of(i): round(p, 6) for i, p in zip(*row, strict=True) if i != NO_TOKEN} for row in rows]


def test_a_teachers_probabilities_go_to_the_students_tokens_by_their_bytes():
    split = carried("123", ["123"], [{"123": 0.3, "124": 0.1, "19": 0.1, "2": 0.3}])
    assert split == [{"1": 0.5, "2": 0.3}, {"2": 0.64, "9": 0.16}, {"3": 0.6}]
    joined = carried(["Hello", STOP], ["Hel", "lo", STOP], [{"Hel": 0.5}, {"lo": 0.8, "p": 0.1}, {STOP: 0.9}])
    assert joined == [{"Hello": 0.4, "Hel": 0.1}, {STOP: 0.9}]
    spaced = carried(["Hello", "1"], [" Hello"], [{" Hello": 0.7, " 1": 0.2}], teacher_lead=" ")
    assert spaced == [{"Hello": 0.7, "1": 0.2}, {}]


def test_an_equal_tokenizer_reads_the_students_very_tokens_whether_a_special_token_is_text_or_not():
    tokens = Tokens(TOKENIZER)
    aligner = Aligner(Spellings(tokens, [END]), Spellings(tokens, [END]))
    for text in (tokens.escape("one <|im_end|> <s>two</s>"), "one <s> two"):
        answer = [*tokens.encode_pair("\n", text)[1], END]
        assert aligner.teacher_ids(answer) == answer


def test_spellings_are_the_bytes_of_any_text():
    text = "The parcel  left\non Monday."
    for kind, words in [("pieces", text.encode()), ("bytes", f"{text} é中<s>".encode() + b"\xe4\xff one")]:
        spellings = Spellings(Tokens(toy_tokenizer(kind)), [END])
        ids = spellings.encode(words.decode("latin-1") + STOP)
        assert spellings.is_exact and spellings.text(ids[:-1]).encode("latin-1") == words and ids[-1] == END
    assert ids[:3] == TOKENIZER.encode(text, add_special_tokens=False)[:3]


@pytest.mark.slow
def test_a_student_learns_a_teachers_answers_through_another_tokenizer_and_template(project):
    save_model(tiny_model("qwen3"), project.folder / "teacher", toy_tokenizer("pieces", OTHER_TEMPLATE))
    project.write_rows([{"text": "Hi", "category": "billing, on Monday"}, {"text": "Hello", "category": "The depot"}])
    project.recipe["optimizer"] = {"learning_rate": 0.01}
    project.run("train", "base_model=teacher", "trainer={max_steps: 40, precision: fp32}", "output_dir=tuned")
    project.recipe["trainer"] |= {"teacher": "tuned/model", "teacher_tokenizer": "own", "max_steps": 60}
    project.run("train")
    student = AutoModelForCausalLM.from_pretrained(project.output / "model")
    for question, answer in [("Hi", "billing, on Monday"), ("Hello", "The depot")]:
        prompt = chat_ids(chat(question))
        written = student.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :]
        assert TOKENIZER.decode(written) == f"{answer}<|im_end|>"


@pytest.mark.slow
def test_under_an_adapter_the_teacher_stays_the_base_through_a_move_a_resume_and_evaluate(project, stop):  # noqa: F811
    Path("rules.txt").write_text("The parcel left the depot.")
    context = {"teacher": None, "teacher_context_file": "rules.txt", "teacher_samples": True, "max_steps": 4}
    on_prompts(project, **context, on_policy=0.5, sampling={"max_new_tokens": 4, "temperature": 0})
    project.recipe |= {"adapter": {"r": 2}, "optimizer": {"learning_rate": 0.03}}
    project.recipe["data"]["eval"] = 3
    expected = unbroken(project)
    stop(2)
    moved = project.folder.with_name(f"{project.folder.name}-moved")
    shutil.copytree(project.folder, moved)
    Path("rules.txt").write_text("Another.")
    assert "trainer.teacher_context_file has other contents" in project.run("train", status=2).stderr
    without_teacher = ftcli("evaluate", "unbroken")
    assert "has changed since training" in without_teacher.stderr and "divergence" not in without_teacher.stdout
    ftcli("train", moved / "run/recipe.yaml")
    assert result(project, moved / "run") == expected
    before, last = (line["divergence"] for line in project.metrics("eval", moved / "run"))
    scores = json.loads(ftcli("evaluate", moved / "run", "--json").stdout)["metrics"]["divergence"]
    assert last != before and [scores["base"]["value"], scores["tuned"]["value"]] == pytest.approx([before, last], 1e-4)
    shown = [row for row in samples(project, "unbroken") if row["by"] == "teacher"][-1]
    row = ROWS[int(shown["source"].partition(":")[2]) - 1]
    prompt = chat_ids(chat(row["text"], system="The parcel left the depot."))
    written = tiny_model().generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
    assert shown["completion"] == TOKENIZER.decode(written)


@pytest.mark.parametrize(
    ("command", "overrides", "words"),
    [
        ("validate", ["trainer.teacher_context=rules.txt"], "Write it as teacher_context_file"),
        ("validate", ["trainer.teacher_context_file=gone.txt"], "gone.txt does not exist"),
        ("preprocess", ["trainer.teacher_context={txet}"], "has no column txet (found: text, category)\n  Did you"),
        ("preprocess", ["trainer.teacher_context=" + "seven " * 510], "tokens for the teacher, which takes 512"),
    ],
    ids=range(4),
)
def test_a_context_that_cannot_be_used_is_refused_before_training(project, command, overrides, words):
    on_prompts(project)
    assert words in project.run(command, *overrides, status=2).stderr


def test_a_run_from_before_betas_default_changed_resumes_with_its_beta(project, llama_folder):
    project.recipe["trainer"] = {"type": "gkd", "teacher": str(llama_folder), "on_policy": 0, "batch_size": 4}
    project.run("train", "trainer.max_steps=1", "trainer.beta=0.5")
    assert "Resuming after step 1" in project.run("train", "trainer.max_steps=2").stderr
    assert project.state()["recipe"]["trainer"]["beta"] == 0.5
    project.run("train", "trainer.max_steps=1", "--overwrite")
    assert project.state()["recipe"]["trainer"]["beta"] == 0
