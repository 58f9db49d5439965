"""Operations that only CUDA has, written out, with the conditions that its kernels put on their arguments."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


def _logits(query, key, is_causal, scale):
    assert query.shape[1] == key.shape[1] and query.stride(-1) == key.stride(-1) == 1 and query.shape[-1] % 8 == 0
    logits = query.float() @ key.float().mT * scale
    return logits.masked_fill(torch.ones_like(logits).triu(1).bool(), -torch.inf) if is_causal else logits


def efficient_attention(query, key, value, bias, with_lse, dropout=0.0, is_causal=False, scale=None):
    logits = _logits(query, key, is_causal, scale or query.shape[-1] ** -0.5)
    lse = F.pad(logits.logsumexp(-1), (0, -query.shape[2] % 32), value=torch.inf)
    return (logits.softmax(-1) @ value.float()).to(query.dtype), lse, torch.zeros(()), torch.zeros(())


def efficient_attention_backward(upstream, query, key, value, bias, out, lse, *rest, scale=None):
    assert lse.is_contiguous() and lse.shape[2] % 32 == 0 and out.transpose(1, 2).is_contiguous()
    scale = scale or query.shape[-1] ** -0.5
    shares = (_logits(query, key, any(rest[4:]), scale) - lse[:, :, : query.shape[2], None]).exp()
    upstream = upstream.float()
    d_logits = scale * shares * (upstream @ value.float().mT - (upstream * out).sum(-1, keepdim=True))
    gradients = d_logits @ key.float(), d_logits.mT @ query.float(), shares.mT @ upstream
    return *(gradient.to(query.dtype) for gradient in gradients), None


def mm_in_fp32(left, right, dtype):
    assert left.dtype == right.dtype != dtype == torch.float32
    return left.float() @ right.float()


def in_fp32_if_asked(softmax, x, dimension, half_to_float):
    return softmax(x.cpu().float() if half_to_float else x.cpu(), dimension, False).cuda()


def softmax_backward(backward, upstream, output, dimension, input_dtype):
    """CUDA's kernel also takes an fp32 output of an fp16 input."""
    return backward(upstream.cpu(), output.cpu(), dimension, output.dtype).to("cuda", input_dtype)


def on_the_cpu(operator, *given):
    """For an operator that would choose a CUDA kernel by itself."""
    assert all(x.is_cuda for x in given if isinstance(x, torch.Tensor))
    return tree_map_only(
        torch.Tensor, torch.Tensor.cuda, operator(*tree_map_only(torch.Tensor, torch.Tensor.cpu, given))
    )


def _flash_blocks(query, key, query_starts, key_starts, longest_query, longest_key):
    """Yields the queries and the keys of each row. Rows are stacked, or laid end to end between the starts."""
    assert query.dtype == key.dtype != torch.float32 and query.stride(-1) == key.stride(-1) == 1
    if query_starts is None:
        yield from ((row, row) for row in range(len(query)))
        return
    assert query_starts.dtype == key_starts.dtype == torch.int32 and query_starts.is_cuda and key_starts.is_cuda
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        assert queries[1] - queries[0] <= longest_query and keys[1] - keys[0] <= longest_key
        if queries[1] > queries[0]:
            yield slice(*queries), slice(*keys)


def _flash_shares(query, key, is_causal, scale, window):
    """For [tokens, heads, dim]. The causal mask is aligned at the last query and the last key."""
    logits = query.transpose(0, 1) @ _for_each_head(key, query).mT * scale
    behind = torch.arange(len(query))[:, None] + len(key) - len(query) - torch.arange(len(key))
    is_hidden = (behind < 0) & is_causal | (behind > (len(key) if window is None or window < 0 else window))
    return logits.masked_fill(is_hidden, -torch.inf).softmax(-1)


def _for_each_head(key, query):
    return key.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(0, 1)


def flash_attention(query, key, value, *rest, scale=None, window_size_left=None, **_):
    """What no row covers is left unwritten, which NaN stands for."""
    *rows, dropout, is_causal, _ = rest
    assert not dropout
    q, k, v = (x.cpu().float() for x in (query, key, value))
    result = torch.full_like(q, torch.nan)
    for queries, keys in _flash_blocks(query, key, *rows):
        shares = _flash_shares(q[queries], k[keys], is_causal, scale or q.shape[-1] ** -0.5, window_size_left)
        result[queries] = (shares @ _for_each_head(v[keys], q[queries])).transpose(0, 1)
    return result.contiguous().to(query), *(torch.zeros(1).to(query.device) for _ in range(4))


def flash_attention_backward(upstream, query, key, value, out, lse, *rest, scale=None, window_size_left=None, **_):
    *rows, _dropout, is_causal, _seed, _unused = rest
    scale = scale or query.shape[-1] ** -0.5
    dy, q, k, v = (x.cpu().float() for x in (upstream, query, key, value))
    dq, dk, dv = (torch.full_like(x, torch.nan) for x in (q, k, v))
    for queries, keys in _flash_blocks(query, key, *rows):
        shares = _flash_shares(q[queries], k[keys], is_causal, scale, window_size_left)
        d_shares = dy[queries].transpose(0, 1) @ _for_each_head(v[keys], q[queries]).mT
        d_logits = scale * shares * (d_shares - (shares * d_shares).sum(-1, keepdim=True))
        dq[queries] = (d_logits @ _for_each_head(k[keys], q[queries])).transpose(0, 1)
        for total, of_pairs, of_queries in ((dk, d_logits, q), (dv, shares, dy)):
            by_head = of_pairs.mT @ of_queries[queries].transpose(0, 1)
            total[keys] = by_head.unflatten(0, (k.shape[-2], -1)).sum(1).transpose(0, 1)
    return dq.to(query), dk.to(query), dv.to(query)


def scaled_mm(left, right, left_scales, right_scales, bias=None, result_scale=None, out_dtype=None, fast=False):
    """With a scale for each row and each column."""
    assert left.dtype == right.dtype == torch.float8_e4m3fn and out_dtype == torch.bfloat16
    assert left.is_contiguous() and right.t().is_contiguous() and right.shape[0] % 16 == right.shape[1] % 16 == 0
    assert (left_scales.shape, right_scales.shape) == ((len(left), 1), (1, right.shape[1]))
    assert all(x.dtype == torch.float32 and x.is_contiguous() for x in (left_scales, right_scales))
    return (left.float() @ right.float() * left_scales * right_scales).to(out_dtype)


STAND_INS = {
    aten._softmax_backward_data.default: partial(softmax_backward, aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: partial(softmax_backward, aten._log_softmax_backward_data),
    aten.histc.default: lambda x, *limits: x.cpu().double().histc(*limits).to(x),
    aten.convolution.default: partial(on_the_cpu, aten.convolution),
    aten.convolution_backward.default: partial(on_the_cpu, aten.convolution_backward),
    aten._softmax.default: partial(in_fp32_if_asked, aten._softmax),
    aten._log_softmax.default: partial(in_fp32_if_asked, aten._log_softmax),
    aten._scaled_dot_product_efficient_attention.default: efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward.default: efficient_attention_backward,
    aten._flash_attention_forward.default: flash_attention,
    aten._flash_attention_backward.default: flash_attention_backward,
    aten.mm.dtype: mm_in_fp32,
    aten._scaled_mm.default: scaled_mm,
}
