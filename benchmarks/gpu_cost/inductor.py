"""A torch.compile backend that has Inductor write its code for an H100, and prices that code in place of running it."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor import compile_fx, ir
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode
from torch._inductor.virtualized import V

from benchmarks.gpu_cost.prices import Cost, Meter


def priced_by(meter: Meter, options: dict[str, Any], sources: list[str]) -> Callable[..., Any]:
    """The backend. `options` are Inductor's, and `sources` gets the code of each graph."""
    without_a_gpu = {"compile_threads": 1, "fx_graph_cache": False, "joint_graph_constant_folding": False}
    settings = options | without_a_gpu
    return partial(compile_fx.compile_fx, inner_compile=partial(_compile, meter, sources), config_patches=settings)


def _compile(meter: Meter, sources: list[str], graph: Any, inputs: list[Any], **told: Any) -> Any:
    as_traced = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    mode: Any = torch._guards.detect_fake_mode(inputs)
    flags = {name: told.get(name, False) for name in ("is_backward", "is_inference")}
    with V.set_fake_mode(mode), DebugContext(), torch.no_grad():
        compile_fx.view_to_reshape(graph)  # type: ignore[attr-defined, no-untyped-call]
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx.record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=flags["is_inference"])
        lowering = GraphLowering(graph, inputs, mode.shape_env, **flags)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            sources.append(lowering.codegen()[0].value)
            cost = _priced(lowering, sources[-1])

    def run(given: list[Any]) -> Any:
        """For the shapes of the results."""
        meter.cost.add(cost)
        meter.is_paused = True
        try:
            return as_traced(*given)
        finally:
            meter.is_paused = False

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _priced(lowering: Any, source: str) -> Cost:
    """At the sizes that the graph was first called with."""
    cost = Cost(kernels=len(re.findall(r"^\s+triton_\w+\.run\(", source, re.MULTILINE)))
    for node in lowering.scheduler.nodes:
        if isinstance(node, NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
            continue
        if not isinstance(node, ExternKernelSchedulerNode):
            cost.element_wise(node.get_read_write_buffers_sizes(), kernels=0)
            continue
        kernel: Any = node.node
        if "ftcli" in kernel.get_kernel_name():  # the meter looks into it
            continue
        shapes = [list(map(lowering.sizevars.optimization_hint, one.get_size())) for one in kernel.inputs]
        moved = node.get_read_write_buffers_sizes()
        if name := re.search(r"(addmm_?|b?mm)\b", kernel.get_kernel_name()):
            if name[0] == "addmm" and len(shapes[0]) == 2:  # which copies its first argument, and adds to the copy
                cost.element_wise(2 * node.get_write_buffer_sizes())
            cost.product(shapes[-2], shapes[-1], moved)
        else:
            cost.element_wise(moved)
    return cost
