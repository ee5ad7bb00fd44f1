"""Process groups for tests, and the functions that their ranks run, which a spawned child must import."""

import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import numpy
import torch
import torch.distributed as dist

from treadle import distributed

LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TIMEOUT_SECONDS = 600


class GlooWorld:
    """A Gloo process group of `size` ranks, with one process per rank that is reused across calls."""

    def __init__(self, size, store_path):
        self.size = size
        context = multiprocessing.get_context("spawn")
        self.ranks = [
            ProcessPoolExecutor(1, context, _initialize_rank, (rank, size, store_path))
            for rank in range(size)
        ]

    def submit(self, function, *args, **kwargs):
        return [rank.submit(function, *args, **kwargs) for rank in self.ranks]

    def run(self, function, *args, **kwargs):
        return [future.result() for future in self.submit(function, *args, **kwargs)]

    def close(self):
        self.run(dist.destroy_process_group)
        for rank in self.ranks:
            rank.shutdown()


def _initialize_rank(rank, size, store_path):
    os.environ.update(LOOPBACK_ENVIRONMENT)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", store_path.as_uri(), timeout, world_size=size, rank=rank)


class ThreadWorld:
    """A fake `torch.distributed` with one thread per rank, for world sizes too large to spawn.

    Each thread passes its rank as the `group` argument.
    """

    isend, irecv = "send", "receive"

    def __init__(self, size):
        self.size = size
        self.operation_counts, self.messages = Counter(), {}

    def run(self, function, *args, **kwargs):
        with ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(lambda rank: function(*args, group=rank, **kwargs), range(self.size)))

    def get_rank(self, group):
        return group

    def get_world_size(self, group):
        return self.size

    def P2POp(self, operation, x, group, group_peer):
        """Matches the nth send of a (source, destination) pair with its nth receive, in any wait order."""
        rank_pair = (group, group_peer) if operation == self.isend else (group_peer, group)
        self.operation_counts[operation, rank_pair] += 1
        message = self.messages.setdefault((rank_pair, self.operation_counts[operation, rank_pair]), Future())
        memory = x.view(-1).view(torch.uint8).numpy()
        if operation == self.isend:
            message.set_result(memory.copy())
            return SimpleNamespace(wait=lambda: None)
        return SimpleNamespace(wait=lambda: numpy.copyto(memory, message.result(TIMEOUT_SECONDS)))

    def batch_isend_irecv(self, operations):
        return operations

    def all_gather(self, parts, x, group):
        for peer in range(self.size):
            self.P2POp(self.isend, x, group, peer)
        for peer, part in enumerate(parts):
            self.P2POp(self.irecv, part, group, peer).wait()


def run_forward_backward(attention, q, k, v, d_out, d_lse, *, sinks=None, **options):
    """Returns a dict of `out`, `lse`, `dq`, `dk`, `dv` (tokens on axis 1) and, with `sinks`, `dsinks`."""
    leaves = {"dq": q, "dk": k, "dv": v} | ({} if sinks is None else {"dsinks": sinks})
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    out, lse = attention(*list(leaves.values())[:3], sinks=leaves.get("dsinks"), return_lse=True, **options)
    gradients = torch.autograd.grad((out, lse.mT), list(leaves.values()), (d_out.to(out), d_lse.to(lse)))
    return {"out": out.detach(), "lse": lse.detach().mT} | dict(zip(leaves, gradients, strict=True))


def run_sharded(*tensors, group=None, attention=distributed.attention, **options):
    """Shards the global `tensors` and masks, and calls `run_forward_backward` on this rank's shards."""
    for name in options.keys() & {"key_mask", "key_range"}:
        options[name] = distributed.shard(options[name], group=group)
    shards = [distributed.shard(x, group=group) for x in tensors]
    return run_forward_backward(attention, *shards, group=group, **options)


def run_in_subgroup(member_ranks, *tensors, **options):
    group = dist.new_group(list(member_ranks))
    if dist.get_rank() in member_ranks:
        return run_sharded(*tensors, group=group, **options)
    return distributed.shard(tensors[0], group=group)


def run_under_autocast(*tensors, **options):
    with torch.autocast("cpu", torch.bfloat16):
        return run_sharded(*tensors, **options)


def run_compiled(*tensors, **options):
    return run_sharded(
        *tensors, attention=torch.compile(distributed.attention, backend="aot_eager"), **options
    )


def shard_and_unshard(x, d_gathered):
    shard = distributed.shard(x).requires_grad_()
    gathered = distributed.unshard(shard)
    return shard.detach(), gathered.detach(), torch.autograd.grad(gathered, shard, d_gathered)[0]


def attend_with_unequal_shards():
    x = torch.zeros(1, 4 if dist.get_rank() else 6, 1, 8)
    return distributed.attention(x, x, x)


def compute_second_derivative(x):
    out = distributed.attention(x.requires_grad_(), x, x)
    torch.autograd.grad(out.square().sum(), x, create_graph=True)[0].sum().backward()


def attend_with_rank_options(rank_0_options, other_rank_options):
    x = torch.ones(1, 4, 2, 8)
    options = other_rank_options if dist.get_rank() else rank_0_options
    return distributed.attention(**{"q": x, "k": x, "v": x} | options)
