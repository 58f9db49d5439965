"""A few short sequences through a model on a given path, and how far the scores and gradients are from the stock ones.

The gradients are those of the head and of the last two layers that train, and of the last with a token mixer. So they
have come back through every kind of shortcut, and not through so many layers that half precision would drown a fault.
They are taken with `autograd.grad`, which leaves nothing in the parameters or in an engine's buffers.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer, SharedPrefix
from ftcli.data.shared_prefix import without_prefix
from ftcli.errors import first_line, is_out_of_memory
from ftcli.forward.attention.dispatch import UnsupportedError
from ftcli.forward.decoder import Decoder
from ftcli.forward.kv_cache import Capacity
from ftcli.forward.scorer import Path, Score, Scorer, WeightedSums
from ftcli.forward.transfer import on_device
from ftcli.model.structure import head_of, text_blocks

PROBE_TEXT = (
    "The ferry left at nine, so Ada walked north past the old mill and counted 47 boats before it began to rain."
)
# Slices of the probe's tokens. They fork early and late, one ends inside another, and one has a root of its own.
_SLICES = [[(0, 13)], [(0, 6), (14, 19)], [(0, 9)], [(0, 2), (17, 24)], [(11, 18)]]
_UNSCORED = 5  # tokens, of those that the first three sequences share
_BEFORE_AN_IMAGE = 2  # tokens
_DECODED = 3  # tokens at the end of each sequence
_MOST_TOLERATED = 0.5  # in a gradient, however noisy the model: a lost one is off by 1


def probe_examples(ids: list[int], images: Sequence[list[int]] = ()) -> list[Example]:
    """`ids` are PROBE_TEXT's tokens, and `images` those of two. The third row differs from the first by its image."""
    inserted = [images[0], images[0], images[1], [], images[1]] if images else [[]] * len(_SLICES)
    return [_example(row, 1, image) for row, image in zip(_rows(ids), inserted, strict=True)]


def prompted_examples(ids: list[int], images: Sequence[list[int]] = ()) -> list[Example]:
    """Sequences that begin with one prompt, which is not scored."""
    return [_example(row, _UNSCORED, images[0] if images else []) for row in _rows(ids)[:3]]


def _rows(ids: list[int]) -> list[list[int]]:
    return [[ids[i % len(ids)] for span in spans for i in range(*span)] for spans in _SLICES]


def _example(row: list[int], unscored: int, image: list[int]) -> Example:
    weights = [0.0] * unscored + [1.0] * (len(row) - unscored)
    ids = row[:_BEFORE_AN_IMAGE] + image + row[_BEFORE_AN_IMAGE:]
    weights = weights[:_BEFORE_AN_IMAGE] + [0.0] * len(image) + weights[_BEFORE_AN_IMAGE:]
    return Example("probe", (TokenSequence.of(ids, weights),))


class Reading(NamedTuple):
    """A model's scores and gradients on the probe."""

    scores: Tensor  # sequence after sequence, on the CPU
    gradients: dict[str, Tensor]  # of their mean; none if nothing trains


class Distance(NamedTuple):
    """How far a reading is from the stock one, or may be."""

    scores: float  # the mean difference
    gradients: float  # that of the worst tensor, relative to its norm
    failure: str = ""  # why there is no reading

    def beyond(self, tolerance: "Distance") -> str:
        """What is wrong, in words; nothing if it is within the tolerance."""
        if self.failure:
            return self.failure
        if not self.scores <= tolerance.scores:
            return f"its scores differ by {self.scores:.1e}"
        return "" if self.gradients <= tolerance.gradients else f"its gradients differ by {self.gradients:.1e}"

    def times(self, factor: float) -> "Distance":
        return Distance(factor * self.scores, factor * self.gradients)

    def at_least(self, other: "Distance") -> "Distance":
        gradients = min(max(self.gradients, other.gradients), _MOST_TOLERATED)
        return Distance(max(self.scores, other.scores), gradients)


@dataclass
class Probe:
    """Runs the same few sequences on each path, for the self-check to compare."""

    scorer: Scorer
    score: Score
    share: Callable[[Any], Any]  # gives every rank the first one's value
    examples: list[Example]

    def read(self, path: Path, summed: bool = False, prefix_apart: bool = False) -> Reading:
        """With `summed`, the gradients come by way of WeightedSums. With `prefix_apart`, a prompt has its own pass."""
        self.scorer.use(path)
        packer = Packer(path.layout, budget=0)
        targets = sum(example.sequences[0].targets for example in self.examples)
        rows: list[Tensor] = []
        gradients: dict[str, Tensor] = {}
        for micro in self._passes(packer):
            batch = packer.batch(micro)
            first = micro[0].sequences[0]
            prefix = SharedPrefix(first.ids[: np.flatnonzero(first.weights)[0] - 1])
            batch = without_prefix(batch, prefix) if prefix_apart else batch
            with torch.enable_grad(), _watched_parameters(self.scorer) as watched:
                scores = self.score(WeightedSums(batch))[0] if summed else self.score(batch).log_probs
                loss = scores.sum() / targets
            if loss.requires_grad and watched:
                cut = prefix.computed[self.scorer].originals if prefix_apart else {}
                for name, gradient in _gradients(loss, watched, cut):
                    gradients[name] = gradient.float() + gradients.get(name, 0)
            in_order = np.argsort(batch.targets.sequence, kind="stable")
            rows.append(loss.detach().cpu()[None] if summed else scores.detach().cpu()[in_order])
        return Reading(self.share(torch.cat(rows).sum() if summed else torch.cat(rows)), gradients)

    def _passes(self, packer: Packer) -> list[list[Example]]:
        """Plain rows share nothing, so with an image in each, all at once would take more memory than training."""
        if packer.layout == "padded" and self.examples[0].image_ids:
            return [self.examples[start : start + 2] for start in range(0, len(self.examples), 2)]
        return packer.cut(self.examples) if packer.layout == "single" else [self.examples]

    def distance(self, path: Path, stock: Reading, summed: bool = False, prefix_apart: bool = False) -> Distance:
        """How far the path's scores and gradients are from the stock ones."""

        def measure() -> Distance:
            reading = self.read(path, summed, prefix_apart)
            scores = float((reading.scores - (stock.scores.mean() if summed else stock.scores)).abs().mean())
            return Distance(scores, self.share(_worst_error(reading.gradients, stock.gradients)))

        return _unless_it_fails(measure)

    def decoding_distance(self, path: Path, stock: Reading) -> Distance:
        """The same for each sequence's last few scores, when they are computed a token at a time."""
        sequences = [example.sequences[0] for example in self.examples]
        expected = torch.stack([own[-_DECODED:] for own in stock.scores.split([one.targets for one in sequences])])

        def measure() -> Distance:
            self.scorer.use(path)
            found = self.share(self.score(_Decode([one.ids for one in sequences])).cpu())
            return Distance(float((found - expected).abs().mean()), 0.0)

        return _unless_it_fails(measure)


@dataclass(frozen=True)
class _Decode:
    """The Scorer's job of giving the log-probabilities of these rows' last tokens, as the sampler would."""

    rows: list[Any]

    def run(self, scorer: Scorer) -> Tensor:
        prompts = [row[:-_DECODED] for row in self.rows]
        count = len(prompts)
        decoder = Decoder(scorer, Capacity(count, 1, count, max(map(len, prompts)), _DECODED))
        ids = on_device(np.stack([row[-_DECODED:] for row in self.rows]), scorer.device, torch.int64)
        logits = [decoder.admit(prompts, [[row] for row in range(count)])]
        for place in range(_DECODED - 1):
            decoder.feed(ids[:, place], lambda _: True)
            logits.append(decoder.step()[1].clone())
        scorer.state_bytes = sum(state.bytes_per_row for state in decoder.memory.states.values())
        return torch.stack(logits, 1).log_softmax(-1).gather(2, ids[..., None])[..., 0]


def _gradients(loss: Tensor, watched: dict[str, Tensor], cut: dict[Tensor, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """`cut` has a cached prefix's keys and values by their copies. What reaches those goes on through the prefix."""
    parameters = list(watched.values())
    found = torch.autograd.grad(loss, [*parameters, *cut], allow_unused=True)
    parts = list(zip(watched, found, strict=False))
    if reached := {cut[copy]: one for copy, one in zip(cut, found[len(watched) :], strict=True) if one is not None}:
        rest = torch.autograd.grad(list(reached), parameters, list(reached.values()), allow_unused=True)
        parts += zip(watched, rest, strict=True)
    return ((name, gradient) for name, gradient in parts if gradient is not None)


def _unless_it_fails(measure: Callable[[], Distance]) -> Distance:
    try:
        return measure()
    except UnsupportedError as error:
        return Distance(np.inf, np.inf, str(error))
    except Exception as error:  # a model that we do not know may fail in any way
        if is_out_of_memory(error):
            raise
        return Distance(np.inf, np.inf, f"it fails ({first_line(error)[:80]})")


def _worst_error(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """A gradient that is next to nothing, such as a key bias's, is all rounding. It is measured against the others."""
    if not expected:
        return 0.0
    norms = torch.stack([gradient.norm() for gradient in expected.values()])
    errors = torch.stack([(found.get(name, 0) - gradient).norm() for name, gradient in expected.items()])
    return float((errors / norms.clamp(min=0.02 * norms.median()).clamp(min=1e-30)).max())


@contextmanager
def _watched_parameters(scorer: Scorer) -> Iterator[dict[str, Tensor]]:
    """Collects the parameters during a forward pass, which is the only time that a sharded model has them whole."""
    watched: dict[str, Tensor] = {}
    model = scorer.model
    mixers = set(scorer.mixers.modules)
    trained = [block for block in text_blocks(model) if any(p.requires_grad for p in block.parameters())]
    with_mixer = [block for block in trained if mixers.intersection(block.modules())]
    layers = list(dict.fromkeys([*with_mixer[-1:], *trained[-2:]]))

    def watch(module: nn.Module | None, prefix: str, *_: object) -> None:
        for name, parameter in module.named_parameters(prefix) if module is not None else ():
            is_one_expert = re.search(r"experts\.\d", name)  # rounding may send its only token elsewhere
            if parameter.requires_grad and not is_one_expert:
                watched[name] = parameter

    with ExitStack() as hooks:
        first_to_run = model.get_input_embeddings()
        hooks.enter_context(first_to_run.register_forward_pre_hook(partial(watch, head_of(model), "head")))
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(watch, layer, str(index))))
        yield watched
