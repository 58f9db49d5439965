"""Computes a head's scores for its targets, without a tokens x vocabulary tensor.

Only positions that predict a target are visited, a chunk at a time, and a chunk's logits do not outlive it. So its
gradient is taken at once wherever that can be done, and multiplied by a number that comes later:

    the loss is a weighted sum of the scores     the sum's gradient, for the hidden states and for the head
    any other loss, under a frozen head          each score's slope, which depends on one hidden state alone
    any other loss, under a head that trains     the logits are made again in the backward pass
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple, TypeVar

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
FUSED_CHUNKS = (
    4  # how many times as large a chunk is on a GPU if it is read by a fused kernel, which makes no fp32 copies
)
CACHED_LOGITS = 1 << 19  # a CPU reads a chunk in pieces of this size, which stay in its cache
_FORKS_WORTH_A_COPY = 1 / 8  # of a chunk's rows

T = TypeVar("T")
_Read = Callable[..., tuple[Tensor, Tensor]]  # `_read`, compiled or not, or a kernel in its place


class Readout:
    """Reads a score and an extra value from each target's logits. The extra value has no gradient.

    This class reads the target's log-probability, and whether it is the likeliest token. Subclasses read other things.
    """

    beside: Sequence[Head] = ()  # other models' logits for the same rows, which `read` gets as well
    columns: Sequence[Tensor] = ()  # each with a row for every distinct target, which `read` gets after those

    def read(self, logits: Tensor, ids: Tensor, *beside: Tensor) -> tuple[Tensor, Tensor]:
        return -F.cross_entropy(logits, ids, reduction="none"), logits.argmax(-1) == ids

    def for_targets(self, rows: slice) -> "Readout":
        """Returns the readout for only some of a batch's targets. If it has columns, those must not be merged."""
        part = copy(self)
        if self.columns:
            part.columns = [column[rows] for column in self.columns]
        return part


class _Chunk(NamedTuple):
    """Some distinct targets, with their rows of each head's inputs."""

    sources: Indices
    ids: Tensor
    inputs: Sequence[Tensor]
    beside: Sequence[Sequence[Tensor]]
    columns: Sequence[Tensor]


def each_score(head: Head, readout: Readout, targets: Targets, compiler: Compiler) -> tuple[Tensor, Tensor]:
    """Returns each target's score and extra value. `head` has a row for each of `targets.distinct`."""
    read = _reader(head, readout)
    reader = _read_chunk
    if torch.is_grad_enabled() and head.trained:
        reader = partial(checkpoint, _read_chunk, use_reentrant=False)
    elif torch.is_grad_enabled() and any(x.requires_grad for x in head.inputs):
        reader = _read_with_slopes if read is _read else _read_with_kernel
    chunks = _chunks(head, readout, targets, compiler)
    scores, extra = _joined(_attempt(compiler, read, partial(reader, head, readout, chunk)) for chunk in chunks)
    rows = on_device(targets.distinct.of_target, scores.device)
    return scores[rows], extra[rows]


def weighted_sums(head: Head, readout: Readout, targets: Targets, compiler: Compiler) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sums of the targets' scores and extra values, by their weights. No logits are made twice.

    The third result is each target's score, without a gradient.
    """
    device = head.inputs[0].device
    read = _reader(head, readout)
    has_gradient = torch.is_grad_enabled() and (head.trained or any(x.requires_grad for x in head.inputs))
    # Under a frozen head, a kernel's slopes are weighted after the head's product, where they are far fewer.
    if not has_gradient or (read is not _read and not head.trained):
        weights = on_device(targets.weights, device)
        scores, extra = each_score(head, readout, targets, compiler)
        return (weights * scores).sum(), (weights * extra).sum(), scores.detach()

    weights = on_device(np.bincount(targets.distinct.of_target, targets.weights), device, torch.float32)
    chunks = list(_chunks(head, readout, targets, compiler))
    results = []
    by_chunk = []
    of_weights: list[Tensor] = []
    for chunk, chunk_weights in zip(chunks, weights.split([len(chunk.sources) for chunk in chunks]), strict=True):
        leaves = [x.detach().requires_grad_() for x in chunk.inputs]
        products = _products(head, leaves, chunk.sources)
        *result, slopes = _attempt(compiler, read, partial(_slopes, head, readout, chunk, products, chunk_weights))
        gradients = torch.autograd.grad(products, [*leaves, *head.trained], slopes)
        del products, slopes
        results.append((result[0], result[1]))
        by_chunk.append(gradients[: len(leaves)])
        of_weights = _added(of_weights, gradients[len(leaves) :])
        del gradients
    scores, extra = _joined(results)
    known = [*map(torch.cat, zip(*by_chunk, strict=True)), *of_weights]
    total = _with_gradients((weights * scores).sum(), [*head.inputs, *head.trained], known)
    return total, (weights * extra).sum(), scores[on_device(targets.distinct.of_target, device)]


def _added(totals: list[Tensor], parts: Sequence[Tensor]) -> list[Tensor]:
    """Adds each part to its total in place, in fp32. The first parts become the totals."""
    if not totals:
        return [part.float() for part in parts]
    return [total.add_(part) for total, part in zip(totals, parts, strict=True)]


def _chunks(head: Head, readout: Readout, targets: Targets, compiler: Compiler) -> Iterator[_Chunk]:
    """Cuts the distinct targets into as few chunks as will do, of even size."""
    max_rows = max(CHUNK_ROWS_AT_LEAST, CHUNK_LOGITS // head.vocabulary)
    if head.inputs[0].is_cuda and (compiler.is_on or _reader(head, readout) is not _read):
        max_rows *= FUSED_CHUNKS
    sources = np.array_split(targets.distinct.source, max(1, -(-len(targets.distinct.ids) // max_rows)))
    sizes = list(map(len, sources))
    ids = on_device(targets.distinct.ids, head.inputs[0].device).split(sizes)
    by_head = (zip(*(x.split(sizes) for x in each.inputs), strict=True) for each in (head, *readout.beside))
    columns = [column.split(sizes) for column in readout.columns]
    for number, (inputs, *beside) in enumerate(zip(*by_head, strict=True)):
        yield _Chunk(sources[number], ids[number], inputs, beside, [column[number] for column in columns])


def _products(head: Head, inputs: Sequence[Tensor], sources: Indices) -> Tensor:
    """Returns the output layer's products, with a row for each target.

    At a fork, one hidden state predicts several targets. Its row is made once, if that saves more than it copies.
    """
    _, firsts, of_row = np.unique(sources, return_index=True, return_inverse=True)
    if len(sources) - len(firsts) < max(1, _FORKS_WORTH_A_COPY * len(sources)):
        return head.products(*inputs)
    device = inputs[0].device
    return head.products(*(x[on_device(firsts, device)] for x in inputs))[on_device(of_row, device)]


def _read(readout: Readout, transforms: list[Transform], ids: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    """Turns each head's products into logits, and reads them. This is the function that is compiled.

    `rows` are those products, and then the readout's columns.
    """
    heads = len(transforms)
    logits, *beside = [transform(x) for transform, x in zip(transforms, rows[:heads], strict=True)]
    return readout.read(logits, ids, *beside, *rows[heads:])


def _attempt(compiler: Compiler, read: _Read, work: Callable[[_Read], T]) -> T:
    """Calls `work` with the reader, which is compiled if the compiler is on. A kernel is faster than compiled code."""
    return compiler.attempt(read, work) if read is _read else work(read)


def _reader(head: Head, readout: Readout) -> _Read:
    """Returns `_read`, or the head's kernel for cross-entropy where that computes the same."""
    kernel = head.cross_entropy
    is_cross_entropy = type(readout) is Readout and not (head.transform.scale or head.transform.divisor)
    if kernel is None or not is_cross_entropy:
        return _read
    return lambda _, __, ids, products: kernel(products, ids, head.transform.cap or None)


def _pieces(head: Head, readout: Readout, chunk: _Chunk, products: Tensor) -> tuple[list[Transform], list[Any]]:
    """Returns the arguments of `_read`: the transforms, and each piece's ids, products and columns."""
    size = max(1, CACHED_LOGITS // head.vocabulary if products.is_cpu else len(products))
    beside = (_products(other, rows, chunk.sources) for other, rows in zip(readout.beside, chunk.beside, strict=True))
    whole = chunk.ids, products, *beside, *chunk.columns
    pieces = zip(*(x.split(size) if len(x) > size else [x] for x in whole), strict=True)
    return [each.transform for each in (head, *readout.beside)], list(pieces)


def _read_chunk(head: Head, readout: Readout, chunk: _Chunk, read: _Read) -> tuple[Tensor, Tensor]:
    transforms, pieces = _pieces(head, readout, chunk, _products(head, chunk.inputs, chunk.sources))
    return _joined(read(readout, transforms, *piece) for piece in pieces)


def _read_with_slopes(head: Head, readout: Readout, chunk: _Chunk, read: _Read) -> tuple[Tensor, Tensor]:
    leaves = [x.detach().requires_grad_() for x in chunk.inputs]
    products = head.products(*leaves)  # a row for each target, since each has a separate slope
    weights = torch.ones(len(products), device=products.device)
    scores, extra, slopes = _slopes(head, readout, chunk, products, weights, read)
    return _with_gradients(scores, chunk.inputs, torch.autograd.grad(products, leaves, slopes)), extra


def _read_with_kernel(head: Head, readout: Readout, chunk: _Chunk, read: _Read) -> tuple[Tensor, Tensor]:
    """Does what `_read_with_slopes` does, with a kernel that leaves each loss's slopes in place of the products."""
    leaves = [x.detach().requires_grad_() for x in chunk.inputs]
    products = head.products(*leaves)
    scores, extra = read(readout, [], chunk.ids, products)
    gradients = [-gradient for gradient in torch.autograd.grad(products, leaves, products.detach())]
    return _with_gradients(scores.detach(), chunk.inputs, gradients), extra


def _slopes(
    head: Head, readout: Readout, chunk: _Chunk, products: Tensor, weights: Tensor, read: _Read
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scores, the extra values, and the gradient of the scores' weighted sum by the products."""
    transforms, pieces = _pieces(head, readout, chunk, products.detach())
    results = []
    slopes = []
    sizes = [len(ids) for ids, *_ in pieces]
    for (ids, piece, *beside), upstream in zip(pieces, weights.split(sizes), strict=True):
        leaf = piece.detach().requires_grad_()
        scores, extra = read(readout, transforms, ids, leaf, *beside)
        results.append((scores.detach(), extra))
        slopes += torch.autograd.grad(scores, leaf, upstream)
    # The products are no longer needed, so their memory takes the slopes.
    return *_joined(results), slopes[0] if len(slopes) == 1 else torch.cat(slopes, out=products.detach())


def _with_gradients(value: Tensor, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Tensor:
    """Ties `value` to the inputs with these known gradients. It is a scalar, or has an entry for each input row."""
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
