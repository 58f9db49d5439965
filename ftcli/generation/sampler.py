"""This module draws tokens from logits, and has the two slow ways to sample a model that cannot use our cache.

A token is drawn by inverting the cumulative distribution at a number that follows from its sample's seed alone. So
what else is in the batch, and which method runs, does not change what is drawn.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import padded_batch
from ftcli.errors import RunError
from ftcli.forward.head.readouts import allowed
from ftcli.forward.scorer import Scorer
from ftcli.forward.transfer import Download, on_device
from ftcli.generation.batching import GenerationBatch
from ftcli.generation.types import Prompt, Sample, SamplingParams
from ftcli.recipe.sampling import Sampling

AnyRank = Callable[[bool], bool]  # from whether this rank has rows left, to whether it must run another pass
# A way to sample a batch, within the Scorer's forward pass. It returns the samples, and how many tokens it computed.
Method = Callable[[Scorer, GenerationBatch, SamplingParams, AnyRank], tuple[list[Sample], int]]
_TAKEN = Sample(stopped=True)
_NO_NUMBERS = np.empty(0)


class TokenSampler:
    """This draws the tokens of a generation batch from their logits, and collects them into samples.

    With a `lag`, a token is read only once that many more are queued, so the device never waits for the host. A row
    that has stopped then goes on for as many tokens, which are thrown away.
    """

    def __init__(self, prompts: Sequence[Prompt], params: SamplingParams, lag: int = 0) -> None:
        self.samples: list[Sample] = []
        self._params = params
        self._params_of: list[SamplingParams] = []  # for each sample
        self._lag = lag
        self._uniforms: list[NDArray[np.float64]] = []  # a random number for each token that a sample may have
        self._drawn: list[int] = []  # how many tokens each sample has, read or not
        self._unread: deque[tuple[Sequence[int], Download]] = deque()
        for prompt in prompts:
            self.add(prompt)

    def add(self, prompt: Prompt) -> None:
        """Starts an empty sample for each of the prompt's seeds. They get the next row numbers."""
        self._params_of += prompt.overrides or [self._params] * len(prompt.seeds)
        for seed in prompt.seeds:
            # numpy promises that RandomState's streams never change.
            self._uniforms.append(np.random.RandomState(seed).random_sample(prompt.max_tokens))
            self.samples.append(Sample())
            self._drawn.append(0)

    def take(self, row: int) -> Sample:
        """Returns a complete sample, and keeps nothing of it. A server's sampler would otherwise grow for ever."""
        sample, self.samples[row] = self.samples[row], _TAKEN
        self._uniforms[row] = _NO_NUMBERS
        self._params_of[row] = self._params
        return sample

    def is_complete(self, row: int) -> bool:
        """Returns whether all of a row's tokens have been drawn, and read into its sample."""
        return self.samples[row].stopped or len(self.samples[row].ids) == len(self._uniforms[row])

    def is_going(self, row: int) -> bool:
        """Returns whether a row needs another token, as far as its tokens have been read."""
        return not self.samples[row].stopped and self._drawn[row] < len(self._uniforms[row])

    def going_rows(self) -> list[int]:
        """Returns the rows that need another token."""
        return list(filter(self.is_going, range(len(self.samples))))

    def draw(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Draws the next token of each of the rows from its logits. Returns their ids, on the device."""
        logits = logits[:, : self._params.vocabulary]
        settings = [self._params_of[row].sampling for row in rows]
        if all(sampling is settings[0] for sampling in settings):
            results = self._draw_alike(logits, rows, settings[0])
        else:
            results = self._draw_by_settings(logits, rows, settings)
        self._unread.append((rows, Download(results)))
        for row in rows:
            self._drawn[row] += 1
        self.read(leaving=self._lag)
        return results[:, 0].long()

    def _draw_by_settings(self, logits: Tensor, rows: Sequence[int], settings: Sequence[Sampling]) -> Tensor:
        """Does what `_draw_alike` does for rows whose settings may differ, as those of a server's requests do."""
        places_by_settings = defaultdict(list)
        for place, sampling in enumerate(settings):
            places_by_settings[sampling.temperature, sampling.top_p, sampling.top_k].append(place)
        results = [
            self._draw_alike(logits[on_device(places, logits.device)], [rows[i] for i in places], settings[places[0]])
            for places in places_by_settings.values()
        ]
        order = np.argsort(np.concatenate(list(places_by_settings.values())))
        return torch.cat(results)[on_device(order, logits.device)]

    def _draw_alike(self, logits: Tensor, rows: Sequence[int], sampling: Sampling) -> Tensor:
        """Returns for each row the id that is drawn, its log-probability and the entropy.

        Any likeliest tokens follow: first their ids, then their log-probabilities. fp32 holds ids below 2^24 exactly.
        """
        logits = logits / (sampling.temperature or 1)
        kept = allowed(logits, sampling)
        if kept is not None:
            logits = logits.masked_fill(~kept, -torch.inf)
        log_probs = logits.log_softmax(-1)  # [rows, vocabulary]
        if sampling.temperature:
            probabilities = log_probs.exp()
            entropies = -torch.linalg.vecdot(probabilities, log_probs.clamp(min=-1e4))  # 0 times -inf would be NaN
            ids = self._invert(probabilities.cumsum_(-1), rows)
        else:
            entropies = log_probs.new_zeros(len(rows))
            ids = logits.argmax(-1)
        if self._params.forced:
            ids = on_device([self._params.forced[row][self._drawn[row]] for row in rows], ids.device)
        chosen = log_probs.gather(1, ids[:, None])[:, 0]
        results = torch.stack([ids.float(), chosen, entropies], 1)
        if not self._params.likeliest:
            return results
        best = log_probs.topk(min(self._params.likeliest, log_probs.shape[1]))
        return torch.cat([results, best.indices.float(), best.values], 1)

    def read(self, leaving: int = 0) -> None:
        """Waits for the tokens that were drawn and adds them to their samples, but for the last `leaving` draws."""
        while len(self._unread) > leaving:
            rows, results = self._unread.popleft()
            for row, result in zip(rows, results.tolist(), strict=True):
                if not self.samples[row].stopped:
                    self._append(row, *result)

    def _append(self, row: int, token: float, log_prob: float, entropy: float, *likeliest: float) -> None:
        if not np.isfinite(log_prob):
            raise RunError("The model's output is not finite while sampling.\n  Lower optimizer.learning_rate.")
        sample = self.samples[row]
        params = self._params_of[row]
        sample.ids.append(int(token))
        sample.log_probs.append(log_prob)
        sample.entropy += entropy
        if likeliest:
            count = len(likeliest) // 2
            listed = zip(likeliest[:count], likeliest[count:], strict=True)
            sample.likeliest.append({int(other): value for other, value in listed if value > -math.inf})
        sample.stopped = sample.ids[-1] in params.stop_ids
        if params.stops_after and not sample.stopped:
            sample.stopped = params.stops_after(sample)
        if params.on_token:
            params.on_token(sample)

    def _invert(self, cumulative: Tensor, rows: Sequence[int]) -> Tensor:
        """Returns the token at which each row's cumulative probability passes its next random number."""
        numbers = [[self._uniforms[row][self._drawn[row]]] for row in rows]
        uniforms = on_device(numbers, cumulative.device, cumulative.dtype)
        # Rounding may make a number 1, or the probabilities' sum less than 1. Neither may select past the last token.
        point = uniforms.clamp(max=1 - 2**-23) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, point, right=True)[:, 0].clamp(max=cumulative.shape[1] - 1)


def sample_with_generate(
    scorer: Scorer, batch: GenerationBatch, params: SamplingParams, any_rank: AnyRank = bool
) -> tuple[list[Sample], int]:
    """Samples through transformers' `generate`. The batch has one prompt, so that there is no padding."""
    sampler = TokenSampler(batch.prompts, params)
    (prompt,) = batch.prompts
    model = scorer.stock_model()
    ids = torch.from_numpy(np.tile(prompt.ids, (len(prompt.seeds), 1))).long().to(scorer.device)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        """Draws the tokens, and returns logits that make greedy decoding pick them."""
        rows = sampler.going_rows()
        if rows:
            sampler.draw(logits[rows].float(), rows)
        chosen = torch.tensor([[sample.ids[-1]] for sample in sampler.samples], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def is_done(*_: Any, **__: Any) -> Tensor:
        return torch.full([len(ids)], not any_rank(bool(sampler.going_rows())), device=ids.device)

    stored_config = model.generation_config  # whose defaults, such as a repetition penalty, must not leak in
    model.generation_config = GenerationConfig(max_new_tokens=prompt.max_tokens, use_cache=True)
    try:
        sequences = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            synced_gpus=False,
            logits_processor=[choose],
            stopping_criteria=[is_done],
        )
    finally:
        model.generation_config = stored_config
    return sampler.samples, sequences.numel() - len(ids)


def sample_without_cache(
    scorer: Scorer, batch: GenerationBatch, params: SamplingParams, any_rank: AnyRank = bool
) -> tuple[list[Sample], int]:
    """Samples one prompt by computing each row again for every token, which is slow, and right for any model."""
    sampler = TokenSampler(batch.prompts, params)
    (prompt,) = batch.prompts
    computed = 0
    while any_rank(bool(sampler.going_rows())):
        rows = sampler.going_rows()
        # A rank that has finished runs one dummy token, since a sharded model needs it in every pass.
        so_far = [[*prompt.ids, *sampler.samples[row].ids] for row in rows] or [[0]]
        padded = padded_batch([Example("", (TokenSequence.of(ids, [0.0] * len(ids)),)) for ids in so_far])
        last_tokens = np.arange(1, len(so_far) + 1) * len(so_far[0]) - 1
        head = scorer.head(scorer.prepare(padded), last_tokens)
        if rows:
            sampler.draw(head.logits(), rows)
            computed += padded.input_ids.size
    return sampler.samples, computed
