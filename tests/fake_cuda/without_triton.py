"""The simulated GPU cannot run what Triton compiles, and its times mean nothing.

So graphs are only traced, FlexAttention is written out, and a race changes nothing. Liger's kernels run in Triton's
interpreter, which is slow, and so only within `interpreting`.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from attention_reference import written_out
from torch.utils._pytree import tree_leaves, tree_map_only

from ftcli.forward import gpu_optimizations
from ftcli.forward.attention import cudnn, flex
from ftcli.forward.fused import liger
from ftcli.training import race


def install():
    compile_with_inductor = torch.compile

    def traced_only(function=None, *, options=None, mode=None, backend=None, **settings):
        return compile_with_inductor(function, backend="aot_eager", **settings)

    torch.compile = traced_only
    flex.kernel = lambda: flex._attention
    flex.flex_attention = written_out
    cudnn.kernel = _dense_causal
    liger.is_installed = lambda: False
    race.MARGIN = 1
    race._SECONDS = 0


def _dense_causal(query, key, value, scale):
    assert query.dtype == key.dtype == value.dtype != torch.float32
    heads = (x.float() for x in (query, key, value))
    with torch.autocast("cuda", enabled=False):
        return F.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=True).to(query.dtype)


@contextmanager
def interpreting(watcher):
    """Needs TRITON_INTERPRET=1 from the start of the process."""
    import triton
    from triton.runtime import interpreter
    from triton.runtime.interpreter import GridExecutor

    def as_argument(value, convert=interpreter._implicit_cvt):
        """A compiled kernel is given a float as an fp32 scalar, and the interpreter would leave it as it is."""
        if not isinstance(value, float):
            return convert(value)
        handle = interpreter.TensorHandle(np.array([value], np.float32), triton.language.float32)
        return triton.language.tensor(handle, triton.language.float32)

    def launch(executor, *args, interpret=GridExecutor.__call__, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_cuda for tensor in tensors)

        def kernel():
            copies = {
                x: x.cpu().float() if x.dtype == torch.bfloat16 else x.cpu() for x in tensors
            }  # NumPy has no bf16
            on_host = tree_map_only(torch.Tensor, copies.get, (args, kwargs))
            interpret(executor, *on_host[0], **on_host[1])
            for tensor, copy in copies.items():
                tensor.data.copy_(copy)

        watcher.kernels.add(executor.fn.__name__)
        watcher.launch(kernel, tensors)

    def rsqrt(x):
        return triton.language.rsqrt(x)

    def tanh(x):
        return 2 * triton.language.sigmoid(2 * x) - 1

    patches = [
        (GridExecutor, "__call__", launch),
        (interpreter, "_implicit_cvt", as_argument),
        (liger, "is_installed", lambda: True),
        (gpu_optimizations, "MANY_ROWS", 5),
        (torch.cuda, "device", lambda _: nullcontext()),
        # The interpreter lacks NVIDIA's library of functions.
        (liger._operations("rms_norm"), "rsqrt", rsqrt),
        (liger._operations("geglu"), "tanh", tanh),
        (liger._operations("cross_entropy"), "tanh", tanh),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(patch.object(owner, name, replacement))
        yield
