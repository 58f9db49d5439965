"""A process group that has NCCL's name and gloo's wires. Like NCCL, it takes only CUDA tensors."""

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_COLLECTIVES = (
    "allreduce_ allreduce_coalesced_ broadcast_ reduce_ allgather_ _allgather_base_ allgather_into_tensor_coalesced_ "
    "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ alltoall_base_ gather_ scatter_"
)


def install(library):
    c10d = dist.distributed_c10d
    new_group = c10d._new_process_group_helper

    def new_group_on_gloo(size, rank, members, backend, *more, **named):
        if "nccl" not in backend:
            return new_group(size, rank, members, backend, *more, **named)
        on_gloo = "cuda:gloo" if backend == "nccl" else backend.replace("nccl", "gloo")
        group, store = new_group(size, rank, members, on_gloo, *more, **named)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = backend, store
        return group, store

    c10d._new_process_group_helper = new_group_on_gloo
    dist.ProcessGroup.barrier = lambda group, opts: group._get_backend(group._device_types[0]).barrier(opts)
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    for name in _COLLECTIVES.split():
        operator = getattr(torch.ops.c10d, name).default
        library.impl(operator, lambda *given, operator=operator, **named: _on_host(operator, given, named), "CUDA")


def _on_host(operator, given, named):
    """Runs a collective on the tensors' own memory, through a twin of the group that takes CPU tensors."""
    place = next(index for index, argument in enumerate(operator._schema.arguments) if argument.name == "process_group")
    group = dist.ProcessGroup.unbox(given[place])
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    twin._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, group._get_backend(_CUDA))
    on_host = list(tree_map_only(torch.Tensor, torch.ops.fake_cuda.on_host, given))
    on_host[place] = twin.boxed()
    result = operator(*on_host, **named)
    work = result[1] if isinstance(result, tuple) else result
    dist.distributed_c10d.Work.unbox(work).wait()
    return (given[0], work) if isinstance(result, tuple) else work
