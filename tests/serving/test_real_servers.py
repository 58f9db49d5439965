"""Exports in llama-server, Ollama and `transformers serve` themselves. `make servers` installs the first two."""

import json
import os
import shlex
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import layouts
import openai
import pytest
from conftest import QUERIES, Project, ftcli
from toys import save_model, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftcli import evaluate, export, generate
from ftcli.build import runner
from ftcli.commands.export import exporting
from ftcli.processes import free_port
from ftcli.serving import go_template, llama_cpp, ollama, programs
from ftcli.serving.baking import FixedPrompt
from ftcli.serving.requests import Request
from tests.trainers.test_teachers import PLAIN_SGD, assert_same_step

pytestmark = pytest.mark.slow
TEAMS = {"card": "cards", "parcel": "shipping", "invoice": "billing"}
ROWS = [{"text": f"{start} my {thing}?", "category": TEAMS[thing]} for thing in TEAMS for start in ("Where is", "And")]
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32, "num_hidden_layers": 1}
SMOL = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": True}
LEARN = ["trainer={batch_size: 6, max_steps: 50, precision: fp32}", "optimizer.learning_rate=1e-2"]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Says how it is.", "parameters": WEATHER}}]


@pytest.fixture(scope="module", autouse=True)
def _installed(root):
    with pytest.MonkeyPatch.context() as patch:
        places = [str(root / ".venv" / place) for place in ("llama.cpp", "llama.cpp/bin", "ollama/bin")]
        patch.setenv("PATH", os.pathsep.join([*places, os.environ["PATH"]]))
        if not (shutil.which("llama-server") and shutil.which("ollama")):
            pytest.skip("run make servers")
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory, smol_tokenizer):
    """llama.cpp takes only tokenizers that it knows."""
    model = tiny_model(initializer_range=0.05, **SHAPE, **SMOL)
    return save_model(model, tmp_path_factory.mktemp("base"), smol_tokenizer)


@pytest.fixture(scope="module")
def tickets(tmp_path_factory, base):
    project = Project(tmp_path_factory.mktemp("tickets"), base)
    project.write_rows(ROWS)
    project.recipe["data"] |= {
        "eval": "rows.jsonl",
        "on_overlap": "keep",
        "system": 'Sort "mail".',
        "prompt": "{literal.a} %}} {text}\nTeam?",
    }
    project.run("train", *LEARN)
    return project.output


@pytest.fixture
def project(project, base):
    project.recipe["base_model"] = str(base)
    project.write_rows(ROWS)
    return project


@contextmanager
def running(command, work, health="/health", environment=None, port=None):
    """Yields its URL."""
    server = programs.Server(command[0], port or free_port())
    where = [] if port else ["--host", "127.0.0.1", "--port", str(server.port)]
    with programs.serving(server, [*command, *where], health, work, environment or {}):
        yield f"http://127.0.0.1:{server.port}/v1"


def assert_proven(result, *names):
    assert [proof["program"] for proof in result["proofs"]] == list(names)
    for proof in result["proofs"]:
        assert proof["same_tokens"] == proof["chats"] > 0
        assert proof.get("kept", 1) > 0.97
        assert proof.get("same_starts") == proof.get("starts")


def assert_is_the_run(run, url, sent="text", **options):
    result = evaluate(run, endpoint=url, **options)
    assert result["metrics"]["exact_match"]["base"]["value"] == result["metrics"]["stopped"]["base"]["value"] == 1
    assert result["same_answers"] == result["endpoint"]["same_prompt_length"] == len(ROWS)
    assert result["endpoint"]["sent"] == sent


def test_a_quantised_export_with_its_prompt_baked_in_is_the_run_in_llama_server_and_ollama(tickets, tmp_path):
    result = export(tickets, tmp_path / "out", format="ollama", quantize="q8_0", bake_prompt=True)
    assert_proven(result, "llama-server", "Ollama")
    assert all(proof["stopped"] == proof["answers"] == 3 for proof in result["proofs"])
    assert sorted(os.listdir(tmp_path / "out")) == [".ftcli-manifest", "Modelfile", "README.md", "run-Q8_0.gguf"]
    assert result["client_sends"] == []
    with running(["llama-server", "-m", result["file"]], tmp_path) as url:
        assert_is_the_run(tickets, url)

    port = free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    with running(["ollama", "serve"], tmp_path, "/api/version", own, port) as url:
        programs.run_tool("create", shlex.split(result["serve"][0].partition("&&")[0]), tmp_path, "", own)
        assert_is_the_run(tickets, url)


def test_a_teacher_in_llama_server_with_every_token_gives_the_local_teachers_step(project, smol_tokenizer):
    """The answer is a character that takes several tokens, which the server cannot be made to write."""
    teacher = save_model(tiny_model(**SHAPE, **SMOL), project.folder / "teacher", smol_tokenizer)
    convert = [sys.executable, shutil.which("convert_hf_to_gguf.py"), str(teacher), "--outtype", "f32"]
    programs.run_tool("convert", [*convert, "--outfile", "teacher.gguf"], project.folder, "")
    project.write_rows([{"text": "Where is it?", "category": "\U0001f6a2"}])
    project.recipe["trainer"] |= {"type": "gkd", "teacher": "teacher", "on_policy": 0, "max_steps": 1}
    project.recipe["optimizer"] = PLAIN_SGD
    project.run("train")
    exact = ["--threads", "1", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--offline"]
    with running(["llama-server", "-m", str(project.folder / "teacher.gguf"), *exact], project.folder) as url:
        project.run("train", f"trainer.teacher_server.url={url}", "trainer.teacher_top_k=49152", "output_dir=served")
    assert_same_step(project, "served", AutoModelForCausalLM.from_pretrained(project.recipe["base_model"]))


def answers_of_both_servers(result, questions):
    """Returns each question's reasoning and answer from llama-server, and then from Ollama."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    with running(["llama-server", "-m", result["file"]], Path.cwd()) as url:
        client = openai.OpenAI(base_url=url, api_key="none")
        replies = [
            client.chat.completions.create(model="run", messages=chat, temperature=0, max_tokens=40) for chat in chats
        ]
        messages = [reply.choices[0].message.to_dict() for reply in replies]
    with ollama.serve("ollama", Path(result["folder"], "Modelfile").absolute(), Path.cwd()) as served:
        body = {"model": "export", "stream": False, "options": {"temperature": 0, "num_predict": 40}}
        messages += [served.server.ask("/api/chat", body | {"messages": chat})["message"] for chat in chats]
    return [(m.get("reasoning_content", m.get("thinking", "")).strip(), m["content"].strip()) for m in messages]


@pytest.mark.parametrize("layout", ["gemma_3", "phi_4", "qwen_3_5", "gemma_4", "llama_2", "phi_3"])
def test_a_familys_export_has_the_runs_tokens_and_answers_in_both_servers(project, layout):
    """Gemma's and Qwen's templates trim a message, and Qwen's opens the reasoning."""
    answers = {"Where is my card?\n": "cards", "And my 12 parcels?": "shipping"}
    reasoning = "Look it up." if layout == "qwen_3_5" else ""
    replies = {
        text: {"role": "assistant", "content": answers[text], "reasoning_content": reasoning} for text in answers
    }
    project.write_rows([{"messages": [{"role": "user", "content": text}, replies[text]]} for text in answers])
    project.recipe |= {"base_model": str(getattr(layouts, layout)(Path("base"))), "data": {"train": "rows.jsonl"}}
    project.run("train", *LEARN, "trainer.batch_size=2", "trainer.max_steps=80", "optimizer.learning_rate=2e-2")
    result = export("run", format="ollama")
    assert_proven(result, "llama-server", "Ollama")
    assert [proof["chats"] for proof in result["proofs"]] == [4, 4]
    assert result["proofs"][1]["same_starts"] == 2
    assert answers_of_both_servers(result, answers) == [(reasoning, answer) for answer in answers.values()] * 2


def test_special_reasoning_tags_new_tokens_and_template_arguments_reach_both_servers(project):
    """As Llama 3.1's does, the template reads date_string, which llama-server defines and training did not."""
    turn = (
        "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n"
        "{% endif %}{{ m.content }}<|im_end|>\n"
    )
    start = "{{ bos_token }}{{ date_string | default('No date') }}, {{ mood }}\n"
    opening = "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
    Path("own.jinja").write_text(start + "{% for m in messages %}" + turn + "{% endfor %}" + opening)
    reply = {"role": "assistant", "content": "In Oslo.", "reasoning_content": "Look north."}
    earlier = [{"role": "user", "content": "Hi"}, reply]
    project.write_rows(
        [{"messages": [*turns, {"role": "user", "content": "Where is <pier>?"}, reply]} for turns in ([], earlier)]
    )
    project.recipe |= {"base_model": str(layouts.llama_2(Path("base"))), "data": {"train": "rows.jsonl"}}
    project.recipe["preprocessing"] = {
        "chat_template": "own.jinja",
        "chat_template_args": {"mood": "calm"},
        "new_special_tokens": ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<pier>"],
    }
    project.run("train", *LEARN, "trainer.batch_size=2", "trainer.max_steps=80")
    result = export("run", format="ollama")
    assert_proven(result, "llama-server", "Ollama")
    assert [proof["chats"] for proof in result["proofs"]] == [4, 4]
    assert result["client_sends"] == []
    assert answers_of_both_servers(result, ["Where is <pier>?"]) == [("Look north.", "In Oslo.")] * 2

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(go_template, "_declared", lambda tags: "")
        said = ftcli("export", "run", "-o", "other", "--format", "ollama", status=1).stderr
    assert "Ollama returns the model's reasoning as part of its answer" in said


def test_ollamas_template_writes_what_public_chat_templates_do(project):
    """These trim messages, trim only the system message's end, and move it to the last question."""
    project.run("train", f"base_model={layouts.llama_2(Path('base'))}", "trainer.max_steps=1")
    export("run", format="ollama", check=False)
    tokenizer = AutoTokenizer.from_pretrained("base")
    roles = ("system", "user", "assistant", "user")
    chat = [{"role": role, "content": f" é {role}\n"} for role in roles]
    with ollama.serve("ollama", Path("run/export/Modelfile").absolute(), Path.cwd()) as served:
        for name in (
            "meta-llama-Llama-3.1-8B-Instruct",
            "HuggingFaceTB-SmolLM3-3B",
            "mistralai-Mistral-Nemo-Instruct-2407",
        ):
            options = {"chat_template": layouts.template(name), "tokenize": False, "add_generation_prompt": True}
            render = partial(tokenizer.apply_chat_template, **options)
            template = go_template.for_chats(render, FixedPrompt(), None)
            served.server.ask(
                "/api/create", {"model": "export", "from": "export", "template": template, "stream": False}
            )
            assert served.text(Request(chat, None, {})) == render(chat)


def test_ollamas_built_in_prompt_is_not_exported_untried_or_with_a_baked_prompt(project, monkeypatch):
    project.run(
        "train", f"base_model={layouts.gemma_4(Path('base'))}", "trainer.max_steps=1", "data.prompt='Sort: {text}'"
    )
    assert "ignores any template" in ftcli("export", "run", "--format", "ollama", "--bake-prompt", status=2).stderr
    monkeypatch.setattr(ollama, "find_ollama", lambda: None)
    assert "Install Ollama" in ftcli("export", "run", "--format", "ollama", status=2).stderr


def test_a_baked_folder_is_the_run_in_transformers_serve(tickets, tmp_path):
    result = export(tickets, tmp_path / "out", bake_prompt=True)
    assert_proven(result, "transformers")
    program, *arguments = shlex.split(result["serve"][0])
    command = [str(Path(sys.executable).with_name(program)), *arguments]
    with running(command, tmp_path, environment={"HF_HUB_OFFLINE": "1"}) as url:
        assert_is_the_run(tickets, url, model=result["folder"])


def test_too_few_bits_are_warned_about_and_an_unbaked_export_says_what_to_send(tickets, tmp_path, monkeypatch):
    """The base model stands in for one that quantising has ruined."""
    convert = llama_cpp.LlamaCpp.convert
    base = Path(json.loads((tickets / "run.json").read_text())["recipe"]["base_model"]["name"])
    monkeypatch.setattr(llama_cpp.LlamaCpp, "convert", lambda self, _, *rest: convert(self, base, *rest))
    result = ftcli("export", tickets, "-o", tmp_path / "out", "--format", "gguf")
    assert "keeps only 0% of the tuning" in result.stderr and "answers did not end" in result.stderr
    assert 'The system message "Sort \\"mail\\"."' in result.stdout and "{text}\\nTeam?" in result.stdout
    assert "8 of 8 chats became the tokens of training" in result.stdout


def test_a_stop_token_that_llama_cpp_would_not_know_ends_answers(project, monkeypatch):
    """The template uses eos_token for something else, so the stop token cannot take that place."""
    turn = "{{ m.role }}: {{ m.content }}{{ '<filename>' if m.role == 'assistant' else eos_token }}"
    opening = "{% if add_generation_prompt %}assistant:{% endif %}"
    Path("own.jinja").write_text("{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}" + opening)
    project.run("train", *LEARN, "preprocessing.chat_template=own.jinja")
    result = export("run", "out", format="ollama")
    assert_proven(result, "llama-server", "Ollama")
    assert all(proof["stopped"] == 3 for proof in result["proofs"])

    monkeypatch.setattr(
        exporting, "token_metadata", lambda *_: llama_cpp.Metadata({"tokenizer.ggml.add_bos_token": True}, [])
    )
    assert "does not end an answer at <filename>" in ftcli("export", "run", "--format", "gguf", status=1).stderr
    assert not list(project.output.glob("*export*"))


def test_tool_calls_come_back_parsed(project, tmp_path):
    def chat(city):
        call = {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
        messages = [{"role": "user", "content": f"Is it wet in {city}?"}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": messages, "tools": TOOLS}

    project.write_rows([chat("Paris"), chat("Rome")])
    project.recipe["data"] = {"train": "rows.jsonl", "eval": "rows.jsonl", "on_overlap": "keep", "system": "Use tools."}
    project.run("train", *LEARN, "trainer.max_steps=120", "preprocessing.chat_template=chatml_tools")
    result = export("run", format="gguf", bake_prompt=True)
    assert_proven(result, "llama-server")
    with running(shlex.split(result["serve"][0]), Path.cwd()) as url:
        asking = {"messages": chat("Rome")["messages"][:1], "tools": TOOLS, "temperature": 0}
        said = openai.OpenAI(base_url=url, api_key="none").chat.completions.create(model="run", **asking)
        scored = evaluate("run", endpoint=url)
    (call,) = said.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Rome"})
    assert scored["metrics"]["tool_arguments"]["base"]["value"] == 1 and scored["same_answers"] == 2


def test_an_rslora_adapter_alone_has_its_whole_effect_in_llama_server(project):
    project.run("train", *LEARN, "trainer.max_steps=10", "adapter={r: 16, rslora: true}", "data.system=Sort.")
    result = export("run", format="gguf", adapter_only=True, bake_prompt=True)
    assert_proven(result, "llama-server")
    assert result["proofs"][0]["kept"] > 0.99
    assert "--lora run/export/run-LORA.gguf" in result["serve"][0]


def test_a_run_with_no_chat_template_gets_one_by_baking(project):
    project.recipe["data"] |= {
        "eval": "rows.jsonl",
        "on_overlap": "keep",
        "prompt": "Ticket: {text}\nTeam:",
        "completion": " {category}",
    }
    project.run("train", *LEARN, "preprocessing.chat_template=none")
    assert generate("run", "And my card?")[0]["generated"] == " cards"
    result = export("run", format="ollama", bake_prompt=True)
    assert_proven(result, "llama-server", "Ollama")
    with running(["llama-server", "-m", result["file"]], Path.cwd()) as url:
        assert_is_the_run("run", url, sent="completion")
        assert_is_the_run("run", url, send="text")


def test_the_file_of_a_run_for_q4_0_has_the_weights_that_training_computed_with(project, root, monkeypatch):
    monkeypatch.syspath_prepend(root / ".venv/llama.cpp/gguf-py")
    import gguf

    engines, make = [], runner.build_engine
    monkeypatch.setattr(runner, "build_engine", lambda *given: engines.append(make(*given)) or engines[0])
    project.run("train", *LEARN, "trainer.max_steps=9", "trainer.quantize_for=q4_0", "data.eval=2")
    result = export("run", format="gguf")
    assert result["quantization"] == "q4_0" and result["scores"][0]["rows"] == 2
    computed_with = engines[0].scorer.model.state_dict()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(result["file"]).tensors}
    for name, weight in computed_with.items():
        if weight.ndim == 2 and name != "lm_head.weight":  # which is tied
            tensor = stored[names.get_name(name, [".weight"])]
            assert tensor.tensor_type.name == ("Q4_0" if "_proj" in name else "Q8_0")
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert sorted(values.tolist()) == sorted(weight.tolist())  # the converter reorders the rows of q and k


def test_a_type_that_searches_gets_an_importance_matrix_of_the_training_rows(project):
    project.run("train", *LEARN, "trainer.max_steps=1")
    file = Path(export("run", format="gguf", quantize="iq4_nl", check=False)["file"]).read_bytes()
    assert b"quantize.imatrix.dataset" in file and str(project.folder).encode() not in file
    (project.folder / "rows.jsonl").unlink()
    said = ftcli("export", "run", "--format=gguf", "--quantize=iq2_xs", "--overwrite", status=2).stderr
    assert "needs an importance matrix" in said and "rows.jsonl" in said


def test_what_llama_cpp_lacks_is_said_and_leaves_nothing(project, llama_folder):
    project.run("train", f"base_model={llama_folder}", "trainer.max_steps=1")
    assert "Did you mean q4_k_m?" in ftcli("export", "run", "--format", "gguf", "--quantize", "q4km", status=2).stderr
    assert "pre-tokenizer was not recognized" in ftcli("export", "run", "--format", "gguf", status=1).stderr

    save_model(tiny_model("opt"), project.folder / "opt")
    project.run("train", "base_model=opt", "trainer.max_steps=1", "--overwrite")
    assert "no converter for OPTForCausalLM" in ftcli("export", "run", "--format", "gguf", status=2).stderr
    assert not list(project.output.glob("*export*"))


def test_a_decoder_that_embeds_gives_the_runs_vectors_in_llama_server(project):
    project.write_rows(QUERIES)
    project.run("train", "data={train: rows.jsonl}", "trainer.type=embed", "optimizer.learning_rate=3e-3")
    result = export("run", format="gguf")
    assert_proven(result, "llama-server")
    assert result["proofs"][0]["difference"] < 1e-3
