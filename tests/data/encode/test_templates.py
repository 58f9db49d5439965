"""Every chat template that the installed trl package ships, on every kind of conversation.

No model comes with them, so each gets a byte-level tokenizer whose special tokens are the markers that it spells out.
Run this file with python to count the outcomes.
"""

import re
import sys
from collections import Counter
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from reading import interpret, merger, texts
from toys import toy_tokenizer

from ftcli.data.records import DataError

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
OTHER_FOLDER = Path(sys.prefix, "llama.cpp/models/templates")
OTHER_NAMES = sorted(f"llama.cpp/{path.stem}" for path in OTHER_FOLDER.glob("*.jinja"))
BAR = "\uff5c"
MARKERS = rf"<[|{BAR}][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|assistant|tool_call)>|\[/?[A-Z_]{{4,}}\]"
# What these models list as stops in their generation configs, where a template has the token.
STOPS = (
    f"</s> <|im_end|> <|eot_id|> <|end|> <end_of_turn> <turn|> <|tool_response> <|END_OF_TURN_TOKEN|> <|eot|> "
    f"<{BAR}end▁of▁sentence{BAR}> <end_of_utterance> </assistant> <|content_model_end_sampling|>"
).split()
STOPS += ["[e~[", "<seed:eos>", "<SPECIAL_12>", "<sep>", "<|end_of_msg|>", "<|eom_id|>", "<|calls|>"]
OWN_STOPS = {"gptoss": ["<|return|>", "<|call|>"], "glm": ["</s>", "<|user|>", "<|observation|>"]}
OWN_STOPS |= dict.fromkeys(("llama.cpp/openai", "llama.cpp/llm-jp"), OWN_STOPS["gptoss"])
OWN_STOPS["llama.cpp/GLM"] = OWN_STOPS["glm"]
OWN_STOPS["llama.cpp/Kimi-K3"] = ["<|end_of_msg|>"]


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def call(value):
    function = {"name": "lookup", "arguments": f'{{"city": "{value}"}}'}
    return {"id": "abcdefghi", "type": "function", "function": function}


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "x"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "D1", "parameters": PARAMETERS}}]
U1, U2, A1, A2 = message("user", "U1"), message("user", "U2"), message("assistant", "A1"), message("assistant", "A2")
CALLED = [U1, message("assistant", None, tool_calls=[call("A0")]), message("tool", "T1", tool_call_id="abcdefghi"), A1]
# Each with the words that every answer must train, in order. R is reasoning, and the other letters are roles.
CASES = {
    "single": ({"messages": [U1, A1]}, ["A1"]),
    "multi": ({"messages": [U1, A1, U2, A2]}, ["A1", "A2"]),
    "system": ({"messages": [message("system", "S1"), U1, A1, U2, A2]}, ["A1", "A2"]),
    "reasoning": ({"messages": [U1, A1 | {"reasoning": "R1"}, U2, A2 | {"reasoning": "R2"}]}, ["R1 A1", "R2 A2"]),
    "tools": ({"messages": [*CALLED, U2, A2], "tools": TOOLS}, ["A0", "A1", "A2"]),
}


@cache
def setting(name):
    folder = OTHER_FOLDER if name in OTHER_NAMES else FOLDER
    template, tokenizer = (folder / f"{name.rpartition('/')[2]}.jinja").read_text(), toy_tokenizer()
    markers = {*re.findall(MARKERS, template), *(stop for stop in STOPS if stop in template)}
    tokenizer.add_tokens(sorted(markers), special_tokens=True)
    stops = next((stops for family, stops in OWN_STOPS.items() if name.startswith(family)), STOPS)
    stops = [stop for stop in stops if stop in tokenizer.get_added_vocab()]
    thinking = {switch: True for switch in ("enable_thinking", "thinking") if re.search(rf"\b{switch}\b", template)}
    return template, tokenizer, stops, thinking


def stock(name, row, args, opened=False):
    """What transformers makes of the row, in each form that a template may want, or nothing if it refuses them all."""
    template, tokenizer, _, _ = setting(name)
    found = []
    for as_parts, arguments in ((False, {"city": "A0"}), (False, '{"city": "A0"}'), (True, {"city": "A0"})):
        messages = []
        for one in row["messages"]:
            content = one["content"] or ""
            one = one | {"content": [{"type": "text", "text": content}] if as_parts else content}
            if "tool_calls" in one:
                one["tool_calls"] = [call("A0") | {"function": {"name": "lookup", "arguments": arguments}}]
            messages.append(one | ({"name": "lookup"} if one["role"] == "tool" else {}))
        options = {"chat_template": template, "tokenize": False, "add_generation_prompt": opened} | args
        with suppress(Exception):
            found.append(tokenizer.apply_chat_template(messages, row.get("tools"), **options))
    return found


def outcome(name, case):
    template, tokenizer, stops, thinking = setting(name)
    (row, expected), args = CASES[case], thinking if case == "reasoning" else {}
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    try:
        merged = merger(tokenizer, template, stops=stop_ids, chat_template_args=args).merge(interpret(row))
    except DataError as error:
        words = set(re.findall(r"\b[SUATD]\d\b", str(row)))
        renderings = stock(name, row, args)
        assert not any(all(word in text for word in words) for text in renderings), error
        return "refused" if not renderings else "cannot express"
    spans = []
    for sequence in merged.examples[0].sequences:
        ids, weights = sequence.ids.tolist(), [*sequence.weights.tolist(), 0]
        starts = [i for i in range(1, len(ids)) if weights[i] > weights[i - 1]]
        spans += [(tokenizer.decode(ids[:i]), ids[i : weights.index(0, i)]) for i in starts]
    if merged.warning:
        assert not any("R2" in text for text in stock(name, row, args))
        expected = [words[-2:] for words in expected]
    assert [" ".join(re.findall(r"(?<![A-Z])[SUATDR]\d", tokenizer.decode(ids))) for _, ids in spans] == expected
    answers = [i for i, one in enumerate(row["messages"]) if one["role"] == "assistant"]
    for index, (context, ids) in zip(answers, spans, strict=True):
        assert context in stock(name, row | {"messages": row["messages"][:index]}, args, opened=True)
        assert ids[-1] in stop_ids and not set(ids[:-1]) & set(stop_ids), tokenizer.decode(ids)
        answer = tokenizer.decode(ids)
        assert not re.search(r"(?<!to=)\b(user|system)\b(?!\|>$)", answer), answer
        assert context.rstrip().endswith("<think>") + answer.count("<think>") == answer.count("</think>"), answer
    return "reasoning reported" if merged.warning else "trained"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_after(40)
def test_the_mask_covers_the_assistant_and_nothing_else(name):
    outcomes = {case: outcome(name, case) for case in CASES}
    assert outcomes["single"] == outcomes["multi"] == "trained"


def trained(name, *messages, **args):
    template, tokenizer, stops, _ = setting(name)
    made = merger(tokenizer, template, stops=tokenizer.convert_tokens_to_ids(stops), chat_template_args=args)
    merged = made.merge(interpret({"messages": list(messages)}))
    return [text for _, text in texts(merged, tokenizer)], merged.warning


def test_a_call_ends_with_the_stop_token_for_calls():
    (text,) = trained("gptoss", U1, CALLED[1] | {"reasoning": "R1"}, *CALLED[2:])[0]
    assert text.startswith("<|channel|>analysis<|message|>R1<|end|>")
    assert text.endswith('{"city": "A0"}<|call|><|channel|>final<|message|>A1<|return|>')
    first, second = trained("glm4_7", *CALLED)[0]
    assert first.endswith("</tool_call><|observation|>") and second == "</think>A1<|user|>"


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "deepseek_r1_distill_v2", "olmo3_think"]
)
def test_reasoning_in_the_content_is_trained_like_reasoning_in_its_field(name):
    inline = trained(name, U1, message("assistant", "<think>\nR1\n</think>\n\nA1"))
    assert inline == trained(name, U1, A1 | {"reasoning_content": "R1"})
    assert "R1\n</think>\n\nA1" in inline[0][0]


def test_with_thinking_off_the_empty_block_is_context_and_reasoning_is_reported():
    assert trained("qwen3", U1, A1, enable_thinking=False) == (["A1<|im_end|>"], "")
    answers, warning = trained("qwen3", U1, A1 | {"reasoning": "R1"}, enable_thinking=False)
    assert answers == ["A1<|im_end|>"] and "chat_template_args" in warning


if __name__ == "__main__":
    for case in CASES:
        print(len(NAMES), case, dict(Counter(outcome(name, case) for name in NAMES)))
