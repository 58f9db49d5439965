"""FlexAttention through torch's compiler on tensors that have shapes and no values, and on through Triton for a GPU."""

import re
import runpy
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import torch
from functorch.compile import make_boxed_func
from peft import LoraConfig, get_peft_model
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_heuristics
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from toys import example, tiny_config
from transformers import AutoModelForCausalLM

from fake_cuda import cards, serve
from ftcli.data.packing import tree_batch
from ftcli.forward import gpu_optimizations
from ftcli.forward.attention import flex
from ftcli.forward.attention.window import Window
from ftcli.forward.fused import liger
from ftcli.forward.scorer import Scorer
from ftcli.model.structure import checkpoint_activations

CUDA = torch.device("cuda", 0)
# Each puts a fault back.
FAULTS = {
    "static lengths": (flex, "_of_any_length", lambda tensor, *_: tensor),
    "torch's own tiles": (flex, "_tiles", lambda *_: {}),
}


def traced_graphs(work, fault):
    """Every graph, forward or backward, that `work` has compiled."""
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    torch._dynamo.reset()
    flex.kernel.cache_clear()
    backend = aot_autograd(fw_compiler=keep, bw_compiler=keep, decompositions=select_decomp_table())
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "compile", partial(torch.compile, backend=backend)))
        stack.enter_context(patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(patch.object(torch.cuda, "is_current_stream_capturing", lambda: False))
        if fault:
            stack.enter_context(patch.object(*FAULTS[fault]))
        work()
    return graphs


def count_graphs(lengths, fault=None):
    """Training with recomputation, and evaluation, of a model whose first layer's keys need no gradient."""
    cards.pretend(90)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(head_dim=64, max_position_embeddings=9999))
        get_peft_model(model.bfloat16(), LoraConfig(target_modules=["q_proj"]))
    checkpoint_activations(model)
    model.disable_input_require_grads()

    def run():
        with FakeTensorMode(allow_non_fake_inputs=True):
            _give_fake_weights(model)
            scorer = Scorer(model, CUDA, torch.bfloat16)
            scorer.optimizations.use({"prefix_tree", "cascade", "chunked_head", "flex"})
            for length in lengths:
                batch = tree_batch([example([4] * (length // 3)), example([5] * (length - length // 3))])
                scorer.train()(batch).log_probs.sum().backward()
                with torch.no_grad():
                    scorer.eval()(batch)

    return len(traced_graphs(run, fault))


def _give_fake_weights(model):
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            fake = torch.empty(old.shape, dtype=old.dtype, device=CUDA)
            setattr(module, name, torch.nn.Parameter(fake, old.requires_grad))
        for name, old in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype, device=CUDA))


def compile_kernels(architecture, width, dtype="bfloat16", cap=None, window=None, fault=None, sinks=False):
    """The shared memory of the forward and the backward kernel, and whether each uses the tensor cores."""
    cards.pretend_for_inductor(architecture)

    def run():
        with FakeTensorMode(allow_non_fake_inputs=True):
            mask = flex.tree_mask(np.arange(700), np.full(700, 700), window and Window(window, is_chunked=sinks), CUDA)
            like = {"dtype": getattr(torch, dtype), "device": CUDA}
            inputs = (torch.empty(1, heads, 700, width, **like) for heads in (8, 2, 2))
            flex.attend(*inputs, mask, width**-0.5, cap, torch.empty(8, device=CUDA) if sinks else None)

    found = []
    for is_backward, graph in enumerate(traced_graphs(run, fault)):
        kernel = _through_triton(_through_inductor(graph, bool(is_backward)), architecture)
        found.append({"shared": kernel.metadata.shared, "tensor_cores": bool(re.search(r"mma[._]", kernel.asm["ptx"]))})
    return found


def _through_inductor(graph, is_backward):
    """The Python source that Inductor would run."""
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    mode = next(value.fake_mode for value in inputs if isinstance(value, torch.Tensor))
    with V.set_fake_mode(mode), DebugContext(), torch.no_grad(), torch._inductor.config.patch(compile_threads=1):
        lowering = GraphLowering(graph, inputs, mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


def _through_triton(source, architecture):
    """Compiles the attention kernel that is in the source. Triton reads a kernel's code from its file."""
    import triton
    from triton.backends.compiler import GPUTarget

    ((name, code),) = re.findall(r"async_compile\.triton\('(triton_tem\w+)', '''(.*?)'''", source, re.DOTALL)
    launch = {}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.py")).write_text(code)
        with patch.object(triton_heuristics, "template", lambda **given: launch.update(given) or (lambda jit: jit)):
            function = runpy.run_path(str(path))[name]
        meta, options = launch["triton_meta"], {key: launch[key] for key in ("num_warps", "num_stages")}
        tree = triton.compiler.ASTSource(function, meta["signature"], meta["constants"], meta["configs"][0])
        return triton.compile(tree, GPUTarget("cuda", architecture, 32), options)


def compile_liger(architecture, dtype="bfloat16"):
    """Returns the shared memory of each kernel that an 8B model and a Gemma would launch, forward and backward."""
    import triton
    from triton.backends.compiler import GPUTarget

    found = {}

    def compile_only(kernel, *args, warmup, run=triton.JITFunction.run, **kwargs):
        shared = run(kernel, *args, warmup=True, **kwargs).metadata.shared
        found[kernel.__name__] = max(shared, found.get(kernel.__name__, 0))

    def noise(*shape):
        return torch.empty(shape, dtype=getattr(torch, dtype)).requires_grad_()

    target = GPUTarget("cuda", architecture, 32)
    answers = {"get_current_device": architecture, "get_current_stream": 0, "get_current_target": target}
    triton.runtime.driver.set_active(Mock(**{f"{name}.return_value": answer for name, answer in answers.items()}))
    mlp = SimpleNamespace(**dict.fromkeys(["gate_proj", "up_proj", "down_proj"], torch.clone))
    ids = torch.zeros(4, dtype=torch.int64)
    with patch.object(triton.JITFunction, "run", compile_only):
        results = [
            liger.rms_norm(noise(4, 4096), noise(4096).detach(), 1e-6, has_offset=False),
            liger.rms_norm(noise(4, 2560), noise(2560), 1e-6, has_offset=True),
            liger.rms_norm(noise(gpu_optimizations.MANY_ROWS, 128), noise(128), 1e-6, has_offset=False),
            liger._mlp("swiglu", "LigerSiLUMulFunction", mlp, noise(4, 12288)),
            liger._mlp("geglu", "LigerGELUMulFunction", mlp, noise(4, 10240)),
            sum(
                map(torch.sum, liger._rotate(noise(1, 32, 4, 128), noise(1, 8, 4, 128), *noise(2, 1, 4, 128).detach()))
            ),
            *(liger.log_probs(noise(4, 151936), ids, cap)[0] for cap in (None, 30.0)),
        ]
        sum(map(torch.sum, results)).backward()
    return found


if __name__ == "__main__":
    serve(
        lambda work, **case: {"count": count_graphs, "compile": compile_kernels, "liger": compile_liger}[work](**case)
    )
