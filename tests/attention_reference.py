"""FlexAttention, written out. It stands in for the kernel, which has no backward pass on a CPU."""

import torch
from torch.nn.attention.flex_attention import AuxOutput

from ftcli.forward.attention.flex import BLOCK


def dense(mask, transposed=False):
    """As a kernel reads it: all of a full block, and the predicate within a partial one.

    The backward pass goes by the transposed lists.
    """
    size, side = mask.shape[-1], "q" if transposed else "kv"
    at = torch.arange(size, device=mask.kv_indices.device)

    def tokens(prefix):
        counts, indices = (getattr(mask, f"{prefix}{side}_{name}")[0, 0] for name in ("num_blocks", "indices"))
        listed = torch.arange(len(counts), device=at.device) < counts[:, None]
        table = torch.zeros_like(listed).scatter(1, indices.long(), listed)[at // BLOCK][:, at // BLOCK]
        return table.T if transposed else table

    partial, full = tokens(""), tokens("full_")
    return (partial & mask.mask_mod(None, None, at[:, None], at[None])) ^ full  # a block in both lists would show


def written_out(query, key, value, score_mod, mask, scale, enable_gqa, kernel_options, return_aux=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    scores = (score_mod(scores) if score_mod else scores).masked_fill(~dense(mask), -torch.inf)
    result = (scores.softmax(-1) @ value.float()).to(query.dtype)
    return (result, AuxOutput(lse=scores.logsumexp(-1))) if return_aux else result
