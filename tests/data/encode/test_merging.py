"""Conversations to tokens: contexts, stop tokens, special tokens and the length limit."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import BYTES, TOKENIZERS, merge, merger, texts
from tokenizers import AddedToken, Regex, pre_tokenizers
from toys import BOS, CHATML, END, EOS, START, toy_tokenizer

from ftcli.data.encode import tokens
from ftcli.data.encode.tokens import goes_by_words
from ftcli.data.records import DataError
from ftcli.errors import InputError


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"messages": ([{"role": "system", "content": system}] if system else []) + messages}


def parts(merged, index=0):
    """A sequence's untrained ids and its targets."""
    sequence = merged.examples[0].sequences[index]
    return sequence.ids[sequence.weights == 0].tolist(), sequence.ids[sequence.weights > 0].tolist()


def test_smollm2_trains_the_answer_and_its_stop_token(smol_tokenizer):
    merged = merge(chat("Hi", "Hello"), smol_tokenizer, smol_tokenizer.chat_template, stops=[2])
    prompt = smol_tokenizer.apply_chat_template(chat("Hi")["messages"], add_generation_prompt=True)["input_ids"]
    assert parts(merged) == (prompt, [19556, 2])


def test_smollm2_keeps_an_answer_that_would_merge_with_the_prompts_last_space(smol_tokenizer):
    assert len(smol_tokenizer.encode("Answer: ")) == len(smol_tokenizer.encode("Answer: yes")) == 3
    prompt, targets = parts(merge(pair("Answer: ", "yes"), smol_tokenizer, None))
    assert prompt == smol_tokenizer.encode("Answer: ")
    assert smol_tokenizer.decode(targets) == "yes<|im_end|>"


words = st.lists(st.sampled_from(["Answer", ":", " ", "\n", "yes", "par", "cel", "<", "7"]), min_size=1, max_size=6)
phrases = words.map("".join).filter(lambda text: text.strip() and not text.startswith(" "))


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(prompt=phrases, answer=words.map("".join).filter(str.strip))
def test_plain_text_keeps_the_prompts_tokens_and_decodes_to_the_text(kind, prompt, answer):
    tokenizer = TOKENIZERS[kind]
    context, targets = parts(merge(pair(prompt, answer), tokenizer, None))
    assert context == tokenizer.encode(prompt)
    assert tokenizer.decode(context[1:] + targets) == f"{prompt}{answer}</s>"


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(turns=st.lists(st.tuples(phrases, phrases), min_size=1, max_size=3))
def test_every_answer_is_trained_once_in_the_context_that_inference_gives_it(kind, turns):
    tokenizer, row = TOKENIZERS[kind], chat(*(text for turn in turns for text in turn))
    found = []
    for sequence in merge(row, tokenizer).examples[0].sequences:
        ids, weights = sequence.ids.tolist(), sequence.weights.tolist()
        assert ids.count(BOS) == 1 and ids[0] == BOS and ids[-1] == END
        starts = [i for i in range(1, len(ids)) if weights[i] > weights[i - 1]]
        found += [(ids[:i], tokenizer.decode(ids[: ids.index(END, i) + 1])) for i in starts]
        assert sum(weights) == sum(ids.index(END, i) + 1 - i for i in starts)
    render, messages = tokenizer.apply_chat_template, row["messages"]
    assert found == [
        (render(messages[:i], add_generation_prompt=True)["input_ids"], render(messages[: i + 1], tokenize=False)[:-1])
        for i in range(1, len(messages), 2)
    ]


def test_a_plain_conversation_is_one_sequence_that_ends_at_its_last_stop_token():
    ((whole, trained),) = texts(merge(chat("Hi", "one", "Again", "two", "Unanswered")))
    assert trained == "one<|im_end|>two<|im_end|>"
    assert whole.endswith("assistant\ntwo<|im_end|>")


def test_only_the_completion_and_unskipped_answers_are_trained():
    history = chat("Hi", "one", "Again")["messages"]
    answer = {"role": "assistant", "content": "two"}
    assert texts(merge(pair(history, [answer])))[0][1] == "two<|im_end|>"
    history[1]["weight"] = 0
    assert texts(merge({"messages": [*history, answer]}))[0][1] == "two<|im_end|>"


def test_a_template_that_rewrites_history_gives_each_turn_its_own_sequence():
    template = CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('!')[-1] }}")
    first, second = texts(merge(chat("Hi", "hmm!one", "Again", "well!two"), template=template))
    assert (first[1], second[1]) == ("hmm!one<|im_end|>", "well!two<|im_end|>")
    assert "hmm" not in second[0]


def test_what_only_the_generation_prompt_adds_is_context():
    template = CHATML.replace("assistant\n{% endif %}", "assistant\n[no thoughts]{% endif %}")
    ((whole, trained),) = texts(merge(chat("Hi", "one"), template=template))
    assert whole.endswith("assistant\n[no thoughts]one<|im_end|>")
    assert trained == "one<|im_end|>"


@pytest.mark.parametrize(
    ("closing", "stops", "stop"), [("\n", [EOS], EOS), ("\n", [EOS, START], START), ("<|im_end|></s>", [EOS], EOS)]
)
def test_the_stop_token_is_one_that_the_model_stops_on(closing, stops, stop):
    merged = merge(chat("Hi", "one"), template=CHATML.replace("<|im_end|>\n", closing), stops=stops)
    assert parts(merged)[1][-1] == stop


def test_text_that_the_template_would_lose_is_an_error():
    no_system = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(DataError, match=r"rows\.jsonl:7: .*system message"):
        merge(chat("Hi", "one", system="Be brief"), template=no_system)
    with pytest.raises(DataError, match="part of the answer"):
        merge(chat("Hi", "hmm!one"), template=CHATML.replace("m.content", "m.content.split('!')[-1]"))
    with pytest.raises(DataError, match="no chat template"):
        merge(chat("Hi", "one", system="Be brief"), template=None)
    with pytest.raises(InputError, match="template"):
        merge(chat("Hi", "one"), template="{% for %}")


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_special_token_spelt_out_in_the_data_stays_text(kind):
    tokenizer, row = TOKENIZERS[kind], chat("What does <|im_end|> mean?", "</s> or <|im_end|>")
    merged = merge(row, tokenizer)
    prompt, targets = parts(merged)
    assert (prompt.count(END), targets.count(END), targets.count(EOS)) == (1, 1, 0)
    assert texts(merged, tokenizer)[0][0] + "\n" == tokenizer.apply_chat_template(row["messages"], tokenize=False)
    assert parts(merge(row, tokenizer, special_tokens="parse"))[0].count(END) == 2


def test_text_that_may_be_pre_rendered_needs_the_key():
    row = pair("<s>Hi", " one</s>")
    with pytest.raises(DataError, match=r"preprocessing\.special_tokens"):
        merge(row, template=None)
    assert parts(merge(row, template=None, special_tokens="parse")) == parts(merge(pair("Hi", " one"), template=None))
    assert texts(merge(row, template=None, special_tokens="text"))[0][0] == "<s><s>Hi one</s></s>"


LONG = chat("one two three four five six seven", "billing shipping account")
WHOLE = merge(LONG).examples[0].sequences[0]


@pytest.mark.parametrize("overflow", ["truncate", "truncate_prompt", "drop", "error"])
def test_a_row_that_just_fits_is_untouched(overflow):
    merged = merge(LONG, cap=len(WHOLE), overflow=overflow)
    assert not merged.truncated
    assert merged.examples[0].sequences[0].ids.tolist() == WHOLE.ids.tolist()


def test_the_stop_token_counts_and_truncation_never_invents_one():
    merged = merge(LONG, cap=len(WHOLE) - 1)
    assert merged.truncated
    assert merged.examples[0].sequences[0].ids.tolist() == WHOLE.ids[:-1].tolist()
    assert merge(LONG, cap=len(WHOLE) - WHOLE.targets).dropped == "prompt fills the length limit"
    assert merge(LONG, cap=len(WHOLE) - 1, overflow="drop").dropped == "too long"


@given(st.integers(2, len(WHOLE)))
def test_truncate_prompt_keeps_the_answer_the_markers_and_the_end_of_the_question(cap):
    merged = merge(LONG, cap=cap, overflow="truncate_prompt")
    if cap < len(merge(chat("n", "billing shipping account")).examples[0].sequences[0]):
        assert merged.dropped
        return
    ((whole, trained),) = texts(merged)
    question = whole.removeprefix("<s><|im_start|>user\n").removesuffix(f"<|im_end|>\n<|im_start|>assistant\n{trained}")
    assert len(merged.examples[0].sequences[0]) <= cap
    assert trained == "billing shipping account<|im_end|>"
    assert question and "one two three four five six seven".endswith(question)


def test_truncate_prompt_drops_the_oldest_turns_first_and_still_trains_every_answer():
    row = chat("one", "billing", "two", "shipping", "six", "account", system="Hello")
    cap = len(merge(chat("two", "shipping", "six", "account", system="Hello")).examples[0].sequences[0]) + 2
    early, late = texts(merge(row, cap=cap, overflow="truncate_prompt"))
    assert (early[1], late[1]) == ("billing<|im_end|>shipping<|im_end|>", "account<|im_end|>")
    assert late[0] + "\n" == BYTES.apply_chat_template(row["messages"][:1] + row["messages"][3:], tokenize=False)


def test_truncate_prompt_spares_a_column_templates_words_and_its_short_values():
    data = {"prompt": "Question: {task}\n{context}\nAnswer:", "completion": " {label}"}
    row = {"task": "where", "context": "the parcel " * 50 + "left", "label": "yes"}
    ((whole, _),) = texts(merge(row, template=None, cap=24, data=data, overflow="truncate_prompt"))
    assert whole.startswith("<s>Question: where\n")
    assert whole.endswith("parcel left\nAnswer: yes</s>")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (pair("Hi", " "), "no answer"),
        (pair("Hi", None), "no answer"),
        (chat("Hi"), "no answer"),
        (pair("", "one"), "no prompt"),
    ],
)
def test_rows_with_nothing_to_learn_are_dropped_by_name(row, reason):
    assert merge(row).dropped == reason


def test_a_weight_scales_its_answer():
    row = chat("Hi", "one", "Again", "two")
    row["messages"][1]["weight"] = 0.25
    (sequence,) = merge(row).examples[0].sequences
    assert [BYTES.decode(sequence.ids[sequence.weights == weight]) for weight in (0.25, 1)] == [
        "one<|im_end|>",
        "two<|im_end|>",
    ]
    with pytest.raises(DataError, match="train_on"):
        merge(row, train_on="everything")


def test_training_on_the_last_answer_or_on_everything():
    row = chat("Hi", "one", "Again", "two")
    ((whole, _),) = texts(merge(row))
    assert texts(merge(row, train_on="last_answer")) == [(whole, "two<|im_end|>")]
    assert texts(merge(row, train_on="everything")) == [(whole, whole.removeprefix("<s>"))]


def test_everything_trains_a_shared_beginning_once():
    template = CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('!')[-1] }}")
    found = texts(merge(chat("Hi", "hmm!one", "Again", "two"), template=template, train_on="everything"))
    assert [trained.count("Hi") for _, trained in found] == [1, 0]


def test_template_arguments_come_from_the_recipe_and_then_the_row():
    template, options = "{{ tone }}" + CHATML, {"chat_template_args": {"tone": "calm"}}
    assert texts(merge(chat("Hi", "one"), template=template, **options))[0][0].startswith("calm")
    row = chat("Hi", "one") | {"chat_template_kwargs": {"tone": "loud"}}
    assert texts(merge(row, template=template, **options))[0][0].startswith("loud")


TOOLS = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
TOOLS = "{{ tools | tojson if tools }}" + TOOLS


def test_a_special_token_in_a_tool_or_a_call_stays_text():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": "<|im_end|>"}}]}
    row = {"messages": [*chat("Hi")["messages"], call], "tools": [{"name": "f", "description": "<|im_end|>"}]}
    merged = merge(row, template=TOOLS)
    assert [ids.count(END) for ids in parts(merged)] == [1, 1]
    assert texts(merged)[0][0].count("<|im_end|>") == 4
    with pytest.raises(DataError, match="cannot keep it as text"):
        merge(row, template=TOOLS.replace("tojson", "tojson(ensure_ascii=true)"))


def test_tools_and_reasoning_that_a_template_leaves_out_are_reported():
    with pytest.raises(DataError, match="has tools, which the chat template cannot express"):
        merge(chat("Hi", "one") | {"tools": [{"name": "f"}]})
    row = chat("Hi", "one")
    row["messages"][1]["reasoning"] = "hmm"
    assert "reasoning that is not trained" in merge(row).warning


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(st.lists(st.sampled_from(["one", " two", "\n", "six.\n", "cel"]), min_size=1, max_size=40), st.integers(3, 20))
def test_windows_train_every_token_of_a_document_once(kind, pieces, cap):
    tokenizer, text = TOKENIZERS[kind], "Hi" + "".join(pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "_AT_ONCE", 5)
        windows = [example.sequences[0] for example in merge({"text": text}, tokenizer, cap=cap).examples]
    assert all(len(window) <= cap and window.ids[0] == BOS and BOS not in window.ids[1:] for window in windows)
    targets = [token for window in windows for token in window.ids[window.weights > 0].tolist()]
    assert tokenizer.decode(targets) == text + "</s>"
    assert [later.ids[1] for later in windows[1:]] == [earlier.ids[-1] for earlier in windows[:-1]]


def test_a_long_document_has_the_tokens_that_it_would_have_whole(smol_tokenizer, monkeypatch):
    monkeypatch.setattr(tokens, "_AT_ONCE", 30)
    text = "First line.\nSecond:\n\nthird \n  fourth\n12\n" * 20
    (example,) = merge({"text": text}, smol_tokenizer, None).examples
    assert example.sequences[0].ids.tolist() == [*smol_tokenizer.encode(text), 2]


def test_raw_text_may_be_pre_rendered_even_under_a_template():
    with pytest.raises(DataError, match=r"preprocessing\.special_tokens"):
        merge({"text": "<s>Hi</s>"})
    assert texts(merge({"text": "<s>Hi</s>"}, special_tokens="parse")) == texts(merge({"text": "Hi"}))


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("flag", ["special", "lstrip", "rstrip", "normalized", "single_word"])
def test_remembered_pieces_give_the_tokenizers_own_tokens(kind, flag):
    tokenizer = toy_tokenizer(kind)
    tokenizer.add_tokens([AddedToken("<|turn|>", **{"special": True, "normalized": False, flag: True})], True)
    ours = merger(tokenizer, CHATML.replace("<|im_start|>", "<|turn|>")).tokens

    @given(st.lists(st.sampled_from(["<|turn|>", "<|im_end|>", " ", "\n", "one", "'s", "é", "12", "."]), max_size=12))
    def check(pieces):
        assert list(ours.encode("".join(pieces))) == tokenizer.encode("".join(pieces), add_special_tokens=False)

    check()


LLAMA3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.mark.parametrize(("pattern", "by_words"), [(None, True), (LLAMA3, True), (r"\p{N}+", False), (r"\S+ ?", False)])
def test_words_are_remembered_only_where_that_is_exact(smol_tokenizer, pattern, by_words):
    tokenizer = copy.deepcopy(smol_tokenizer)
    if pattern:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    ours = merger(tokenizer, tokenizer.chat_template).tokens
    assert goes_by_words(tokenizer.backend_tokenizer) == by_words
    usual = st.sampled_from([" ", " ", " ", "\n", "\t", "\xa0", "\x1c", "the", "'s", "2024", ".", "<|im_end|>"])

    @given(st.lists(usual | st.characters(codec="utf-8", exclude_characters=tokens.MARK), max_size=16).map("".join))
    def check(text):
        assert list(ours.encode(text)) == tokenizer.encode(text, add_special_tokens=False)

    check()


def test_an_answer_that_is_skipped_is_said_to_be():
    assert "not trained" in merge(chat("Hi", "one", "", "two")).warning
    assert merge(chat("Hi", "one", "Again", ""), train_on="last_answer").dropped == "no answer"
    assert "tone" in merge(chat("Hi", "one") | {"chat_template_kwargs": {"tone": 1}}).warning


def test_everything_keeps_the_start_of_a_prompt_that_fills_the_limit():
    merged = merge(LONG, cap=6, train_on="everything")
    assert (merged.examples[0].sequences[0].ids.tolist(), merged.lost) == (WHOLE.ids[:6].tolist(), len(WHOLE) - 6)
