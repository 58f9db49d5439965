"""Sampling's entries in the table of optimizations, with the check of each."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ftcli.forward.probe import Probe
from ftcli.forward.scorer import Scorer
from ftcli.forward.tolerances import TOLERANCES, scores_fault
from ftcli.forward.transfer import on_device
from ftcli.forward.verify import Optimization, RunFacts
from ftcli.generation.batching import CacheBudget, GenerationBatch
from ftcli.generation.decode_loop import sample_with_cache
from ftcli.generation.decoder import Decoder
from ftcli.generation.episodes import Episodes
from ftcli.generation.kv_cache import Capacity
from ftcli.generation.sampler import Method, sample_with_generate, sample_without_cache
from ftcli.generation.turn_scheduler import sample_turns
from ftcli.generation.types import Episode, Prompt, Sample, SamplingParams
from ftcli.model.positions import rope_depends_on_length
from ftcli.recipe.sampling import Sampling

_DECODED = 5  # tokens, at the end of each of the probe's sequences. The last two come from any CUDA graph
_FIRST_TURN = Prompt(np.arange(10, 22, dtype=np.int32), [(0,), (1,)], 3)
_SECOND_TURN = Prompt(np.array([*_FIRST_TURN.ids, 30, 31, 32, 40, 41, 42, 43], np.int32), [(0,)], 3)
_ROOM_FOR_TURNS = CacheBudget(cached=256, prompts=256)
_FORCED = SamplingParams(Sampling(max_new_tokens=3), stop_ids=(), forced=[[30, 31, 32], [40, 41, 42]])


def _check_decoding(probe: Probe) -> str:
    """Computes the last few scores of each sequence a token at a time, and compares them with the stock model's."""
    sequences = [example.sequences[0] for example in probe.examples]
    by_sequence = probe.reference.scores.split([sequence.targets for sequence in sequences])
    expected = torch.stack([scores[-_DECODED:] for scores in by_sequence])

    def decode(scorer: Scorer) -> Tensor:
        prompts = [sequence.ids[:-_DECODED] for sequence in sequences]
        count = len(prompts)
        decoder = Decoder(scorer, Capacity(count, 1, count, max(map(len, prompts)), _DECODED))
        ids = on_device(np.stack([sequence.ids[-_DECODED:] for sequence in sequences]), scorer.device, torch.int64)
        logits = [decoder.admit(prompts, [[row] for row in range(count)])]
        for place in range(_DECODED - 1):
            decoder.feed(ids[:, place], lambda _: True)
            logits.append(decoder.step()[1].clone())
        return torch.stack(logits, 1).log_softmax(-1).gather(2, ids[..., None])[..., 0]

    found = probe.share(probe.scorer(decode).cpu())
    return scores_fault(found, expected, 3 * probe.tolerance.scores)


def _check_generate(probe: Probe) -> str:
    """Checks transformers' `generate`, which for some families numbers positions differently or has a faulty cache."""

    def generate(scorer: Scorer) -> list[Sample]:
        return sample_with_generate(scorer, GenerationBatch([_FIRST_TURN], []), _FORCED)[0]

    return _sampling_fault(probe, generate, sample_without_cache, _FIRST_TURN)


def _check_second_turn(probe: Probe) -> str:
    """Samples an episode's second turn in the row that its first turn left, and compares it with a new row's."""
    first = _FIRST_TURN._replace(seeds=_SECOND_TURN.seeds)

    def two_turns() -> Episode[Sample]:
        yield first
        sample: Sample = yield _SECOND_TURN
        return sample

    def with_kept_row(scorer: Scorer) -> list[Sample]:
        episodes = Episodes([[two_turns()]])
        params = _FORCED._replace(forced=[_FORCED.forced[0]] * 2)
        sample_turns(scorer, episodes, params, _ROOM_FOR_TURNS)
        return [episodes.results[0]]

    return _sampling_fault(probe, with_kept_row, sample_with_cache, _SECOND_TURN)


def _sampling_fault(probe: Probe, shortcut: Callable[[Scorer], list[Sample]], reference: Method, prompt: Prompt) -> str:
    """Compares the log-probabilities that two ways of sampling give to the same forced tokens."""
    expected, _ = probe.scorer(lambda scorer: reference(scorer, GenerationBatch([prompt], []), _FORCED, bool))
    found = probe.scorer(shortcut)
    ours, theirs = (torch.tensor([sample.log_probs for sample in samples]) for samples in (found, expected))
    return probe.share(scores_fault(ours, theirs, TOLERANCES[probe.scorer.compute_dtype].sampling))


def _sampling_blocker(run: RunFacts) -> str | None:
    return None if run.samples or run.measures_drift else "the run does not sample"


def _repeated_sampling_blocker(run: RunFacts) -> str | None:
    return None if run.samples else "the run samples only to measure its drift"


def _cache_blocker(run: RunFacts) -> str | None:
    if rope_depends_on_length(run.config):
        return "RoPE changes with the length of a pass, so cached keys would go stale"
    return _sampling_blocker(run)


def _graphs_blocker(run: RunFacts) -> str | None:
    if not run.is_on_cuda:
        return "they are for NVIDIA GPUs"
    return "the model is sharded" if run.is_sharded else _repeated_sampling_blocker(run)


GENERATION_OPTIMIZATIONS = (
    Optimization(
        "kv_cache",
        "Sampling keeps a prompt's keys and values once for its whole group, and refills the rows that finish.",
        check=_check_decoding,
        requires=("prefix_tree", "chunked_head"),
        blocker=_cache_blocker,
        on_fault="warn if sampling",
        message="Samples come from transformers' generate, because this model fails the check of ftcli's cache: {}",
    ),
    Optimization(
        "stock_generate",
        "Sampling goes through transformers' `generate`. Without it, every token computes its whole row again.",
        check=_check_generate,
        fallback_for="kv_cache",
        blocker=_sampling_blocker,
    ),
    Optimization(
        "cuda_graphs",
        "A step of decoding is recorded once as a CUDA graph, and then replayed.",
        check=_check_decoding,
        requires=("kv_cache",),
        blocker=_graphs_blocker,
        on_fault="warn if sampling",
        message="Sampling is slower without CUDA graphs, whose check this model fails: {}",
    ),
    Optimization(
        "compiled_decoding",
        "The layers are compiled in a step of decoding too, with their attention.",
        check=_check_decoding,
        requires=("cuda_graphs", "compile"),
        on_fault="warn if sampling",
        message="Sampling is not compiled, because the compiled model fails its check: {}",
    ),
    Optimization(
        "kv_reuse",
        "An agent's keys and values are kept from one turn to the next.",
        check=_check_second_turn,
        requires=("kv_cache",),
        blocker=_repeated_sampling_blocker,
        on_fault="warn if sampling",
        message="This model's cache cannot be kept between turns, so each turn's prompt is computed again: {}",
    ),
)
