"""Joins this process to the ranks that train together, and ends it if one of them is lost.

ftcli's launcher starts ranks on one machine. They meet through a file, and the launcher sees any of them die.
Another launcher's ranks, such as torchrun's, may be on several machines. They meet through that launcher's store, and
watch each other with a heartbeat, since a collective would wait hours for a lost rank and not say why.
"""

import ipaddress
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist

from ftcli.engines.devices import choose_device
from ftcli.engines.launch import RENDEZVOUS
from ftcli.engines.ranks import TIMEOUT, Ranks
from ftcli.errors import InputError, RunError, listing
from ftcli.recipe.machine import launched_world
from ftcli.recipe.schema import Device

VARIABLE = "FTCLI_SILENCE_SECONDS"
_RESUME = "Fix the machine or the network, and run the same command to resume."
_SILENCE_SECONDS = 120
_TICKS = 20  # in that time


@contextmanager
def join(sharded: bool, asked: Device = Device.AUTO) -> Iterator[Ranks]:
    """Chooses this process's device, joins the launcher's process group, and yields the ranks.

    `asked` is the recipe's engine.device. A single process makes no group, unless its engine is `sharded`.
    """
    size = launched_world() or 1
    rank = int(os.environ.get("RANK", 0)) if launched_world() else 0
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else 0
    alone = size == 1 and not sharded
    device = choose_device(asked, local_rank, alone)
    # On any engine, saving a model imports DeepSpeed if it is installed, and it warns when left to guess the device.
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    if alone:
        yield Ranks(device)
        return
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the number of the GPU
    elif size > 1:
        _let_threads_finish()
    # DeepSpeed and FSDP make groups of their own and give no timeout, which would then be 10 minutes.
    vars(dist.distributed_c10d).update(default_pg_timeout=TIMEOUT, default_pg_nccl_timeout=TIMEOUT)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = _meet(rank, size)
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=TIMEOUT, store=store)
    control = dist.new_group(backend="gloo", timeout=TIMEOUT)
    background = dist.new_group(backend="gloo", timeout=TIMEOUT)
    ranks = Ranks(device, rank, size, control, background)
    if device.type == "cuda":
        _require_a_gpu_each(ranks)
    with _watching_the_others(store, ranks) if _has_other_launcher(size) else nullcontext():
        yield ranks
    dist.destroy_process_group()  # not after a failure, when the other ranks may never answer


def _has_other_launcher(size: int) -> bool:
    return size > 1 and RENDEZVOUS not in os.environ


def _let_threads_finish() -> None:
    """Keeps a thread that wakes from displacing a running thread.

    With few cores, gloo's thread would displace the thread that holds its lock, and then spin on that lock.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def _watching_the_others(store: dist.Store, ranks: Ranks) -> Iterator[None]:
    """Turns the loss of another rank into a short message, whether its connection closes or it falls silent."""
    try:
        with _heartbeat(store, ranks.rank, ranks.size):
            yield
    except RuntimeError as error:
        lost = re.search("Connection (closed|reset) by peer|Broken pipe|remote process exited", str(error))
        if not lost:
            raise
        raise RunError(f"Another rank has ended ({lost[0]}); its own output may say why.\n  {_RESUME}") from error


@contextmanager
def _heartbeat(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    """Exits the process with a message once any rank has been silent for too long.

    Each rank counts up a number in the launcher's store, and reads everyone's. That may block, so a second thread keeps
    the time. It counts its ticks and does not read the clock, so a job that was suspended as a whole goes on.
    """
    limit = os.environ.get(VARIABLE, str(_SILENCE_SECONDS))
    if not limit.isdecimal() or not int(limit):
        raise InputError(f"{VARIABLE}: {limit} is not a number of seconds.\n  Write one, such as 300.")
    tick = int(limit) / _TICKS
    keys = [f"heartbeat/{other}" for other in range(size)]
    silent_ticks = [0] * size
    stop = threading.Event()
    connection = cast(Any, store).clone()  # the first connection is held while a group is made
    connection.add(keys[rank], 1)

    def beat() -> None:
        before = [b""] * size
        with suppress(RuntimeError):  # the store is gone, so from now on every rank is silent
            while not stop.wait(tick):
                connection.add(keys[rank], 1)
                now = connection.multi_get(keys)
                for other in range(size):
                    if now[other] != before[other]:
                        silent_ticks[other] = 0
                before = now

    def watch() -> None:
        while not stop.wait(tick):
            for other in range(size):
                silent_ticks[other] += 1
            if max(silent_ticks) > _TICKS:
                _exit(rank, [other for other in range(size) if silent_ticks[other] > _TICKS // 2], limit)

    beating = threading.Thread(target=beat, daemon=True)
    beating.start()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
        beating.join(1)  # Python may crash if it exits while a thread is within the store


def _exit(rank: int, silent: list[int], seconds: str) -> None:
    """Names the silent ranks and exits at once. The main thread is in a collective, where no exception can reach it."""
    if rank in silent:  # a rank that cannot read its heartbeat back has lost the store
        who = "the first machine"
    elif len(silent) == 1:
        who = f"rank {silent[0]}"
    else:
        who = f"ranks {listing(list(map(str, silent)))}"
    with suppress(OSError):
        sys.stderr.write(f"error: On rank {rank}: nothing was heard from {who} for {seconds} seconds.\n  {_RESUME}\n")
        sys.stderr.flush()
    os._exit(RunError.status)


def _meet(rank: int, size: int) -> dist.Store:
    """Returns the store through which the ranks find each other, and tells gloo and NCCL which interface to use."""
    if _has_other_launcher(size):
        store, *_ = next(dist.rendezvous("env://", rank, size, timeout=TIMEOUT))
        # torchrun's store outlives a restart, and still holds the keys of the attempt before.
        store = dist.PrefixStore(f"ftcli/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        interface = shared_interface(store, rank, size, os.environ["MASTER_ADDR"])
        if interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        return store
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, loopback)
    store = dist.HashStore() if size == 1 else dist.FileStore(str(Path(os.environ[RENDEZVOUS], "store")), size)
    # NCCL's ranks meet through the store at a group's first collective, which one may reach long before another.
    store.set_timeout(TIMEOUT)
    return store


def _require_a_gpu_each(ranks: Ranks) -> None:
    gpus = len(set(ranks.gather(str(torch.cuda.get_device_properties(ranks.device).uuid))))
    if gpus < ranks.size:
        raise InputError(
            f"engine.processes: {ranks.size} processes would share {gpus} GPUs.\n  Start one process for each GPU."
        )


def shared_interface(store: dist.Store, rank: int, size: int, first_host: str) -> str | None:
    """Returns the network interface that leads to the first machine, or None if all the ranks are on that machine.

    Every rank must call it.

    Left to itself, gloo takes the address that the machine's own name resolves to. That is often a loopback address, or
    is on a network that the other machines are not on.

    The first machine's name may be a loopback address there, so the other machines say where they found it.
    """
    store.set(f"first_address/{rank}", _resolved(first_host))
    seen = store.multi_get([f"first_address/{other}" for other in range(size)])
    addresses = [address.decode() for address in seen]
    outside = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    if not outside:
        return None
    local_address = _address_towards(addresses[rank] if addresses[rank] in outside else outside[0])
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == local_address for entry in entries):
            return str(name)
    return None


def _resolved(host: str) -> str:
    return str(socket.getaddrinfo(host, None)[0][4][0])


def _address_towards(address: str) -> str:
    """Returns this machine's address on the route to `address`. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return str(probe.getsockname()[0])
