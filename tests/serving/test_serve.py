"""The chat server, through the real openai package: on scripted samples, and as `ftcli serve`."""

import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import agents
import openai
import pytest
import requests
import torch
from conftest import ftcli
from toys import END, tiny_model

from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.merging import Merger
from ftcli.data.encode.tokens import Tokens
from ftcli.generation.episodes import Episodes
from ftcli.generation.server.app import ChatServer
from ftcli.generation.server.calls import CallQueue
from ftcli.generation.server.responder import Drawing, Responder
from ftcli.generation.types import Sample, SamplingParams
from ftcli.recipe.data import Preprocessing
from ftcli.recipe.sampling import Sampling

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": agents.SCHEMA}]
LONG = "A long answer, with é and 漢字, so that some of it is streamed before its end."


@pytest.fixture
def served():
    """A server whose model says `served.text`, a character at a time."""
    tokens = Tokens(agents.TOKENIZER)
    merger = Merger(tokens, ChatRenderer(tokens, agents.TEMPLATES["keeps"], [END]), Preprocessing(), None)
    params, calls = SamplingParams(Sampling(max_new_tokens=300), [END]), CallQueue()
    responder = Responder(merger, params, 2000, lambda call, ids: Drawing(params.sampling, (call.index,)), exchanges=[])
    state = SimpleNamespace(text="", prompts=[], exchanges=responder.exchanges, pause=0, drawn=0)

    def draw(prompt):
        sample, (own,) = Sample(), prompt.overrides
        state.prompts.append(prompt.ids.tolist())
        for token in agents.spelt(state.text)[: prompt.max_tokens]:
            time.sleep(state.pause)
            state.drawn += 1
            sample.ids.append(token)
            sample.stopped = token == END or own.stops_after(sample)
            own.on_token(sample)
            if sample.stopped:
                break
        return sample

    def run():
        episodes = Episodes([[calls.answer_all(responder.answer)]])
        while episodes:
            episodes.poll(None)
            while episodes.asking:
                number, prompt = next(iter(episodes.asking.items()))
                episodes.answer(number, draw(prompt))

    with closing(ChatServer("tiny")) as server:
        server.open(None, calls)
        threading.Thread(target=run, daemon=True).start()
        state.url, state.client = server.url, openai.OpenAI(base_url=server.url, api_key="any", max_retries=0)
        yield state


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (LONG, {}, (LONG, None, [], "stop")),
        (LONG, {"stop": ["before", "streamed be"]}, (LONG.partition("streamed")[0], None, [], "stop")),
        (LONG, {"max_tokens": 6}, ("A long", None, [], "length")),
        (f"<think>{LONG}</think>{LONG}", {}, (LONG, LONG, [], "stop")),
        (f"{LONG}\n{agents.call(3)}\n{agents.call(4)}", {"tools": TOOLS}, (LONG, None, [3, 4], "tool_calls")),
        (
            f"{agents.call(3)}\n{agents.call(4)}",
            {"tools": TOOLS, "parallel_tool_calls": False},
            ("", None, [3], "tool_calls"),
        ),
        (
            agents.call(3).removeprefix("<tool_call>"),
            {"tools": TOOLS, "tool_choice": "required"},
            ("", None, [3], "tool_calls"),
        ),
        (agents.call("{"), {"tools": TOOLS}, (agents.call("{"), None, [], "stop")),
        (agents.call(3), {}, (agents.call(3), None, [], "stop")),
    ],
)
def test_an_answer_is_the_same_whole_and_streamed(served, text, options, expected):
    served.text = text
    whole = served.client.chat.completions.create(model="x", messages=HI, n=2, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    chunks = list(
        served.client.chat.completions.create(model="x", messages=HI, n=2, stream=True, stream_options=usage, **options)
    )
    for chunk in chunks:
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    for choice in (*whole.choices, *streamed.choices):
        message = choice.message
        calls = [json.loads(call.function.arguments)["i"] for call in message.tool_calls or ()]
        assert (
            message.content or "",
            getattr(message, "reasoning_content", None),
            calls,
            choice.finish_reason,
        ) == expected
    assert whole.usage == streamed.usage and whole.usage.prompt_tokens == len(served.prompts[0])
    assert len(chunks) > 20 or not expected[0].startswith("A long answer")


def test_a_conversation_goes_on_from_the_tokens_that_were_drawn_unless_its_history_is_rewritten(served):
    def prompt_after(*messages):
        served.client.chat.completions.create(model="x", messages=messages, tools=TOOLS)
        return served.prompts[-1]

    served.text = agents.call(0).replace(": 0", ":0")  # not as the template would space it
    answer = served.client.chat.completions.create(model="x", messages=HI, tools=TOOLS).choices[0].message
    drawn = served.prompts[0] + agents.spelt(served.text)
    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "<|im_end|>"}
    for content in ("one", "another branch"):
        prompt = prompt_after(*HI, answer, result | {"content": content})
        assert prompt[: len(drawn)] == drawn and content in agents.TOKENIZER.decode(prompt[len(drawn) :])
    assert prompt_after(*HI, answer, result).count(END) == prompt.count(END)

    edited = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "at", "arguments": {"i": 7}}}]}
    chat = [*HI, edited, {"role": "tool", "content": "one"}]
    text = agents.TOKENIZER.apply_chat_template(
        chat, TOOLS, chat_template=agents.TEMPLATES["keeps"], tokenize=False, add_generation_prompt=True
    )
    assert agents.TOKENIZER.decode(prompt_after(*chat)).removeprefix("<s>") == text.removeprefix("<s>")


@pytest.mark.parametrize(
    "text",
    [
        '[{"type": "image_url", "image_url": {"url": "a.png"}}]',
        '[{"type": "text", "text": "a"}]',
        "#N/A",
        "",
        "<image>",
    ],
)
def test_text_reaches_the_model_as_it_was_sent(served, text):
    calling = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "a", "function": {"name": "at", "arguments": "{}"}}],
    }
    messages = [{"role": "user", "content": text}, calling, {"role": "tool", "tool_call_id": "a", "content": text}]
    served.client.chat.completions.create(model="x", messages=messages, tools=TOOLS)
    prompt = agents.TOKENIZER.decode(served.prompts[-1])
    assert f"user\n{text}<|im_end|>" in prompt and f"<tool_response>\n{text}\n</" in prompt


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("{", "Invalid JSON"),
        ({}, "messages: Field required"),
        ({"messages": [{"role": "boss", "content": "x"}]}, "has the role boss"),
        ({"messages": [*HI, {"role": "assistant", "content": "x"}]}, "The last message must be"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            "Images are not",
        ),
        ({"messages": HI, "temperature": -1}, "temperature: Input should be"),
        ({"messages": HI, "frequency_penalty": 1, "presence_penalty": 0}, "frequency_penalty is not supported"),
        ({"messages": HI, "response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"messages": HI, "reasoning_effort": "low"}, "does not take reasoning_effort"),
        ({"messages": HI, "tools": [{"type": "function"}]}, "is not a tool with a name"),
        ({"messages": HI, "tool_choice": "required", "stream": True}, "not among tools"),
    ],
)
def test_a_request_that_cannot_be_followed_is_refused_in_the_apis_form(served, body, words):
    answer = requests.post(f"{served.url}/chat/completions", body if isinstance(body, str) else json.dumps(body))
    assert answer.status_code == 400 and words in answer.json()["error"]["message"]
    assert served.client.chat.completions.create(model="x", messages=HI).choices[0].finish_reason == "stop"


def test_without_a_key_only_this_machine_is_served(served, llama_folder):
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    for headers in ({"Host": "page.example"}, {"Origin": "https://page.example"}):
        assert requests.get(f"{served.url}/models", headers=headers).status_code == 403
    assert requests.post(f"{served.url}/responses").json()["error"]["code"] == "unknown_url"
    assert "there is no key" in ftcli("serve", llama_folder, "--host", "0.0.0.0", status=2).stderr


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_nobody_waits_for_is_stopped_and_not_recorded(served, stream):
    served.text, served.pause = LONG * 3, 0.02
    if stream:
        served.client.chat.completions.create(model="x", messages=HI, stream=True).close()
    else:
        with pytest.raises(openai.APITimeoutError):
            served.client.chat.completions.create(model="x", messages=HI, timeout=0.3)
    served.client.chat.completions.create(model="x", messages=HI, max_tokens=1)
    assert len(served.exchanges) == 1 and served.drawn < len(served.text)


@pytest.mark.slow
def test_serve_answers_many_clients_as_the_stock_model_would_each_alone(project, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    model, folder = tiny_model(), project.save()
    command = [
        sys.executable,
        "-m",
        "ftcli",
        "serve",
        folder,
        "--port",
        "0",
        "--api-key-variable",
        "KEY",
        "--system",
        "Hello",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = openai.OpenAI(base_url=process.stdout.readline().split()[-1], api_key="secret")

            def ask(number):
                time.sleep(number / 100)
                options = {"temperature": 0} if number % 2 else {"temperature": 1.5, "seed": number, "top_p": 0.9}
                messages = [{"role": "user", "content": "parcel " * (1 + 7 * number % 30)}]
                completion = client.chat.completions.create(
                    model="x", messages=messages, max_tokens=20 + 5 * number, **options
                )
                return messages, completion.choices[0].message.content

            with ThreadPoolExecutor(16) as pool:
                answers = list(pool.map(ask, range(16)))
            assert [ask(number) for number in (0, 2, 8)] == [answers[number] for number in (0, 2, 8)]
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    for number, (messages, answer) in list(enumerate(answers))[1::2]:
        chat = [{"role": "system", "content": "Hello"}, *messages]
        ids = agents.TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        drawn = model.generate(torch.tensor([ids]), max_new_tokens=20 + 5 * number, do_sample=False)[
            0, len(ids) :
        ].tolist()
        known = [token for token in drawn[: -1 if drawn[-1] in (1, END) else None] if token < len(agents.TOKENIZER)]
        assert answer == agents.TOKENIZER.decode(known).lstrip()


@pytest.mark.slow
def test_with_a_baked_prompt_a_bare_text_gets_the_answer_that_generate_gives(project):
    project.recipe["data"] |= {"prompt": "Sort this: {text}", "system": "Be brief."}
    project.run("train", "trainer.max_steps=1")
    expected = json.loads(ftcli("generate", project.output, "parcel", "--max-new-tokens", 12, "--json").stdout)
    command = [sys.executable, "-m", "ftcli", "serve", project.output, "--port", "0", "--bake-prompt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = openai.OpenAI(base_url=process.stdout.readline().split()[-1], api_key="any")
            messages = [{"role": "user", "content": "parcel"}]
            completion = client.chat.completions.create(model="x", messages=messages, max_tokens=12, temperature=0)
        finally:
            process.send_signal(signal.SIGINT)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sort this: parcel"}]
    ids = agents.TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert completion.usage.prompt_tokens == len(ids)
    assert completion.choices[0].message.content == expected["answers"][0]["generated"].lstrip()
