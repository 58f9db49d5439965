"""Rewards, metrics and conversations tell a reply's answer from its reasoning, in each model's own format."""

import json

import pytest
from conftest import ON_TRAINING_ROWS, ftcli
from reading import merger
from toys import CHATML, save_model, tiny_model, toy_tokenizer
from trl.chat_template_utils import qwen3_5_template, qwen3_template

from ftcli import chat, generate
from ftcli.data.encode.rendering import Chat
from ftcli.generation.turns import TurnReader
from ftcli.recipe.trainers import Grpo
from ftcli.rewards.pool import RewardInput, RewardPool, computed_rewards
from tests.data.encode.test_templates import A1, CALLED, TOOLS, U1, setting

OPENS_THINKING = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
REASONERS = "qwen3 qwen3_5_think deepseek_r1_distill_v2 glm4_7 gptoss nemotron_3_nano olmo3_think mistral_large_4"


def renderer_of(name):
    template, tokenizer, stops, thinking = setting(name)
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    return merger(tokenizer, template, stops=stop_ids, chat_template_args=thinking).renderer


def as_sampled(renderer, *messages, tools=None):
    """The prompt, and what a model would draw for the last message, without its stop token."""
    turn = renderer.turn(Chat(list(messages), tools))
    return turn.prompt, turn.answer.removesuffix(renderer.tokens.spelling(turn.stop_id))


@pytest.mark.parametrize("name", REASONERS.split())
def test_what_a_template_writes_is_split_back_and_a_cut_thought_has_no_answer(name):
    renderer = renderer_of(name)
    prompt, text = as_sampled(renderer, U1, A1 | {"reasoning_content": "R1"})
    assert renderer.replies.read(prompt, text)[:3] == ("R1", "A1", "")
    assert renderer.replies.read(prompt, text[: text.index("R1") + 2])[:2] == ("R1", None)


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("gemma4_v5", "<|channel>thought\nR1\n<channel|>A1", ("R1", "A1", "")),
        ("gemma4_v5", "<|channel>thought\nR1", ("R1", None, "")),
        ("gemma4_v5", "A1", ("", "A1", "")),
        ("gptoss", "<|channel|>final<|message|>A1", ("", "A1", "")),
        ("qwen3", "<think>R1</think>A1<tool_call>{}</tool_call>", ("R1", "A1", "<tool_call>{}</tool_call>")),
        ("llama3_1", "<think>R1</think> A1", ("R1", "A1", "")),  # taught by the data, and not by the template
        ("llama3_1", " A1 ", ("", " A1 ", "")),
    ],
)
def test_channels_and_calls(name, text, parts):
    renderer = renderer_of(name)
    assert renderer.replies.read(as_sampled(renderer, U1, A1)[0], text)[:3] == parts


def test_a_tokenizers_own_response_template_is_used():
    template, tokenizer = setting("qwen3")[0], toy_tokenizer(template=setting("qwen3")[0])
    tokenizer.response_template = qwen3_template
    replies = merger(tokenizer, template).renderer.replies
    text = '<think>\nR1\n</think>\n\n<tool_call>\n{"name":"f",  "arguments":{}}\n</tool_call>'
    reply = replies.read("<|im_start|>assistant\n", text)
    assert (reply.reasoning, reply.answer, reply.call_text) == ("R1", "", '[{"name": "f", "arguments": {}}]')
    assert replies.read("<|im_start|>assistant\n", "<think>\nR1").answer is None


def test_a_response_template_that_misreads_is_not_used():
    template, tokenizer = setting("qwen3_6")[0], toy_tokenizer(template=setting("qwen3_6")[0])
    tokenizer.response_template = qwen3_5_template  # which strips an argument's indentation
    replies = merger(tokenizer, template).renderer.replies
    assert replies.response_template is None and replies.reads_calls


def test_gemma_4_closes_the_thought_that_its_prompt_opens_after_a_tool_result():
    call = {"id": "a", "type": "function", "function": {"name": "lookup", "arguments": {"city": "A0"}}}
    calling, result = {"role": "assistant", "content": "", "tool_calls": [call]}, CALLED[2] | {"name": "lookup"}
    prompt, text = as_sampled(renderer_of("gemma4_v5"), U1, calling, result, A1, tools=TOOLS)
    assert prompt.endswith("<|channel>thought\n") and text == "<channel|>A1"


@pytest.mark.parametrize("opened_by", ["the model", "the template"])
def test_built_in_rewards_judge_the_answer_and_a_function_gets_the_whole_text(tmp_path, opened_by):
    (tmp_path / "own.py").write_text("def size(completions, **_):\n    return [len(text) for text in completions]")
    own = {"type": "python", "function": f"{tmp_path}/own.py:size"}
    rewards = [*({"type": name} for name in ("math", "exact_match", "json")), own]
    rewards.append({"type": "regex", "pattern": "^<think>"})
    expected = {  # by what follows the opening tag: math, exact_match and json
        "maybe \\boxed{7}": [0, 0, 0],
        "\\boxed{7}</think>I do not know": [0, 0, 0],
        "8?</think>\n\n7": [1, 1, 0],
        '[]</think>{"a": "b"}': [0, 0, 1],
    }
    by_template = opened_by == "the template"
    renderer = merger(template=OPENS_THINKING if by_template else CHATML).renderer
    prompt = as_sampled(renderer, U1, A1)[0]
    texts = [text if by_template else f"<think>{text}" for text in expected]
    entries = [RewardInput("", [U1], False, "7", {}, text, [1], renderer.replies.read(prompt, text)) for text in texts]
    options = Grpo.model_validate({"type": "grpo", "rewards": rewards})
    with RewardPool(computed_rewards(options), 1, 1, renderer.replies) as pool:
        values = pool.score(entries, 0).values
    assert list(map(list, zip(values["math"], values["exact_match"], values["json"], strict=True))) == [
        *expected.values()
    ]
    assert values["regex"] == [1] * 4 and values["size"] == list(map(len, texts))


def test_evaluate_generate_and_chat_all_split_by_the_models_channels(project, monkeypatch):
    project.recipe["base_model"] = str(save_model(tiny_model(), project.folder / "base", setting("gptoss")[1]))
    (project.folder / "chat.jinja").write_text(setting("gptoss")[0])
    project.write_rows([{"text": "Q", "category": "one"}, {"text": "R", "category": "two"}])
    project.run("train", "preprocessing.chat_template=chat.jinja", "trainer.max_steps=1", *ON_TRAINING_ROWS)
    said = "<|channel|>analysis<|message|>two?<|end|><|start|>assistant<|channel|>final<|message|>one"
    monkeypatch.setattr(TurnReader, "text_of", lambda *_: said)

    metrics = json.loads(ftcli("evaluate", "run", "--max-new-tokens", 1, "--json").stdout)["metrics"]
    assert metrics["exact_match"]["tuned"]["value"] == 0.5
    answers = generate("run", ["a", "b"], sampling={"max_new_tokens": 1})
    assert [(a["generated"], a["generated_reasoning"], a["generated_answer"]) for a in answers] == [
        (said, "two?", "one")
    ] * 2
    conversation = chat("run", sampling={"max_new_tokens": 1})
    conversation.say("a")
    earlier = conversation._answerer.history[-1]
    assert (earlier.content, earlier.reasoning) == ("one", "two?")
