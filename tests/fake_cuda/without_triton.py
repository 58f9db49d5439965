"""The simulated GPU cannot run what Triton compiles. So graphs are only traced, and FlexAttention is written out."""

import torch
from attention_reference import written_out

from ftcli.forward.attention import flex


def install():
    compile_with_inductor = torch.compile

    def traced_only(function=None, *, options=None, mode=None, backend=None, **settings):
        return compile_with_inductor(function, backend="aot_eager", **settings)

    torch.compile = traced_only
    flex.kernel = lambda: flex._attention
    flex.flex_attention = written_out
