"""Each metric against its library or its formula, and the intervals."""

import math

import numpy as np
import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sklearn.metrics import confusion_matrix, f1_score

from ftcli.data.encode.replies.reader import ReplyReader
from ftcli.metrics.intervals import Tally, compare, compare_rows, newcombe
from ftcli.metrics.json_answers import json_scores
from ftcli.metrics.labels import by_class, calibration_bins, calibration_scores, claims_of, label_scores, labelled
from ftcli.metrics.questions import Question, Reference, Response
from ftcli.metrics.text import bleu_scores, text_metrics, text_scores
from ftcli.metrics.tool_calls import tool_scores
from tests.data.encode.test_round_trip import SCHEMAS, merger_of, row_of

PLAIN = ReplyReader()
TOOLS = [{"function": {"name": "find", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
LABELS = ["a", "b", "c", "d"]


def question(*rights, replies=PLAIN):
    rights = [Reference(text, replies.read("", text)) for text in rights]
    return Question(None, None, [], False, {}, rights, TOOLS)


def response(text, probabilities=None, replies=PLAIN):
    return Response(text, replies.read("", text), [], True, probabilities)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(LABELS), st.sampled_from([*LABELS, "so", "A"])), min_size=1, max_size=30))
@pytest.mark.filterwarnings("ignore:A single label")
def test_macro_f1_and_the_confusions_are_scikit_learns(rows):
    rights, answers = map(list, zip(*rows, strict=True))
    pairs = [labelled(question(right), response(f" {answer}\n"), LABELS) for right, answer in rows]
    present = sorted({*rights, *answers} & {*LABELS})
    assert label_scores(pairs).values() == pytest.approx(
        {
            "macro_f1": f1_score(rights, answers, labels=present, average="macro", zero_division=0),
            "not_a_label": np.mean([answer not in LABELS for answer in answers]),
        }
    )
    matrix = confusion_matrix(rights, answers, labels=LABELS)
    expected = {(LABELS[i], LABELS[j]): matrix[i, j] for i, j in np.argwhere(matrix) if i != j}
    assert {(one["reference"], one["answer"]): one["rows"] for one in by_class(pairs)[1] if one["answer"]} == expected


def test_calibration_is_the_gap_in_each_bin_weighted_by_its_size():
    answers = [response("a", {"a": share, "b": 1 - share}) for share in (0.95, 0.91, 0.65, 0.65)]
    pairs = [labelled(question(right), one, "ab") for right, one in zip("abaa", answers, strict=True)]
    assert calibration_scores(pairs, answers).values() == pytest.approx(
        {"calibration_error": (0.43 + 0.35) / 2, "log_loss": -math.log(0.95 * 0.09 * 0.65 * 0.65) / 4}
    )
    assert [(one["low"], one["rows"], one["accuracy"]) for one in calibration_bins(claims_of(pairs, answers))] == [
        (0.6, 2, 1),
        (0.9, 2, 0.5),
    ]


@pytest.mark.parametrize(
    ("right", "near"),
    [
        ("วันนี้อากาศดีมากเลย", "วันนี้อากาศร้อนมากเลย"),
        ("ຂອບໃຈຫຼາຍໆເດີ້ເພື່ອນ", "ຂອບໃຈຫຼາຍໆເດີ້ອ້າຍ"),
        ("ខ្ញុំចូលចិត្តអានសៀវភៅ", "ខ្ញុំចូលចិត្តអានកាសែត"),
        ("ဒီနေ့ရာသီဥတုကောင်းတယ်", "ဒီနေ့ရာသီဥတုပူတယ်"),
        ("ང་བོད་ནས་ཡིན་པ་རེད", "ང་བོད་ནས་མིན་པ་རེད"),
        ("ありがとうございます", "ありがとうございました"),
        ("ꦱꦸꦒꦼꦁꦫꦮꦸꦃꦲꦶꦁꦗꦮ", "ꦱꦸꦒꦼꦁꦫꦮꦸꦃꦲꦶꦁꦧꦭꦶ"),
        ("Thank you", "Thank you all"),
    ],
    ids=["Thai", "Lao", "Khmer", "Burmese", "Tibetan", "kana", "Javanese", "two words"],
)
def test_in_any_script_an_exact_answer_scores_1_and_a_near_answer_in_between(right, near):
    assert bleu_scores([question(right)], [response(right)]).values() == pytest.approx({"bleu": 1})
    assert 0.2 < bleu_scores([question(right)], [response(near)]).values()["bleu"] < 0.95
    assert 0.5 < text_metrics(near, [right])["rouge_l"] < 1


def test_chinese_gets_the_bleu_of_sacrebleus_own_tokenizer():
    made, right = "你的包裹明天到，请等待3天。", "你的包裹星期一到，请等待2天。"  # noqa: RUF001
    expected = sacrebleu.corpus_bleu([made], [[right]], tokenize="zh").score / 100
    assert bleu_scores([question(right)], [response(made)]).values() == pytest.approx({"bleu": expected})


def test_bleu_is_of_the_corpus_with_any_number_of_references():
    made = ["The Mill is a pub by the river.", "Aromi serves cheap food in town", "", "It is near the city centre."]
    first = ["The Mill is a pub near the river.", "Aromi serves food.", "Nothing here.", "It is near the centre."]
    second = ["By the river is a pub, The Mill.", "In town, Aromi serves cheap food", None, None]
    questions = [question(*filter(None, pair)) for pair in zip(first, second, strict=True)]
    expected = sacrebleu.corpus_bleu(made, [first, second]).score / 100
    assert 0.1 < expected < 0.9
    assert bleu_scores(questions, list(map(response, made))).values() == pytest.approx({"bleu": expected})
    assert text_scores(questions[:1], [response(second[0])]).values()["exact_match"] == 1


def test_json_is_compared_as_values_and_by_field():
    right = '{"name": "Ada", "paid": true, "to": {"city": "Oslo", "zip": 1}}'
    made = [
        '{"to": {"zip": 1.0, "city": "Oslo"}, "paid": true, "name": "Ada"}',
        '{"name": "Ada", "paid": 1, "to": {"city": "Oslo"}}',
        '{"name": "Ada", "paid": NaN}',
        right[:-1] + ', "more": 0}',
    ]
    found = json_scores([question(right)] * 4, list(map(response, made))).by_question
    assert found["json_valid"] == [1, 1, 0, 1] and found["json_match"] == [1, 0, 0, 0]
    assert found["json_fields"] == [1, 0.5, 0, 1] and found["field/to.zip"] == [1, 0, 0, 1]


def reader_and_writer(name):
    """Returns a template's reader, and a function from calls to the text that the template writes."""
    made = merger_of(name)

    def written(*calls):
        row = row_of("", "", calls, SCHEMAS)
        return made.tokens.decode(made.last_turn(row, row.messages).answer[:-1])

    return made.renderer.replies, written


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder_next", "olmo3_instruct", "llama3_1"])
def test_a_tool_call_is_judged_by_decision_name_and_arguments_in_any_templates_form(name):
    replies, written = reader_and_writer(name)
    right = written(("find", {"city": "New York", "n": 2}))
    wrong = [("find", {"city": "NewYork", "n": 2}), ("book", {"city": "find"})]
    made = [written(("find", {"n": 2, "city": "New York"})), *map(written, wrong), right * 2, "I cannot find it."]
    questions = [question(right, replies=replies)] * 5 + [question("Hi", replies=replies)] * 2
    found = tool_scores(questions, [response(text, replies=replies) for text in (*made, right, "Hello")]).by_question
    assert found["tool_decision"] == [1, 1, 1, 1, 0, 0, 1]
    assert (found["tool_name"], found["tool_arguments"]) == ([1, 1, 0, 0, 0, None, None], [1, 0, 0, 0, 0, None, None])


def test_calls_may_come_in_any_order():
    replies, written = reader_and_writer("qwen2_5")
    calls = [("find", {"n": 1}), ("book", {})]
    found = tool_scores([question(written(*calls), replies=replies)], [response(written(*calls[::-1]), None, replies)])
    assert found.by_question["tool_arguments"] == [1]


def test_the_turns_of_one_conversation_count_as_one_row_in_the_interval():
    values = [0, 1] * 20
    alone = compare_rows("x", values, values)["x"]["tuned"]
    repeated = compare_rows("x", values * 10, values * 10, list(range(40)) * 10)["x"]["tuned"]
    assert repeated["high"] - repeated["low"] == pytest.approx(alone["high"] - alone["low"], rel=0.1)


def test_text_metrics_are_the_libraries_own_and_read_every_script():
    made, right = "The parcel left on Monday, at 9.", "A parcel left the depot on monday"
    assert text_metrics(made, [right]) == {
        "exact_match": 0,
        "rouge_l": RougeScorer(["rougeL"]).score(right, made)["rougeL"].fmeasure,
        "chrf": sacrebleu.sentence_chrf(made, [right]).score / 100,
    }
    for made, right in (("кот спит", "кот ест"), ("你好", "你们"), ("मेरा घर", "मेरा नाम")):
        assert text_metrics(made, [right])["rouge_l"] == 0.5
    assert text_metrics(response("<think>so</think>\n+ ").output, ["+"]) == {
        "exact_match": 1,
        "rouge_l": 1,
        "chrf": 1,
    }


def test_a_share_gets_wilsons_interval():
    (found,) = compare_rows("right", [0] * 100 + [None], [1] * 80 + [0] * 20 + [None]).values()
    assert list(found["base"].values()) == pytest.approx([0, 0, 0.0370], abs=1e-4)
    assert list(found["tuned"].values()) == pytest.approx([0.8, 0.7112, 0.8666], abs=1e-4)


@pytest.mark.parametrize(
    ("both", "lost", "gained", "rows"), [(0.0, 0.0, 0.95, 24), (0.8, 0.01, 0.05, 30), (0.4, 0.1, 0.2, 50)]
)
def test_the_interval_of_a_shares_change_holds_the_true_change_19_times_in_20(both, lost, gained, rows):
    outcomes = [(1, 1), (1, 0), (0, 1), (0, 0)]
    chances = [both, lost, gained, 1 - both - lost - gained]
    held = []
    for drawn in np.random.RandomState(0).choice(4, (1000, rows), p=chances):
        low, high = newcombe(*zip(*(outcomes[index] for index in drawn), strict=True))
        held.append(low <= gained - lost <= high)
    assert np.mean(held) >= 0.935  # 0.95, less twice the error of 1,000 draws


def test_a_change_in_every_row_is_not_certain():
    change = compare_rows("right", [0] * 24, [1] * 24)["right"]["change"]
    wilsons_margin = 1.96**2 / (24 + 1.96**2)
    assert list(change.values()) == pytest.approx([1, 1 - 2**0.5 * wilsons_margin, 1], abs=1e-4)


def test_the_bootstrap_is_paired_and_as_wide_as_the_standard_error():
    rng = np.random.RandomState(1)
    base, gain = rng.normal(5, 2, 400), rng.normal(0.1, 0.2, 400)
    (found,) = compare_rows("x", list(base), list(base + gain)).values()
    for name, values in (("base", base), ("change", gain)):
        assert found[name]["value"] == pytest.approx(values.mean())
        assert found[name]["high"] - found[name]["low"] == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.07)
    by_token = Tally([{"loss": 1}, {"loss": 9}], [1, 3])
    assert compare(by_token, by_token)["loss"]["base"] == {"value": 2.5, "low": 1, "high": 3}
