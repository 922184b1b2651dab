"""Runs generated programs on Gloo. It knows nothing of Muster.

perform.py SEED...          as one rank, under torchrun; the seeds must share a world size
perform.py --broken SEED    forks its own ranks, which spares each an import of torch
"""

import contextlib
import datetime
import os
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import programs
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

warnings.simplefilter("ignore", FutureWarning)


def poll(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.1)


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


class Rank:
    def __init__(self, seed, rank):
        self.seed, self.rank, self.size = seed, rank, programs.size_of(seed)
        self.groups, self.works, self.stores = {}, {}, 0

    def join(self):
        self.stores += 1
        store = dist.FileStore(f"store.{self.seed}.{self.stores}", self.size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)
        self.groups = {"world": dist.group.WORLD}

    def leave(self):
        dist.barrier()
        self.groups.clear()
        dist.destroy_process_group()

    def new_group(self, name, ranks):
        self.groups[name] = dist.new_group(ranks)

    def mesh(self, name, shape):
        self.groups[name] = init_device_mesh("cpu", shape).get_group(0)

    def rename(self, name, shared):
        self.groups[name]._set_group_name(shared)
        c10d._world.pg_names[self.groups[name]] = shared
        torch._C._distributed_c10d._register_process_group(shared, self.groups[name])

    def destroy(self, name):
        dist.barrier(self.groups[name])
        dist.destroy_process_group(self.groups.pop(name))

    def begin(self, name, op, length, root):
        self.works[name] = self.collective(name, op, length, root, async_op=True)

    def finish(self, name):
        self.works.pop(name).wait()

    def poll(self, name):
        # Some of Gloo's operations finish only in wait().
        end = time.monotonic() + 1
        while not self.works[name].is_completed() and time.monotonic() < end:
            time.sleep(0.05)
        self.finish(name)

    def collective(self, name, op, length, root, **options):
        group = options["group"] = self.groups[name]
        one, all_in_one = torch.ones(length), torch.ones(length * group.size())
        each = [torch.ones(length) for _ in range(group.size())]
        at_root = each if self.rank == root else None
        if op == "coalesced":
            with c10d._coalescing_manager(group):
                for tensor in each:
                    dist.all_reduce(tensor, group=group)
            return None
        if op == "functional":
            return functional.all_reduce(one, "sum", group).sum().item()
        arguments = {
            "all_reduce": (one,),
            "broadcast": (one, root),
            "all_gather": (each, one),
            "all_gather_into_tensor": (all_in_one, one),
            "reduce": (one, root),
            "gather": (one, at_root, root),
            "scatter": (one, at_root, root),
            "reduce_scatter_tensor": (one, all_in_one),
            "all_to_all_single": (all_in_one, all_in_one.clone()),
            "all_gather_object": (each, "x" * self.rank),
        }
        return getattr(dist, op)(*arguments.get(op, ()), **options)

    def send(self, name, peer):
        dist.send(torch.ones(2), peer, self.groups[name])

    def isend(self, name, peer):
        dist.isend(torch.ones(2), peer, self.groups[name]).wait()

    def recv(self, name, peer):
        dist.recv(torch.ones(2), peer, self.groups[name])

    def irecv(self, name, peer):
        dist.irecv(torch.ones(2), peer, self.groups[name]).wait()

    def ring(self, name, after, before):
        ends = [(dist.isend, after), (dist.irecv, before)] if after != self.rank else []
        batch = [dist.P2POp(op, torch.ones(2), peer, self.groups[name]) for op, peer in ends]
        for work in dist.batch_isend_irecv(batch) if batch else ():
            work.wait()

    def in_background(self, style, seconds, name):
        def save():
            poll(seconds)
            dist.barrier(self.groups[name])

        if style == "pool":
            self.rejoin = ThreadPoolExecutor().submit(save).result
        else:
            thread = threading.Thread(target=save, daemon=style == "daemon")
            thread.start()
            self.rejoin = thread.join

    def outsider(self, place, op, seconds):
        path = f"server.{self.seed}.{self.rank}.{time.monotonic_ns()}"
        helper = os.fork()
        own = place if helper else 1 - place
        store, timeout = dist.FileStore(path, 2), datetime.timedelta(minutes=5)
        group, _ = c10d._new_process_group_helper(2, own, [], "gloo", store, path, timeout=timeout)
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        data = torch.ones(2)
        if not helper:
            time.sleep(seconds)
            (group.allreduce([data]) if op == "all_reduce" else group.send([data], place, 0)).wait()
            group.barrier().wait()
            os._exit(0)
        if op == "all_reduce":
            dist.all_reduce(data, group=group)
        elif op == "recv":
            dist.recv(data, group=group, group_src=1 - place)
        else:
            dist.irecv(data, group=group, group_src=1 - place).wait()
        with contextlib.suppress(RuntimeError):  # the helper may hang up first
            group.barrier().wait()
        os.waitpid(helper, 0)
        dist.destroy_process_group(group)

    def pause(self, kind, seconds):
        if kind in ("nap", "compute", "poll"):
            {"nap": time.sleep, "compute": compute, "poll": poll}[kind](seconds)
        elif kind == "write":
            with open(f"checkpoint.{self.rank}", "wb", buffering=0) as file:
                for _ in range(int(seconds / 0.5)):
                    file.write(b"weights")
                    time.sleep(0.5)
        elif kind == "thread":
            (thread := threading.Thread(target=poll, args=[seconds])).start()
            thread.join()
        elif kind == "pool":
            with ThreadPoolExecutor() as pool:
                pool.submit(poll, seconds).result()
        elif kind == "child":
            source = f"import time\nfor _ in range({int(seconds * 10)}): time.sleep(0.1)"
            subprocess.run([sys.executable, "-S", "-c", source], check=True)
        elif kind == "socket":
            client, server = socket.socketpair()
            with client, server:
                threading.Timer(seconds, server.send, [b"ok"]).start()
                client.recv(2)
        elif kind == "store":
            store = dist.HashStore()
            threading.Timer(seconds, store.set, ["ready", "yes"]).start()
            store.wait(["ready"])
        else:
            weight = torch.ones(1, requires_grad=True)
            weight.register_hook(lambda _: poll(seconds))
            weight.sum().backward()

    def lock(self):
        threading.Event().wait()

    def exit(self):
        if not os.fork():
            time.sleep(600)  # with the sockets, so that no peer hears of it
        os._exit(0)


def perform(seed, number, *, broken=False):
    rank = Rank(seed, number)
    for name, *arguments in programs.generate(seed, broken=broken).steps[number]:
        getattr(rank, name)(*arguments)
    Path(f"done.{seed}.{number}").touch()


if sys.argv[1] != "--broken":
    for seed in sys.argv[1:]:
        perform(int(seed), int(os.environ["RANK"]))
else:
    for number in range(programs.size_of(int(sys.argv[2]))):
        if not os.fork():
            perform(int(sys.argv[2]), number, broken=True)
            os._exit(0)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
