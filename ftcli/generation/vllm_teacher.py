"""This module asks a vLLM or llama.cpp server for a teacher's likeliest tokens. It sends token ids, and never text.

vLLM scores a whole sequence in one request. llama.cpp scores only the next token, so it gets a request for each target,
and its prompt cache computes each token once.
"""

import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np

from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example, TokenSequence
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError, RunError, listing
from ftcli.forward.head.top_k import TopK
from ftcli.generation.vllm_client import VllmClient
from ftcli.http_client import WebError
from ftcli.masking import without_secrets

T = TypeVar("T")
Place = dict[int, float]  # log-probabilities by token id
_KEY = "trainer.teacher_server"
_RESUME = "Fix the server, and run the same command to resume."
_VLLM_REQUESTS = 32  # at once, from each rank
_IDS_AT_ONCE = 4096  # in a request for their text
_MOST_MASS = 1.01  # that a place's probabilities may add up to, with their rounding


class TeacherClient(VllmClient):
    """This talks to the teacher's server. Threads may share it."""

    @property
    def name(self) -> str:
        return f"The teacher's server at {without_secrets(self.url)}"

    def ask(self, path: str, body: dict[str, Any] | None, read: Callable[[Any], T], fix: str = _RESUME) -> T:
        """Sends a request, with retries, and returns `read` of the answer's JSON."""
        return self._request(path, body, lambda answer: read(json.loads(answer)), fix)

    def _fix_for(self, error: WebError, fix: str) -> str:
        """Blames the server's limits only if it has rejected the request itself."""
        if error.http_status in (401, 403):
            return "Check the key in trainer.teacher_server.api_key_variable."
        is_scoring = urlsplit(error.url).path.endswith(("/completions", "/completion"))
        return _RESUME if is_scoring and error.http_status not in (400, 413, 422) else fix


@dataclass(frozen=True)
class ServedScores:
    """Gets the top k of each target, and the target's own log-probability. The ranks share out the sequences."""

    client: TeacherClient
    model: str
    k: int
    vocabulary: int  # ids from this on are the padding of the teacher's head
    whole_ids: frozenset[int]  # the tokens that are whole characters
    llama_slots: int | None  # how many sequences a llama.cpp server holds; None for vLLM
    ranks: Ranks

    @classmethod
    def connect(
        cls, client: TeacherClient, model: str | None, k: int, tokens: Tokens, vocabulary: int, ranks: Ranks
    ) -> "ServedScores":
        """Finds the model and the kind of server. It raises unless the server's ids mean what they do in `tokens`."""
        fix = f"Check {_KEY}.url and api_key_variable."
        cards = client.ask("/v1/models", None, lambda answer: {str(card["id"]): card for card in answer["data"]}, fix)
        names = list(cards)
        if model not in cards and (model or len(names) != 1):
            raise InputError(f"{client.name} has {listing(names) or 'no model'}.\n  Name one in {_KEY}.model.")
        model = model or names[0]
        slots = None
        if cards[model].get("owned_by") == "llamacpp":
            slots = client.ask("/props", None, lambda answer: int(answer["total_slots"]))
        ids = range(min(vocabulary, tokens.size))
        texts = tokens.tokenizer.batch_decode([[token] for token in ids])
        whole_ids = [token for token, text in zip(ids, texts, strict=True) if text and "\ufffd" not in text]
        served = cls(client, model, k, vocabulary, frozenset(whole_ids), slots, ranks)
        for start in range(0, len(whole_ids), _IDS_AT_ONCE):
            served._require_same_text(whole_ids[start : start + _IDS_AT_ONCE], tokens)
        served._score(TokenSequence.of(whole_ids[-2:], [0, 1]))  # any refusal comes now, before the student loads
        return served

    def _require_same_text(self, ids: list[int], tokens: Tokens) -> None:
        """Raises if the server decodes these ids to another text. Decoders differ in spaces, so those do not count."""
        fix = "It must be vLLM or llama.cpp, and serve the model that trainer.teacher names."
        field = "content" if self.llama_slots else "prompt"
        text = self.client.ask("/detokenize", {"model": self.model, "tokens": ids}, lambda got: str(got[field]), fix)
        expected = tokens.decode(ids)
        if text.replace(" ", "") == expected.replace(" ", ""):
            return
        if len(ids) > 1:
            self._require_same_text(ids[: len(ids) // 2], tokens)
            self._require_same_text(ids[len(ids) // 2 :], tokens)
            return
        cause = f"{self.client.name} has another vocabulary: token {ids[0]} is {text!r} there, and {expected!r} here."
        raise InputError(f"{cause}\n  Name the model that it serves in trainer.teacher.")

    def __call__(self, examples: Sequence[Example]) -> list[TopK]:
        sequences = [sequence for example in examples for sequence in example.sequences]
        size = self.ranks.size
        local = self.ranks.together(lambda: self._score_all(sequences[self.ranks.rank :: size]))
        by_rank = self.ranks.gather(local)
        return [by_rank[number % size][number // size] for number in range(len(sequences))]

    def _score_all(self, sequences: list[TokenSequence]) -> list[TopK]:
        # With more sequences than slots, llama.cpp would compute each prompt again for every token.
        pool = ThreadPoolExecutor(max(1, self.llama_slots // self.ranks.size) if self.llama_slots else _VLLM_REQUESTS)
        try:
            return list(pool.map(self._score, sequences))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _score(self, sequence: TokenSequence) -> TopK:
        ids = sequence.ids.tolist()
        targets = np.flatnonzero(sequence.weights).tolist()
        if self.llama_slots:
            places = [self._from_llama_cpp(ids[:target], ids[target]) for target in targets]
        else:
            places = self._from_vllm(ids, targets)
        return TopK.of([self._within_vocabulary(place) for place in places], self.k + 1)

    def _from_vllm(self, ids: list[int], targets: list[int]) -> list[Place]:
        def read(answer: Any) -> list[Place]:
            given = answer["choices"][0]["prompt_logprobs"]
            if len(given) != len(ids):
                raise ValueError(f"it scored {len(given)} tokens of {len(ids)}")
            places = [{int(token): entry["logprob"] for token, entry in dict(given[at]).items()} for at in targets]
            return list(map(self._checked, places))

        body = {"model": self.model, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": self.k}
        fix = f"It needs a --max-logprobs of {self.k}, and a --max-model-len above the longest row. {_RESUME}"
        return self.client.ask("/v1/completions", body, read, fix)

    def _from_llama_cpp(self, prompt: list[int], target: int) -> Place:
        """Makes the server write the target, whose log-probability it then gives too, as it was before that bias.

        It fails on a token that is part of a character. Another is written then, and the target may stay unlisted.
        """

        def read(answer: Any) -> Place:
            if answer["tokens_evaluated"] != len(prompt):
                raise ValueError(f"it read {answer['tokens_evaluated']} tokens of {len(prompt)}")
            (written,) = answer["completion_probabilities"]
            entries = [*written["top_logprobs"], *([written] if written["id"] == target else [])]
            return self._checked({int(entry["id"]): entry["logprob"] for entry in entries})

        body = {
            "model": self.model,
            "prompt": prompt,
            "n_predict": 1,
            "n_probs": self.k,
            "post_sampling_probs": False,
            "temperature": 0,
            "logit_bias": [[target if target in self.whole_ids else next(iter(self.whole_ids)), 1e4]],
            "cache_prompt": True,
            "response_fields": ["completion_probabilities", "tokens_evaluated"],
        }
        return self.client.ask("/completion", body, read, f"Each of its slots must hold the longest row. {_RESUME}")

    def _checked(self, place: Place) -> Place:
        """Raises a ValueError unless the place has k log-probabilities. A probability of 0 gets a finite logarithm."""
        if not self.k <= len(place) <= self.k + 1:
            raise ValueError(f"it listed {len(place)} tokens for a position, and {self.k} were asked for")
        if any(map(math.isnan, place.values())):
            raise ValueError("a log-probability is not a number")
        if max(place.values()) > 1 or sum(map(math.exp, place.values())) > _MOST_MASS:
            cause = f"{self.client.name} gives probabilities that add up to more than 1."
            raise RunError(f"{cause}\n  Start it without a --logprobs-mode that gives logits.")
        return {token: max(value, -1e3) for token, value in place.items()}

    def _within_vocabulary(self, place: Place) -> Place:
        """Leaves out the padding of a larger head, as a teacher in memory does. The others share its probability."""
        padding = sum(math.exp(value) for token, value in place.items() if token >= self.vocabulary)
        shift = math.log1p(-min(padding, 1 - 1e-6))
        return {token: value - shift for token, value in place.items() if token < self.vocabulary}
