"""Operations that only CUDA has, written out, with the conditions that its kernels put on their arguments."""

from functools import partial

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


def flash_attention(
    query, key, value, query_starts, key_starts, longest_query, longest_key, dropout, causal, *_, scale=None
):
    """Of rows that are stacked, or laid end to end between the starts. Autograd differentiates it."""
    assert query.dtype == key.dtype == value.dtype != torch.float32 and not dropout
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1

    def attend(*rows):
        heads_first = (x.transpose(-2, -3).float() for x in rows)
        output = F.scaled_dot_product_attention(*heads_first, is_causal=causal, scale=scale, enable_gqa=True)
        return output.transpose(-2, -3).to(query.dtype)

    if query_starts is None:
        return attend(query, key, value).contiguous(), *[torch.zeros(())] * 4
    lengths = query_starts.diff().tolist()
    assert query_starts.dtype == torch.int32 and query_starts.is_cuda and torch.equal(query_starts, key_starts)
    assert max(lengths) <= longest_query == longest_key
    rows = zip(*(x.split(lengths) for x in (query, key, value)), strict=True)
    return torch.cat([attend(*row) for row in rows if len(row[0])]), *[torch.zeros(())] * 4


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
    aten.mm.dtype: mm_in_fp32,
}
