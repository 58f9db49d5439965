"""Calls are read back as each chat template writes them, and a conversation goes on in that template's own tokens."""

import copy

import pytest
from ftcli.data.encode.call_format import call_format
from reading import BYTES, interpret, merger

from ftcli.data.encode.chat_template import CHATML_TOOLS
from ftcli.data.encode.next_turn import next_turn
from ftcli.data.encode.tokens import UnfitError
from ftcli.errors import InputError
from tests.data.encode.test_templates import CALLED, NAMES, TOOLS, U1, message, setting, stock

ARGUMENTS = {"city": 'Os, lo: "x"\nnext', "code": "007", "n": 3, "on": True, "tags": ["a", "b"], "o": {"a": [2]}}
TYPES = dict(zip(ARGUMENTS, ["string", "string", "integer", "boolean", "array", "object"], strict=True))
PROPERTIES = {key: {"type": kind, "description": "x"} for key, kind in TYPES.items()}
SCHEMAS = [
    {
        "type": "function",
        "function": {"name": name, "description": "D", "parameters": {"type": "object", "properties": PROPERTIES}},
    }
    for name in ("look_up", "other")
]
FIRST = ["qwen3", "qwen3_5_think", "gemma4", "mistral_large_4", "gptoss", "llama3_1", "lfm2_v2", "glm5"]


def merger_of(name):
    template, tokenizer, stops, _ = setting(name)
    return merger(tokenizer, template, stops=tokenizer.convert_tokens_to_ids(stops))


def written(one, calls):
    made = [{"id": "abcdefghi", "function": {"name": name, "arguments": given}} for name, given in calls]
    row = interpret({"messages": [U1, message("assistant", None, tool_calls=made)], "tools": SCHEMAS})
    turn = one.last_turn(row, row.messages)
    return one.renderer.replies.read(one.tokens.decode(turn.prompt), one.tokens.decode(turn.answer[:-1]))


@pytest.mark.parametrize("name", FIRST + [name for name in NAMES if name not in FIRST and "training" not in name])
@pytest.mark.slow_after(len(FIRST))
def test_calls_are_read_back_or_the_template_is_refused(name):
    one = merger_of(name)
    chat = one.renderer.chat
    if not (chat.keeps_tools and chat.keeps_calls and chat.keeps_results):
        with pytest.raises(InputError, match="cannot express tools"):
            call_format(one.renderer, one.tokens)
        return
    found = call_format(one.renderer, one.tokens)
    calls = [("look_up", ARGUMENTS), ("other", {})]
    try:
        reply = written(one, calls)
    except UnfitError:  # it takes one call in a turn
        reply = written(one, calls := calls[:1])
    assert found.read(reply, SCHEMAS).calls == calls
    assert found.read(one.renderer.replies.read("", "It is (so): here."), SCHEMAS) == ("It is (so): here.", [], False)
    if opener := one.renderer.replies.call_opener:
        broken = reply._replace(calls=reply.calls[: reply.calls.index("007")])
        assert found.read(broken, SCHEMAS)[1:] == found.read(reply._replace(calls=opener), SCHEMAS)[1:] == ([], True)


@pytest.mark.parametrize("is_described", [False, True])
def test_what_cannot_be_run_or_logged_is_malformed_whether_or_not_the_tokenizer_describes_replies(is_described):
    from trl.chat_template_utils import qwen3_template

    template, tokenizer, stops, _ = setting("qwen2_5")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template, tokenizer.response_template = template, qwen3_template if is_described else None
    one = merger(tokenizer, template, stops=tokenizer.convert_tokens_to_ids(stops))
    found = call_format(one.renderer, one.tokens)

    def read(*arguments):
        text = "\n".join(f'<tool_call>\n{{"name": "look_up"{given}}}\n</tool_call>' for given in arguments)
        return found.read(one.renderer.replies.read("<|im_start|>assistant\n", text), SCHEMAS)[1:]

    good = ', "arguments": {"n": 1}'
    assert bool(one.renderer.replies.tokenizer) == is_described and read(good) == ([("look_up", {"n": 1})], False)
    for value in ('{"n": NaN}', '{"n": 1e999}', '{"city": "\\ud83d"}', '"zz"', "[1]", "{", None):
        bad = f', "arguments": {value}' * bool(value)
        assert read(bad) == read(good, bad) == ([], True), value


@pytest.mark.parametrize("name", FIRST)
def test_the_next_prompt_is_the_one_that_transformers_builds(name):
    one = merger_of(name)
    row = interpret({"messages": CALLED, "tools": TOOLS})
    turn = one.last_turn(row, row.messages[:2])
    ids, continues = next_turn(one, row._replace(messages=row.messages[:2]), row.messages[2:3], turn.answer[-1])
    prompt = [*turn.prompt, *turn.answer, *ids] if continues else ids
    assert one.tokens.decode(prompt) in stock(name, {"messages": CALLED[:3], "tools": TOOLS}, {}, opened=True)


def test_a_special_token_in_a_result_stays_text_and_another_stop_token_starts_a_new_sequence():
    one = merger(template=CHATML_TOOLS.read_text())
    row = interpret({"messages": [*CALLED[:2], CALLED[2] | {"content": "a<|im_end|>b"}, CALLED[3]], "tools": TOOLS})
    chat, end = row._replace(messages=row.messages[:2]), BYTES.convert_tokens_to_ids("<|im_end|>")
    ids, continues = next_turn(one, chat, row.messages[2:3], end)
    assert continues and ids.count(end) == 1 and BYTES.decode(ids).count("<|im_end|>") == 2
    assert not next_turn(one, chat, row.messages[2:3], BYTES.eos_token_id).continues
