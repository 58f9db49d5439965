"""Operations that only CUDA has, written out, with the conditions that its kernels put on their arguments."""

import torch
import torch.nn.functional as F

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


STAND_INS = {
    aten._scaled_dot_product_efficient_attention.default: efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward.default: efficient_attention_backward,
    aten.mm.dtype: mm_in_fp32,
}
