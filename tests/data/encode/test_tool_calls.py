"""Malformed calls are never run, and a conversation goes on in that template's own tokens."""

import copy

import pytest
from reading import BYTES, interpret, merger

from ftcli.data.encode.chat_template import CHATML_TOOLS
from ftcli.data.encode.next_turn import next_turn
from tests.data.encode.test_round_trip import FIRST
from tests.data.encode.test_templates import CALLED, TOOLS, setting, stock


def merger_of(name):
    template, tokenizer, stops, _ = setting(name)
    return merger(tokenizer, template, stops=tokenizer.convert_tokens_to_ids(stops))


@pytest.mark.parametrize("is_described", [False, True])
def test_what_cannot_be_run_or_logged_is_malformed_whether_or_not_the_tokenizer_describes_replies(is_described):
    from trl.chat_template_utils import qwen3_template

    template, tokenizer, stops, _ = setting("qwen2_5")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template, tokenizer.response_template = template, qwen3_template if is_described else None
    one = merger(tokenizer, template, stops=tokenizer.convert_tokens_to_ids(stops))

    def read(*arguments):
        text = "\n".join(f'<tool_call>\n{{"name": "look_up"{given}}}\n</tool_call>' for given in arguments)
        reply = one.renderer.replies.read("<|im_start|>assistant\n", text)
        return list(reply.calls), reply.is_malformed

    good = ', "arguments": {"n": 1}'
    assert bool(one.renderer.replies.response_template) == is_described
    assert read(good) == (
        [("look_up", {"n": 1})],
        False,
    )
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
