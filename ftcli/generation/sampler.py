"""Drawing samples from a Scorer, a generation batch at a time.

A token is drawn by inverting the cumulative distribution at a number that follows from its sample's seed alone. So
what else is in the batch, and which of the three methods runs, does not change what is drawn.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import padded_batch, shared_prefix
from ftcli.errors import RunError, is_out_of_memory
from ftcli.forward.decoder import Decoder
from ftcli.forward.head.readouts import allowed
from ftcli.forward.kv_cache import Capacity
from ftcli.forward.prefix_cache import PrefixCache
from ftcli.forward.scorer import Path, Scorer
from ftcli.forward.transfer import Download, on_device
from ftcli.model.positions import rope_group
from ftcli.recipe.sampling import Sampling

Agree = Callable[[bool], bool]  # from whether this rank has rows left, to whether it must run another pass
LAG = {"cuda": 1}  # by device: how many tokens are queued before the one before them is read
SPARE_PLACES = 2  # for prompts, as a multiple of those whose groups fill the rows
REFILL_AT = 1 / 4  # of the rows are free: a pass over new prompts holds up the rows that are going
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.5}  # in log-probability


class Prompt(NamedTuple):
    """The tokens to go on from, and the samples that are wanted of them."""

    ids: NDArray[np.int32]
    seeds: Sequence[tuple[int, ...]]  # one for each sample
    max_tokens: int  # tokens in a sample


@dataclass
class Sample:
    """The tokens that were drawn after a prompt."""

    ids: list[int] = field(default_factory=list)  # with the stop token, if it stopped
    log_probs: list[float] = field(default_factory=list)  # under the distribution that they were drawn from
    entropy: float = 0.0  # of that distribution, summed over the tokens
    stopped: bool = False


@dataclass
class ChatCache:
    """The keys and values of a conversation so far, for its next turn. They hold only while the weights stay."""

    cache: PrefixCache | None = None


class SamplingParams(NamedTuple):
    """How tokens are drawn, and where a sample stops."""

    sampling: Sampling
    stop_ids: Collection[int]
    vocabulary: int | None = None  # draw only ids below this
    watch: Callable[[Sample], None] | None = None  # is shown a sample after each of its tokens
    forced: Sequence[Sequence[int]] = ()  # each row's tokens, to take in place of drawing, for comparing two methods
    chat_cache: ChatCache | None = None  # is gone on from, and then gets the first sample with its prompt


class GenerationBatch(NamedTuple):
    """Prompts whose samples are drawn together."""

    prompts: list[Prompt]
    slots: list[int]  # its samples' places among all of them
    at_once: int | None = None  # how many of the prompts there are rows for; None is all. The others wait

    @property
    def capacity(self) -> Capacity:
        """A prompt is held until its last sample ends, so groups that wait need spare places."""
        counts = sorted((len(prompt.seeds) for prompt in self.prompts), reverse=True)
        at_once = self.at_once or len(counts)
        places = min(len(counts), at_once * (SPARE_PLACES if counts[0] > 1 else 1))
        longest = max(len(prompt.ids) for prompt in self.prompts)
        return Capacity(
            places, counts[0], sum(counts[:at_once]), longest, max(prompt.max_tokens for prompt in self.prompts)
        )


Method = Callable[[Scorer, GenerationBatch, SamplingParams, Agree], tuple[list[Sample], int]]


class TokenSampler:
    """The samples of a generation batch.

    With a `lag`, a token is read only once that many more are queued, so the device never waits for the host. A row
    that has stopped then goes on for as many tokens, which are thrown away.
    """

    def __init__(self, prompts: Sequence[Prompt], settings: SamplingParams, lag: int = 0) -> None:
        self.uniforms: list[NDArray[np.float64]] = []
        self.samples: list[Sample] = []
        self.settings = settings
        self._lag = lag
        self._drawn: list[int] = []  # tokens, read or not
        self._unread: deque[tuple[Sequence[int], Download]] = deque()
        for prompt in prompts:
            self.add(prompt)

    def add(self, prompt: Prompt) -> None:
        """Its samples get the next numbers."""
        for seed in prompt.seeds:
            # numpy promises that RandomState's streams never change.
            self.uniforms.append(np.random.RandomState(seed).random_sample(prompt.max_tokens))
            self.samples.append(Sample())
            self._drawn.append(0)

    def is_whole(self, row: int) -> bool:
        """Whether all its tokens have been drawn, and read."""
        return self.samples[row].stopped or len(self.samples[row].ids) == len(self.uniforms[row])

    def is_going(self, row: int) -> bool:
        return not self.samples[row].stopped and self._drawn[row] < len(self.uniforms[row])

    def draw(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Returns the rows' next tokens, on the device."""
        sampling = self.settings.sampling
        logits = logits[:, : self.settings.vocabulary] / (sampling.temperature or 1)
        if (kept := allowed(logits, sampling)) is not None:
            logits = logits.masked_fill(~kept, -torch.inf)
        log_probs = logits.log_softmax(-1)  # [rows, vocabulary]
        if sampling.temperature:
            shares = log_probs.exp()
            entropies = -torch.linalg.vecdot(shares, log_probs.clamp(min=-1e4))
            ids = self._invert(shares.cumsum_(-1), rows)
        else:
            entropies = log_probs.new_zeros(len(rows))
            ids = logits.argmax(-1)
        if self.settings.forced:
            ids = on_device([self.settings.forced[row][self._drawn[row]] for row in rows], ids.device)
        chosen = log_probs.gather(1, ids[:, None])[:, 0]
        results = torch.stack([ids.float(), chosen, entropies], 1)  # fp32 holds ids below 2^24 exactly
        self._unread.append((rows, Download(results)))
        for row in rows:
            self._drawn[row] += 1
        self.read(leaving=self._lag)
        return ids

    def read(self, leaving: int = 0) -> None:
        """Adds the tokens that were drawn to their samples, but for the last `leaving`."""
        while len(self._unread) > leaving:
            rows, results = self._unread.popleft()
            for row, (token, log_prob, entropy) in zip(rows, results.tolist(), strict=True):
                if not self.samples[row].stopped:
                    self._add(self.samples[row], int(token), log_prob, entropy)

    def _add(self, sample: Sample, token: int, log_prob: float, entropy: float) -> None:
        if not np.isfinite(log_prob):
            raise RunError("The model's output is not finite while sampling.\n  Lower optimizer.learning_rate.")
        sample.ids.append(token)
        sample.log_probs.append(log_prob)
        sample.entropy += entropy
        sample.stopped = token in self.settings.stop_ids
        if self.settings.watch:
            self.settings.watch(sample)

    def _invert(self, cumulative: Tensor, rows: Sequence[int]) -> Tensor:
        uniforms = on_device(
            [[self.uniforms[row][self._drawn[row]]] for row in rows], cumulative.device, cumulative.dtype
        )
        point = uniforms.clamp(max=1 - 2**-23) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, point, right=True)[:, 0].clamp(max=cumulative.shape[1] - 1)


def can_use_cache(scorer: Scorer) -> bool:
    """Not where RoPE's frequencies change with the length: cached keys would go stale."""
    path = scorer.path
    return path.layout == "tree" and path.chunked_head and path.decodes and not rope_group(scorer.config, 1)


@dataclass(frozen=True)
class Generate:
    """The Scorer's job of sampling one generation batch. It gives the samples, and how many tokens were computed."""

    method: Method
    batch: GenerationBatch
    settings: SamplingParams
    agree: Agree

    def run(self, scorer: Scorer) -> tuple[list[Sample], int]:
        return self.method(scorer, self.batch, self.settings, self.agree)


def sample_with_cache(
    scorer: Scorer, batch: GenerationBatch, settings: SamplingParams, agree: Agree
) -> tuple[list[Sample], int]:
    """The samples, prompt after prompt, and how many tokens were computed. Only within the Scorer's forward pass."""
    prompts = batch.prompts
    draws = TokenSampler(prompts, settings, LAG.get(scorer.device.type, 0))
    chat_cache = settings.chat_cache if scorer.path.carries_prefixes else None
    decoder = Decoder(scorer, batch.capacity, chat_cache.cache if chat_cache else None)
    waiting = Waiting(prompts, decoder)
    while agree(bool(waiting or decoder)):
        if admitted := waiting.admit():
            rows, logits = admitted
        elif decoder:
            rows, logits = decoder.step()
        else:
            decoder.idle()
            continue
        decoder.feed(draws.draw(logits, rows), draws.is_going)
    draws.read()
    if chat_cache and len(draws.samples) == 1:
        computed = np.array([*prompts[0].ids, *draws.samples[0].ids[:-1]], np.int32)
        chat_cache.cache = decoder.cache.as_prefix(computed, place=0, prompt_tokens=len(prompts[0].ids))
    return draws.samples, decoder.computed_tokens


class Waiting:
    """A generation batch's prompts that have no rows yet."""

    def __init__(self, prompts: Sequence[Prompt], decoder: Decoder) -> None:
        bounds = pairwise(accumulate((len(prompt.seeds) for prompt in prompts), initial=0))
        self._groups = deque((prompt.ids, range(*bound)) for prompt, bound in zip(prompts, bounds, strict=True))
        self._decoder = decoder

    def __bool__(self) -> bool:
        return bool(self._groups)

    def admit(self) -> tuple[list[int], Tensor] | None:
        """Starts those that there is room for, if a pass over them is worth it. Gives their samples and logits."""
        decoder = self._decoder
        if not (entering := [self._groups.popleft() for _ in range(self._entering())]):
            return None
        is_first = not decoder.computed_tokens
        logits = decoder.admit([ids for ids, _ in entering], [group for _, group in entering])
        if is_first and self and decoder.scorer.path.carries_prefixes:  # what the prompts share is not computed again
            first = entering[0][0]
            length = max(shared_prefix(first, ids) for ids, _ in self._groups)
            decoder.known = decoder.cache.as_prefix(first[:length], place=0, prompt_tokens=length)
        return [row for _, group in entering for row in group], logits

    def _entering(self) -> int:
        if not self:
            return 0
        decoder = self._decoder
        first = islice(self._groups, len(decoder.free_places()))
        fitting = [total for total in accumulate(len(group) for _, group in first) if total <= decoder.free_rows]
        are_many = bool(fitting) and fitting[-1] >= REFILL_AT * decoder.cache.capacity.rows
        return len(fitting) if are_many or not decoder or len(fitting) == len(self._groups) else 0


def sample_with_generate(
    scorer: Scorer, batch: GenerationBatch, settings: SamplingParams, agree: Agree
) -> tuple[list[Sample], int]:
    """The same through transformers' `generate`, for one prompt, so that there is no padding."""
    draws = TokenSampler(batch.prompts, settings)
    (prompt,) = batch.prompts
    model = scorer.model
    ids = torch.from_numpy(np.tile(prompt.ids, (len(prompt.seeds), 1))).long().to(scorer.device)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        if rows := list(filter(draws.is_going, range(len(ids)))):
            draws.draw(logits[rows].float(), rows)
        chosen = torch.tensor([[sample.ids[-1]] for sample in draws.samples], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

    def is_done(*_: Any, **__: Any) -> Tensor:
        return torch.full([len(ids)], not agree(any(map(draws.is_going, range(len(ids))))), device=ids.device)

    path = scorer.path
    own = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=settings.sampling.max_new_tokens, use_cache=True)
    scorer.use(Path())
    scorer.forget_lengths()
    try:
        hooks = {"logits_processor": [choose], "stopping_criteria": [is_done]}
        whole = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), synced_gpus=False, **hooks)
    finally:
        model.generation_config = own
        scorer.use(path)
    return draws.samples, whole.numel() - len(ids)


def sample_without_cache(
    scorer: Scorer, batch: GenerationBatch, settings: SamplingParams, agree: Agree
) -> tuple[list[Sample], int]:
    """The same by computing each row again for every token, which is slow, and right for any model."""
    draws = TokenSampler(batch.prompts, settings)
    (prompt,) = batch.prompts
    computed = 0
    while agree(bool(rows := list(filter(draws.is_going, range(len(prompt.seeds)))))):
        so_far = [[*prompt.ids, *draws.samples[row].ids] for row in rows] or [[0]]
        padded = padded_batch([Example("", (TokenSequence.of(ids, [0.0] * len(ids)),)) for ids in so_far])
        head = scorer.head(scorer.inputs(padded), np.arange(1, len(so_far) + 1) * len(so_far[0]) - 1)
        if rows:
            draws.draw(head.logits(), rows)
            computed += padded.input_ids.size
    return draws.samples, computed


@dataclass(frozen=True)
class GenerateAgrees:
    """The Scorer's job of seeing whether `generate` draws from the distribution that the forward pass gives.

    For some families it does not: it numbers their positions differently, or their cache is faulty.
    """

    def run(self, scorer: Scorer) -> bool:
        batch = GenerationBatch([Prompt(np.arange(10, 22, dtype=np.int32), [(0,), (1,)], 3)], [])
        settings = SamplingParams(Sampling(max_new_tokens=3), stop_ids=(), forced=[[30, 31, 32], [40, 41, 42]])
        expected, _ = sample_without_cache(scorer, batch, settings, bool)
        return draws_alike(scorer, expected, lambda: sample_with_generate(scorer, batch, settings, bool)[0])


def draws_alike(scorer: Scorer, expected: list[Sample], shortcut: Callable[[], list[Sample]]) -> bool:
    """Whether another way of sampling works, and gives the same forced tokens the expected log-probabilities."""
    try:
        found = shortcut()
    except Exception as error:  # a model that we do not know may fail in any way
        if is_out_of_memory(error):
            raise
        return False
    differences = np.subtract([one.log_probs for one in found], [one.log_probs for one in expected])
    return bool(np.abs(differences).mean() <= _TOLERANCE[scorer.compute_dtype])
