"""Made-up chat templates, each with one habit of a published one."""

import pytest
from reading import interpret, merge, merger, texts
from toys import CHATML, END, toy_tokenizer

from ftcli.data.encode import long_chats
from ftcli.data.encode.chat_template import ChatTemplate
from ftcli.data.records import DataError
from ftcli.errors import InputError
from tests.data.encode.test_templates import A1, CASES, TOOLS, U1, call, message, setting

TOKENIZER = toy_tokenizer()
TOKENIZER.add_tokens(["<|mull|>", "<|done|>", "<|say|>", "<|said|>"], special_tokens=True)
THOUGHT = A1 | {"reasoning_content": "R1"}
CALLING = message("assistant", "", tool_calls=[call("A0")])
CALLS = "{% for c in m.tool_calls or [] %}BEFORE{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
CALLED = 'BEFORElookup{"city": "A0"}'
LISTS_TOOLS = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"


def template(answer, opening="", start=""):
    """ChatML, with this text for the assistant's message `m`, and `opening` at the end of the generation prompt."""
    content = "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}{% endif %}"
    whole = CHATML.replace("{{ m.content }}", content)
    return start + whole.replace("assistant\n{% endif %}", "assistant\n" + opening + "{% endif %}")


def merged(text, *messages, **row):
    return merge({"messages": [U1, *messages], **row}, TOKENIZER, text, stops=(END,))


def scored(*arguments, **row):
    ((_, text),) = texts(merged(*arguments, **row), TOKENIZER)
    return text.removesuffix("<|im_end|>")


@pytest.mark.parametrize(
    ("answer", "opening", "reply", "expected"),
    [
        ("<|say|>{{ m.content }}<|said|>", "<|mull|><|done|>", A1, "<|say|>A1<|said|>"),
        (
            "{% if m.reasoning_content %}{{ m.reasoning_content }} FINAL: {% endif %}{{ m.content }}",
            "Notes: ",
            THOUGHT,
            "R1 FINAL: A1",
        ),
        (
            "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}",
            "<think>\n\n",
            THOUGHT,
            "R1\n</think>\n\nA1",
        ),
    ],
)
def test_where_the_prompt_is_no_prefix_the_templates_own_text_is_scored(answer, opening, reply, expected):
    assert scored(template(answer, opening), reply) == expected


@pytest.mark.parametrize(("answer", "opening"), [("Reply: ", "Answer: "), ("<|say|>", "<|mull|>")])
def test_a_prompt_and_a_turn_that_cannot_be_joined_are_refused(answer, opening):
    with pytest.raises(DataError, match="asks for an answer with"):
        merged(template(answer + "{{ m.content }}", opening), A1)


def test_a_turn_that_starts_anew_cannot_follow_an_open_thought():
    text, tokenizer, stops, thinking = setting("diffusion_gemma")
    with pytest.raises(DataError, match="asks for an answer with"):
        merge(
            CASES["tools"][0],
            tokenizer,
            text,
            None,
            tokenizer.convert_tokens_to_ids(stops),
            chat_template_args=thinking,
        )


def test_other_fields_and_thinking_parts_reach_the_template():
    planned = template("{{ m.tool_plan }}{{ m.content }}" + CALLS)
    assert scored(planned, CALLING | {"tool_plan": "Look it up. "}) == f"Look it up. {CALLED}"
    parts = "{% for p in m.content %}{{ '(' + p.thinking + ')' if p.type == 'thinking' else p.text }}{% endfor %}"
    in_parts = template("{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}")
    content = [{"type": "thinking", "thinking": "R1"}, {"type": "text", "text": "A1"}]
    assert scored(in_parts, message("assistant", content)) == scored(in_parts, THOUGHT) == "(R1)A1"


def test_a_null_system_message_is_no_message():
    with_null = merge({"messages": [message("system", None), U1, A1]})
    assert texts(with_null) == texts(merge({"messages": [U1, A1]}))


def test_a_stop_token_inside_an_answer_is_warned_about():
    stops_first = template("{{ m.content }}" + CALLS.replace("BEFORE", "<|im_end|><|im_start|>call "))
    assert "stop token inside an answer" in merged(stops_first, CALLING).warning
    assert not merged(stops_first, A1).warning


def test_a_template_is_judged_by_the_row_and_its_own_error_is_quoted():
    assert scored(template("{{ m.content }}" + CALLS, start=LISTS_TOOLS), CALLING, tools=TOOLS) == CALLED
    with pytest.raises(DataError, match="refuses it \\(No calls"):
        merged(template("{{ raise_exception('No calls') if m.tool_calls }}{{ m.content }}"), CALLING)


@pytest.mark.parametrize(
    "answer",
    [
        "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}",
        "{% set ids = [] %}{{ m.content }}" + CALLS.replace("BEFORE", "{% set _ = ids.append(c.id) %}BEFORE"),
    ],
    ids=["needs null content", "appends to a list"],
)
def test_calls_under_templates_that_transformers_cannot_render(answer):
    assert scored(template(answer), CALLING) == CALLED


def test_a_template_that_changes_lists_stays_in_the_sandbox_and_changes_no_row():
    changes = "{% for m in messages if m.tool_calls %}{% set _ = m.tool_calls[0].function.arguments.update(n=1) %}"
    row = interpret({"messages": [U1, CALLING]})
    merger(TOKENIZER, template("{{ m.content }}" + CALLS) + changes + "{% endfor %}").merge(row)
    assert row.messages[1].calls[0].arguments == {"city": "A0"}
    with pytest.raises(InputError, match="unsafe"):
        merged(template("{{ [].append(1) }}{{ m.__class__.__mro__ }}"), A1)


@pytest.mark.parametrize("lacks", ["m.reasoning_content is not defined", "not m.reasoning_content", "not m.thinking"])
def test_a_template_may_need_reasoning_in_every_answer(lacks):
    needs = "{{ raise_exception('Think') if LACKS }}".replace("LACKS", lacks)
    text = template(needs + "<think>{{ m.reasoning_content or m.thinking }}</think>{{ m.content }}" + CALLS)
    assert scored(text, THOUGHT) == "<think>R1</think>A1"
    assert scored(text, CALLING | {"reasoning": "R1"}) == f"<think>R1</think>{CALLED}"
    row = interpret({"messages": [U1]})
    assert TOKENIZER.decode(merger(TOKENIZER, text).prompt_for(row, row.messages)).endswith("assistant\n")


ARGUMENTS = "{% for k, v in c.function.arguments.items() %}EACH{% endfor %}"


def in_tags(each):
    one_call = '<call name="{{ c.function.name }}">' + ARGUMENTS.replace("EACH", each) + "</call>"
    return template("{{ m.content }}{% for c in m.tool_calls or [] %}" + one_call + "{% endfor %}")


@pytest.mark.parametrize(("value", "html"), [("v", "<b>x</b>"), ("v | e", "&lt;b&gt;x&lt;/b&gt;")])
def test_a_key_may_be_its_values_closing_tag(value, html):
    replies = merger(TOKENIZER, in_tags("<{{ k }}>{{ VALUE }}</{{ k }}>".replace("VALUE", value))).renderer.replies
    reply = replies.read("x", f'<call name="find"><city>Oslo</city><html>{html}</html></call>')
    assert reply.calls == (("find", {"city": "Oslo", "html": "<b>x</b>"}),)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (in_tags("{{ k }}{{ v }}"), "cannot be read as the chat template writes them"),
        (in_tags("<{{ k }}>{{ v | string | trim }}</{{ k }}>"), "leaves out the argument city of lookup"),
        (
            template("{{ m.content }}" + CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
            "the first",
        ),
    ],
)
def test_calls_that_would_not_read_back_are_refused(text, words):
    calls = [call("A0"), call(" A0") | {"id": "second"}]
    with pytest.raises(DataError, match=words):
        merged(text, message("assistant", "lookup lookup", tool_calls=calls))


def test_a_template_whose_answers_do_not_read_back_is_refused():
    with pytest.raises(InputError, match="An answer cannot be read back"):
        assert merger(TOKENIZER, template("{{ m.content }} Again: {{ m.content }}")).renderer.replies


def long_chat(turns):
    roles = ("user", "assistant")
    return {"messages": [message(role, f"{role} {turn}") for turn in range(turns) for role in roles]}


@pytest.mark.parametrize(
    "text",
    [CHATML, CHATML.replace("{{ m.content }}", "{{ loop.index }}. {{ m.content }}"), setting("qwen3")[0]],
    ids=["plain", "numbered", "rewrites earlier turns"],
)
def test_a_long_chat_gives_the_tokens_of_rendering_every_turn_in_full(monkeypatch, text):
    quickly = texts(merge(long_chat(50), template=text))
    monkeypatch.setattr("ftcli.data.encode.merging.MANY_ANSWERS", 10 * long_chats.MANY_ANSWERS)
    assert quickly == texts(merge(long_chat(50), template=text))


def test_the_messages_rendered_grow_in_step_with_a_chats_length(monkeypatch):
    render, sizes = ChatTemplate.render, []
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **o: sizes.append(len(a[1].messages)) or render(*a, **o))
    merge(long_chat(100))
    short = sum(sizes)
    merge(long_chat(1000))
    assert sum(sizes) - short < 12 * short
