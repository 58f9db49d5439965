"""Conversations to tokens: contexts, stop tokens, special tokens and the length limit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import BOS, CHATML, END, EOS, START, toy_tokenizer

from ftcli.data.conversation import to_conversation
from ftcli.data.merging import Dropped, Merger
from ftcli.data.readers import DataError, Record
from ftcli.data.rendering import ChatRenderer, PlainRenderer
from ftcli.data.tokens import Tokens
from ftcli.errors import InputError
from ftcli.recipe.schema import Data, Preprocessing

TOKENIZERS = {kind: toy_tokenizer(kind) for kind in ("bytes", "pieces")}
BYTES = TOKENIZERS["bytes"]


def merge(fields, tokenizer=BYTES, template=CHATML, cap=None, data=None, stops=(EOS,), **options):
    tokens = Tokens(tokenizer)
    renderer = ChatRenderer(tokens, template, stops) if template else PlainRenderer(tokens)
    conversation = to_conversation(Record("rows.jsonl:7", fields), Data(train="rows.jsonl", **data or {}))
    return Merger(tokens, renderer, Preprocessing(**options), cap).merge(conversation)


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


def chat(*texts, system=None):
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"messages": ([{"role": "system", "content": system}] if system else []) + messages}


def parts(merged, index=0):
    """A sequence's untrained ids and its targets."""
    sequence = merged.example.sequences[index]
    return sequence.ids[sequence.weights == 0].tolist(), sequence.ids[sequence.weights > 0].tolist()


def texts(merged, tokenizer=BYTES):
    """Each sequence as its whole text and its trained text."""
    return [(tokenizer.decode(s.ids), tokenizer.decode(s.ids[s.weights > 0])) for s in merged.example.sequences]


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
    for sequence in merge(row, tokenizer).example.sequences:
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
WHOLE = merge(LONG).example.sequences[0]


@pytest.mark.parametrize("overflow", ["truncate", "truncate_prompt", "drop", "error"])
def test_a_row_that_just_fits_is_untouched(overflow):
    merged = merge(LONG, cap=len(WHOLE), overflow=overflow)
    assert not merged.truncated
    assert merged.example.sequences[0].ids.tolist() == WHOLE.ids.tolist()


def test_the_stop_token_counts_and_truncation_never_invents_one():
    merged = merge(LONG, cap=len(WHOLE) - 1)
    assert merged.truncated
    assert merged.example.sequences[0].ids.tolist() == WHOLE.ids[:-1].tolist()
    assert merge(LONG, cap=len(WHOLE) - WHOLE.targets) == Dropped("prompt fills the length limit")
    assert merge(LONG, cap=len(WHOLE) - 1, overflow="drop") == Dropped("too long")
    with pytest.raises(DataError, match=f"rows.jsonl:7: has {len(WHOLE)} tokens"):
        merge(LONG, cap=len(WHOLE) - 1, overflow="error")


@given(st.integers(2, len(WHOLE)))
def test_truncate_prompt_keeps_the_answer_the_markers_and_the_end_of_the_question(cap):
    merged = merge(LONG, cap=cap, overflow="truncate_prompt")
    if cap < len(merge(chat("n", "billing shipping account")).example.sequences[0]):
        assert isinstance(merged, Dropped)
        return
    ((whole, trained),) = texts(merged)
    question = whole.removeprefix("<s><|im_start|>user\n").removesuffix(f"<|im_end|>\n<|im_start|>assistant\n{trained}")
    assert len(merged.example.sequences[0]) <= cap
    assert trained == "billing shipping account<|im_end|>"
    assert question and "one two three four five six seven".endswith(question)


def test_truncate_prompt_drops_the_oldest_turns_first_and_still_trains_every_answer():
    row = chat("one", "billing", "two", "shipping", "six", "account", system="Hello")
    cap = len(merge(chat("two", "shipping", "six", "account", system="Hello")).example.sequences[0]) + 2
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
    assert merge(row) == Dropped(reason)
