"""OpenAI-style requests: the settings that a model refuses, and answers that are none."""

import json

import pytest
from stand_in import stand_in

from ftcli.generation.chat_client import ChatClient
from ftcli.http_client import WebError

BODY = {"model": "large", "messages": [], "max_tokens": 9, "temperature": 0.5, "top_p": 1.0}
FINE = 200, {"choices": [{"message": {"content": [{"type": "text", "text": "Yes"}]}, "finish_reason": "stop"}]}


def test_refused_settings_are_learnt_once():
    complaints = {
        "max_tokens": {"message": "Use 'max_completion_tokens' instead.", "param": "max_tokens"},
        "temperature": {"message": "Only the default (1) value is supported.", "param": "temperature"},
        "top_p": {"message": "`top_p` is not supported with this model."},
    }
    requests, warnings = [], []

    def answer(method, path, headers, body):
        requests.append((path, sent := json.loads(body)))
        return next(((400, {"error": error}) for name, error in complaints.items() if name in sent), FINE)

    with stand_in(answer) as url:
        client = ChatClient(f"{url}/v1/chat/completions?api-version=1", None, 10, warnings.append)
        assert [client.complete(BODY).content for _ in range(2)] == ["Yes", "Yes"]
    accepted = "/v1/chat/completions?api-version=1", {"model": "large", "messages": [], "max_completion_tokens": 9}
    assert requests[3:] == [accepted] * 2
    assert [warning.partition(",")[0] for warning in warnings] == ["large takes no temperature", "large takes no top_p"]


@pytest.mark.parametrize(
    ("answer", "words", "count"),
    [
        ((400, {"error": {"message": "max_tokens or max_completion_tokens is too large"}}), "too large", 1),
        ((400, {"error": {"message": "temperature must be between 0 and 0.4"}}), "between", 1),
        ((200, {"error": {"code": 502, "message": "The provider is down"}}), "provider is down", 6),
        ((200, {"choices": [{"message": {"content": "Ye"}, "finish_reason": "abort"}]}), "broke off", 6),
        ((200, {"choices": [{"finish_reason": "stop"}]}), "as OpenAI's API does", 1),
    ],
)
def test_a_failure_is_not_taken_for_an_answer_or_a_refused_setting(answer, words, count):
    requests = []
    with stand_in(lambda *request: requests.append(request) or answer) as url, pytest.raises(WebError, match=words):
        ChatClient(url, None, 10, pytest.fail).complete(BODY)
    assert len(requests) == count
