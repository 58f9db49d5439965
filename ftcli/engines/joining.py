"""Joins this process to the group of ranks that train together."""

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
_RESUME = "Mend the machine or the network, and run the same command to resume."
_SILENCE_SECONDS = 120
_TICKS = 20  # in that time


@contextmanager
def join(sharded: bool, asked: Device = Device.AUTO) -> Iterator[Ranks]:
    """Joins the launcher's group. A sharded engine needs a group even when it is alone."""
    size = launched_world() or 1
    rank = int(os.environ.get("RANK", 0)) if launched_world() else 0
    alone = size == 1 and not sharded
    device = choose_device(asked, int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else 0, alone)
    # On any engine, saving a model imports DeepSpeed if it is installed, and it warns when left to guess the device.
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    if alone:
        yield Ranks(device)
        return
    if device.type == "mps":
        raise InputError("engine.device: mps cannot run several processes.\n  Start one, or write cpu.")
    if device.type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)  # DeepSpeed takes it for the number of the GPU
    elif size > 1:
        _let_threads_finish()
    # DeepSpeed and FSDP make groups of their own and give no timeout, which would then be 10 minutes.
    vars(dist.distributed_c10d).update(default_pg_timeout=TIMEOUT, default_pg_nccl_timeout=TIMEOUT)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = _meet(rank, size)
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=TIMEOUT, store=store)
    ranks = Ranks(device, rank, size, *(dist.new_group(backend="gloo", timeout=TIMEOUT) for _ in range(2)))
    if device.type == "cuda":
        _require_a_gpu_each(ranks)
    with _watching_the_others(store, ranks) if size > 1 and RENDEZVOUS not in os.environ else nullcontext():
        yield ranks
    dist.destroy_process_group()  # not after a failure, when the other ranks may never answer


def _let_threads_finish() -> None:
    """With few cores, gloo's thread would displace the one that holds its lock, and then spin on that lock."""
    if sys.platform == "linux":
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextmanager
def _watching_the_others(store: dist.Store, ranks: Ranks) -> Iterator[None]:
    """ftcli's own launcher sees a rank die. Another's ranks may be on machines that know nothing of each other."""
    try:
        with _heartbeat(store, ranks.rank, ranks.size):
            yield
    except RuntimeError as error:
        if not (lost := re.search("Connection (closed|reset) by peer|Broken pipe|remote process exited", str(error))):
            raise
        raise RunError(f"Another rank has ended ({lost[0]}); its own output may say why.\n  {_RESUME}") from error


@contextmanager
def _heartbeat(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    """Within it, the process exits with a message once any rank has been silent for too long."""
    limit = os.environ.get(VARIABLE, str(_SILENCE_SECONDS))
    if not limit.isdecimal() or not int(limit):
        raise InputError(f"{VARIABLE}: {limit} is not a number of seconds.\n  Write one, such as 300.")
    tick = int(limit) / _TICKS
    keys = [f"heartbeat/{other}" for other in range(size)]
    silent_ticks = [0] * size
    stop = threading.Event()
    own = cast(Any, store).clone()  # a connection of its own, since the other is held while a group is made
    own.add(keys[rank], 1)

    def beat() -> None:
        before = [b""] * size
        with suppress(RuntimeError):  # the store is gone, so from now on every rank is silent
            while not stop.wait(tick):
                own.add(keys[rank], 1)
                now = own.multi_get(keys)
                for other in (other for other in range(size) if now[other] != before[other]):
                    silent_ticks[other] = 0
                before = now

    def watch() -> None:
        while not stop.wait(tick):
            for other in range(size):
                silent_ticks[other] += 1
            if max(silent_ticks) > _TICKS:
                _exit(rank, [other for other in range(size) if silent_ticks[other] > _TICKS // 2], limit)

    threads = [threading.Thread(target=work, daemon=True) for work in (beat, watch)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        threads[0].join(1)  # Python may crash if it exits while a thread is within the store


def _exit(rank: int, silent: list[int], seconds: str) -> None:
    """The main thread is in a collective, where no exception can reach it."""
    ranks = f"rank{'s' * (len(silent) > 1)} {listing(list(map(str, silent)))}"
    who = "the first machine" if rank in silent else ranks
    with suppress(OSError):
        sys.stderr.write(f"error: On rank {rank}: nothing was heard from {who} for {seconds} seconds.\n  {_RESUME}\n")
        sys.stderr.flush()
    os._exit(RunError.status)


def _meet(rank: int, size: int) -> dist.Store:
    """The store that the ranks find each other through. Also tells gloo and NCCL which interface to use."""
    if size > 1 and RENDEZVOUS not in os.environ:  # another launcher's ranks, which may be on several machines
        store, *_ = next(dist.rendezvous("env://", rank, size, timeout=TIMEOUT))
        store = dist.PrefixStore(f"ftcli/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        if interface := shared_interface(store, rank, size, os.environ["MASTER_ADDR"]):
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
        raise InputError(f"engine.processes: {ranks.size} processes would share {gpus} GPUs.\n  Start one for each.")


def shared_interface(store: dist.Store, rank: int, size: int, first_host: str) -> str | None:
    """The interface that leads to the first machine. None if all the ranks are on one. Every rank must call it.

    Left to itself, gloo takes the address that the machine's own name resolves to. That is often a loopback address, or
    one on a network that the other machines are not on.

    The first machine's name may be a loopback address there, so the other machines say where they found it.
    """
    store.set(f"first_address/{rank}", _resolved(first_host))
    seen = store.multi_get([f"first_address/{other}" for other in range(size)])
    addresses = [address.decode() for address in seen]
    if not (outside := [address for address in addresses if not ipaddress.ip_address(address).is_loopback]):
        return None
    own = _address_towards(addresses[rank] if addresses[rank] in outside else outside[0])
    return next((name for name, held in psutil.net_if_addrs().items() if own in (one.address for one in held)), None)


def _resolved(host: str) -> str:
    return str(socket.getaddrinfo(host, None)[0][4][0])


def _address_towards(address: str) -> str:
    """This machine's address on the route to another. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return str(probe.getsockname()[0])
