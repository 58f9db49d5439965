"""A head's scores for its targets, without a tokens x vocabulary tensor.

Only positions that predict a target are visited, a chunk at a time, and a chunk's logits do not outlive it. So its
gradient is taken at once wherever that can be done, and multiplied by a number that comes later:

    the loss is a weighted sum of the scores     the sum's gradient, for the hidden states and for the head
    any other loss, under a frozen head          each score's slope, which depends on one hidden state alone
    any other loss, under a head that trains     the logits are made again in the backward pass
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ftcli.data.packing import Indices, Targets
from ftcli.forward.compile import Compiler
from ftcli.forward.head.logits import Head, Transform
from ftcli.forward.transfer import on_device

CHUNK_LOGITS = 1 << 24  # 64 MiB in fp32
CHUNK_ROWS_AT_LEAST = 256  # with fewer, reading the head's weight would take longer than using it
COMPILED_CHUNKS = 4  # how many times as large a compiled chunk is on a GPU, since it makes no fp32 copies
CACHED_LOGITS = 1 << 19  # a CPU reads a chunk in pieces of this size, which stay in its cache
_FORKS_WORTH_A_COPY = 1 / 8  # of a chunk's rows

_Read = Callable[..., tuple[Tensor, Tensor]]  # `_read`, compiled or not


class Readout:
    """What is read from logits that have a row for each target: its score, and one more value, without a gradient.

    Here those are its log-probability, and whether it is the first choice.
    """

    beside: Sequence[Head] = ()  # other models' logits for the same rows, which `read` gets as well

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        return -F.cross_entropy(logits, ids, reduction="none"), logits.argmax(-1) == ids


class _Chunk(NamedTuple):
    """Some distinct targets, with their rows of each head's inputs."""

    sources: Indices
    ids: Tensor
    inputs: Sequence[Tensor]
    beside: Sequence[Sequence[Tensor]]


def each_score(head: Head, readout: Readout, targets: Targets, compiler: Compiler) -> tuple[Tensor, Tensor]:
    """Each target's score and other value. `head` has a row for each of `targets.distinct`."""
    reader = _read_chunk
    if torch.is_grad_enabled() and head.trained:
        reader = partial(checkpoint, _read_chunk, use_reentrant=False)
    elif torch.is_grad_enabled() and any(x.requires_grad for x in head.inputs):
        reader = _read_with_slopes
    chunks = _chunks(head, readout, targets, compiler)
    scores, extra = _joined(compiler.attempt(_read, partial(reader, head, readout, chunk)) for chunk in chunks)
    rows = on_device(targets.distinct.of_target, scores.device)
    return scores[rows], extra[rows]


def weighted_sums(head: Head, readout: Readout, targets: Targets, compiler: Compiler) -> tuple[Tensor, Tensor]:
    """The same, each times its target's weight and summed. No logits are made twice, whatever trains."""
    device = head.inputs[0].device
    if not (torch.is_grad_enabled() and (head.trained or any(x.requires_grad for x in head.inputs))):
        weights = on_device(targets.weights, device)
        scores, extra = each_score(head, readout, targets, compiler)
        return (weights * scores).sum(), (weights * extra).sum()

    weights = on_device(np.bincount(targets.distinct.of_target, targets.weights), device, torch.float32)
    chunks = list(_chunks(head, readout, targets, compiler))
    results = []
    by_chunk = []
    of_weights: list[Tensor] = []
    for chunk, own_weights in zip(chunks, weights.split([len(chunk.sources) for chunk in chunks]), strict=True):
        leaves = [x.detach().requires_grad_() for x in chunk.inputs]
        products = _products(head, leaves, chunk.sources)
        *result, slopes = compiler.attempt(_read, partial(_slopes, head, readout, chunk, products, own_weights))
        gradients = torch.autograd.grad(products, [*leaves, *head.trained], slopes)
        del products, slopes
        results.append((result[0], result[1]))
        by_chunk.append(gradients[: len(leaves)])
        of_weights = _added(of_weights, gradients[len(leaves) :])
        del gradients
    scores, extra = _joined(results)
    known = [*map(torch.cat, zip(*by_chunk, strict=True)), *of_weights]
    return _with_gradients((weights * scores).sum(), [*head.inputs, *head.trained], known), (weights * extra).sum()


def _added(totals: list[Tensor], parts: Sequence[Tensor]) -> list[Tensor]:
    """In fp32, and in place."""
    return (
        [total.add_(part) for total, part in zip(totals, parts, strict=True)] if totals else [p.float() for p in parts]
    )


def _chunks(head: Head, readout: Readout, targets: Targets, compiler: Compiler) -> Iterator[_Chunk]:
    """As few as will do, and of even size."""
    most = max(CHUNK_ROWS_AT_LEAST, CHUNK_LOGITS // head.vocabulary)
    most *= COMPILED_CHUNKS if compiler.is_on and head.inputs[0].is_cuda else 1
    sources = np.array_split(targets.distinct.source, max(1, -(-len(targets.distinct.ids) // most)))
    sizes = list(map(len, sources))
    ids = on_device(targets.distinct.ids, head.inputs[0].device).split(sizes)
    own, *beside = (zip(*(x.split(sizes) for x in one.inputs), strict=True) for one in (head, *readout.beside))
    return (
        _Chunk(where, wanted, rows, others)
        for where, wanted, rows, *others in zip(sources, ids, own, *beside, strict=True)
    )


def _products(head: Head, inputs: Sequence[Tensor], sources: Indices) -> Tensor:
    """At a fork, one hidden state predicts several targets. Its row is made once, if that saves more than it copies."""
    _, firsts, of_row = np.unique(sources, return_index=True, return_inverse=True)
    if len(sources) - len(firsts) < max(1, _FORKS_WORTH_A_COPY * len(sources)):
        return head.products(*inputs)
    device = inputs[0].device
    return head.products(*(x[on_device(firsts, device)] for x in inputs))[on_device(of_row, device)]


def _read(readout: Readout, transforms: list[Transform], ids: Tensor, *products: Tensor) -> tuple[Tensor, Tensor]:
    """All that follows the heads' products. It is what is compiled."""
    own, *beside = [transform(one) for transform, one in zip(transforms, products, strict=True)]
    return readout.read(own, ids, *beside)


def _pieces(head: Head, readout: Readout, chunk: _Chunk, products: Tensor) -> tuple[list[Transform], list[Any]]:
    """The arguments of `_read`: the transforms, and each piece's ids and products."""
    size = max(1, CACHED_LOGITS // head.vocabulary if products.is_cpu else len(products))
    beside = (_products(one, rows, chunk.sources) for one, rows in zip(readout.beside, chunk.beside, strict=True))
    pieces = zip(*(x.split(size) if len(x) > size else [x] for x in (chunk.ids, products, *beside)), strict=True)
    return [one.transform for one in (head, *readout.beside)], list(pieces)


def _read_chunk(head: Head, readout: Readout, chunk: _Chunk, read: _Read) -> tuple[Tensor, Tensor]:
    transforms, pieces = _pieces(head, readout, chunk, _products(head, chunk.inputs, chunk.sources))
    return _joined(read(readout, transforms, *piece) for piece in pieces)


def _read_with_slopes(head: Head, readout: Readout, chunk: _Chunk, read: _Read) -> tuple[Tensor, Tensor]:
    leaves = [x.detach().requires_grad_() for x in chunk.inputs]
    products = head.products(*leaves)  # a row for each target, since each has a slope of its own
    ones = torch.ones(len(products), device=products.device)
    scores, extra, slopes = _slopes(head, readout, chunk, products, ones, read)
    return _with_gradients(scores, chunk.inputs, torch.autograd.grad(products, leaves, slopes)), extra


def _slopes(
    head: Head, readout: Readout, chunk: _Chunk, products: Tensor, weights: Tensor, read: _Read
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, the other values, and the gradient of the scores' weighted sum with respect to the products."""
    transforms, pieces = _pieces(head, readout, chunk, products.detach())
    results = []
    slopes = []
    for (ids, own, *beside), upstream in zip(pieces, weights.split([len(one[0]) for one in pieces]), strict=True):
        scores, extra = read(readout, transforms, ids, leaf := own.detach().requires_grad_(), *beside)
        results.append((scores.detach(), extra))
        slopes += torch.autograd.grad(scores, leaf, upstream)
    return *_joined(results), slopes[0] if len(slopes) == 1 else torch.cat(slopes, out=products.detach())


def _with_gradients(value: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """`value` is a number, or has one for each row of the inputs."""
    result: Tensor = _Known.apply(value, gradients, *inputs)  # type: ignore[no-untyped-call]
    return result


class _Known(torch.autograd.Function):
    """A value whose gradients have been computed already."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: Sequence[Tensor], *_: Tensor) -> Tensor:
        context.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * upstream[..., None] for gradient in context.saved_tensors)


def _joined(results: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    scores, extra = zip(*results, strict=True)
    return (scores[0], extra[0]) if len(scores) == 1 else (torch.cat(scores), torch.cat(extra))
