"""No key of a message, a part or a call is ignored in silence, and each result follows its call."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import interpret, merge, texts
from toys import CHATML

from ftcli.data.encode.chat_template import CHATML_TOOLS
from ftcli.data.records import DataError
from ftcli.recipe.data import Task
from tests.data.formats.test_formats import ANSWERED, ASKED, message

WITH_TOOLS = CHATML_TOOLS.read_text()
FIND = {"name": "find", "arguments": {"city": "Oslo"}}
MASKS = {"weight": 0, "loss": False, "train": False, "loss_mask": 0, "trainable": False, "loss_weight": 0.0}
MASKS |= {"step_loss_mask": 0, "training": False, "loss_scale": 0, "masked": True}


def trained(*messages, template=WITH_TOOLS, **options):
    return texts(merge({"messages": list(messages)}, template=template, **options))[0][1]


@pytest.mark.parametrize("key", MASKS)
def test_a_mask_holds_under_any_name_and_beside_any_weight(key):
    masked = message("assistant", "wrong", weight=2) | {key: MASKS[key]}
    assert trained(ASKED | {key: MASKS[key]}, masked, ASKED, ANSWERED) == "a<|im_end|>"
    with pytest.raises(DataError, match="train_on is everything"):
        trained(ASKED | {key: MASKS[key]}, ANSWERED, train_on="everything")


@pytest.mark.parametrize(
    ("answer", "key"),
    [
        (ANSWERED | {"supervise": False}, "supervise"),
        (ANSWERED | {"mask": 0}, "mask"),
        (ANSWERED | {"metadata": {"loss_mask": 0}}, "metadata"),
        (ANSWERED | {"thought": True}, "thought"),
        (message("assistant", [{"text": "a", "train": False}]), "content.train"),
        (ANSWERED | {"train_detail": [{"begin_offset": 0, "train": False}]}, "train_detail"),
        (ANSWERED | {"channel": "analysis"}, "channel"),
        (ANSWERED | {"type": "reasoning"}, "type"),
        (ANSWERED | {"refusal": "No."}, "refusal"),
        (ANSWERED | {"tools": [FIND]}, "tools"),
        (ANSWERED | {"function": "find"}, "function"),  # a word of the template, but not of its messages
        (message("assistant", [{"type": "text", "text": "a", "train": False}]), "content.train"),
        (ANSWERED | {"tool_calls": [FIND | {"weight": 0}]}, "tool_calls.weight"),
        (ANSWERED | {"tool_calls": [{"function": {"name": "f", "kwargs": {"a": 1}}}]}, "tool_calls.function.kwargs"),
    ],
)
def test_any_other_key_is_refused_by_name_unless_the_recipe_leaves_it_out(answer, key):
    with pytest.raises(DataError, match=rf"rows\.jsonl:7: has {key} in a message"):
        trained(ASKED, answer)
    for ignored in ([key.rpartition(".")[2]], "all"):
        assert trained(ASKED, answer, ignore_message_keys=ignored).startswith("a")


def test_bookkeeping_and_empty_keys_change_nothing():
    logged = {"id": "m1", "createdAt": 5, "type": "message", "refusal": None, "annotations": [], "metadata": {"a": 1}}
    logged |= {"provider_specific_fields": {"refusal": None}, "function_call": {"name": None}}
    assert texts(merge({"prompt": "q", "completion": ANSWERED | logged}))[0][1] == "a<|im_end|>"
    assert trained(ASKED | {"turn_identifier": 3, "toxic": False}, ANSWERED | logged) == "a<|im_end|>"


def test_a_weight_on_the_users_message_is_refused_or_left_out_and_an_answers_mask_still_holds():
    messages = ASKED | {"loss_mask": 1}, message("assistant", "wrong", loss_mask=0), ASKED, ANSWERED
    with pytest.raises(DataError, match="has loss_mask in a message of the user's"):
        trained(*messages)
    assert trained(*messages, ignore_message_keys=["loss_mask"]) == "a<|im_end|>"


def test_a_key_is_also_refused_in_a_pair():
    pair = {"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [message("assistant", "b", skip=True)]}
    with pytest.raises(DataError, match="has skip"):
        merge(pair, template=CHATML, task=Task.PAIRS)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (ANSWERED | {"reasoning": "x", "thinking": "y"}, "both reasoning and thinking"),
        (ANSWERED | {"value": "b"}, "both content and value"),
        (ANSWERED | {"loss_mask": [0, 1]}, "loss_mask"),
        (message("assistant", [{"type": "file", "file": "a.pdf"}]), "type file"),
        (message("assistant", [{"toolUse": FIND}]), "type toolUse"),
        ({"from": "function_call", "value": "find(city=Oslo)"}, "not valid JSON"),
    ],
)
def test_keys_that_disagree_or_cannot_be_read_are_refused(answer, words):
    with pytest.raises(DataError, match=words):
        interpret({"messages": [ASKED, answer]})


def parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


THINKS = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
USES = {"type": "tool_use", "id": "t1", "name": "find", "input": FIND["arguments"]}
FORMS = {
    "LLaMA-Factory": [
        {"from": "function_call", "value": f"<think>\nHm.\n</think>\nWait.<tool_call>{json.dumps(FIND)}</tool_call>"},
        {"from": "observation", "value": "rain"},
    ],
    "ShareGPT in two turns": [
        {"from": "gpt", "value": "Wait."},
        {"from": "function_call", "value": f"<think>Hm.</think>{json.dumps(FIND)}"},
        {"from": "observation", "value": "rain"},
    ],
    "LLaMA-Factory v1": [
        message("assistant", parts(reasoning="Hm.", text="Wait.", tool_call=json.dumps(FIND)), loss_weight=1.0),
        message("tool", parts(text="rain"), loss_weight=0.0),
    ],
    "Anthropic": [
        message("assistant", [THINKS, {"type": "text", "text": "Wait."}, USES]),
        message("user", [{"type": "tool_result", "tool_use_id": "t1", "content": "rain", "is_error": False}]),
    ],
    "a call in two places, and Mistral's reasoning": [
        message("assistant", [{"type": "thinking", "thinking": [{"text": "Hm."}]}, "Wait.", USES], tool_calls=[FIND]),
        message("tool", [{"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "rain"}]}]),
    ],
    "LangChain": [
        message("assistant", "Wait.", thought="Hm.", tool_calls=[{"name": "find", "args": FIND["arguments"]}]),
        message("tool", "rain", tool_name="find"),
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_reasoning_words_a_call_and_its_result_are_the_same_in_every_form(form):
    _, calling, result = interpret({"messages": [ASKED, *FORMS[form]]}).messages
    (call,) = calling.calls
    assert (calling.reasoning, calling.content, calling.weight, call[1:]) == ("Hm.", "Wait.", 1, (*FIND.values(),))
    assert (result.role, result.content, result.name, result.call_id) == ("tool", "rain", "find", call.id)
    assert trained(ASKED, *FORMS[form], ANSWERED).endswith("</tool_call><|im_end|>a<|im_end|>")


def test_pairs_of_whole_conversations_in_llama_factorys_columns():
    sides = {f"{side}_messages": [ASKED, message("assistant", parts(text=side))] for side in ("chosen", "rejected")}
    assert [side.messages[-1].content for side in interpret(sides, Task.PAIRS).sides] == ["chosen", "rejected"]


def calling(count, **keys):
    return message("assistant", "", tool_calls=[{key: f"{keys[key]}{i}" for key in keys} for i in range(count)])


@given(st.permutations(range(4)), st.sampled_from(["tool_call_id", "toolCallId", "id", "name"]), st.booleans())
def test_results_follow_their_calls_in_whatever_order_they_came(order, key, is_a_message_each):
    results = [message("tool", f"r{i}", **{key: f"f{i}" if key == "name" else f"c{i}"}) for i in order]
    turn = calling(4, id="c", name="f")
    turns = [turn | {"tool_calls": [call]} for call in turn["tool_calls"]] if is_a_message_each else [turn]
    row = interpret({"messages": [ASKED, *turns, *results, ANSWERED]})
    assert [result.content for result in row.messages[-5:-1]] == ["r0", "r1", "r2", "r3"]


@pytest.mark.parametrize(("call_id", "words"), [("c1", "no result for the call of f0"), ("c7", "none of the calls")])
def test_a_result_that_would_be_taken_for_another_calls_is_refused(call_id, words):
    with pytest.raises(DataError, match=words):
        interpret({"messages": [ASKED, calling(2, id="c", name="f"), message("tool", "r", tool_call_id=call_id)]})


IMAGES = [{"image": "a.png"}, {"url": "a.png"}, {"source": {"url": "a.png"}, "cache_control": {"type": "ephemeral"}}]


@pytest.mark.parametrize("part", [*({"type": "image"} | image for image in IMAGES), None])
def test_an_image_in_a_result_is_an_image_and_moves_with_its_result(tmp_path, monkeypatch, part):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        (tmp_path / name).touch()
    later = message("tool", [part or {"type": "image"}, {"type": "text", "text": "!"}], tool_call_id="c1")
    earlier = message("tool", [{"image": "b.png"}] if part else "<image>", tool_call_id="c0")
    images = {} if part else {"images": ["a.png", "b.png"]}
    row = interpret({"messages": [ASKED, calling(2, id="c", name="f"), later, earlier], **images})
    assert [image.name for image in row.images] == ["b.png", "a.png"]


def test_an_image_part_that_names_another_image_than_the_next_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").touch()

    def unread(*indices):
        asked = message("user", [{"type": "image", "index": index} for index in indices])
        return interpret({"messages": [asked], "images": ["a.png"] * 2}).messages[0].others

    assert unread(0, 1) is None and "content.index" in unread(1, 0)
