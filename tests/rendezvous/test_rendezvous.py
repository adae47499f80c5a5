"""Torch's own clients against our store."""

import os
import subprocess
import sys
from datetime import timedelta
from importlib.metadata import version

import psutil
import pytest
from kit import Probe, ask, procs

from monarch_hpc import config
from monarch_hpc.runtime.base.network import AddrType, own_ips, reserve_port
from monarch_hpc.runtime.base.system import WARNINGS
from monarch_hpc.spmd import setup_torch_elastic_env

pytestmark = pytest.mark.leak_check

TIMEOUT = timedelta(seconds=60)
needs_newer_torch = pytest.mark.skipif(version("torch").startswith("2.6."), reason="torch 2.6 lacks this")


@pytest.fixture(autouse=True)
def with_torch(nothing_leaks):
    import torch  # noqa: F401  Procs then inherit it from their fork server.

    config.configure(preload_torch=True)


def total(init_method=None, keep=None):
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method and init_method.format_map(os.environ), TIMEOUT, size, rank)
    dist.all_reduce(value := torch.tensor(rank + 1), group=dist.new_group())
    if keep is not None:
        keep.append(dist.group.WORLD)
    dist.destroy_process_group()
    return value.item()


def test_a_group_can_be_made_again_and_again_with_no_port_open_to_the_network():
    def groups():
        old = []  # As a model holds its group, and so its connection to the store.
        methods = [None, "tcp://{MASTER_ADDR}:{MASTER_PORT}", None]
        sums = [total(method, keep) for keep in (old, None) for method in methods]
        family = [psutil.Process(), *psutil.Process().children()]
        sockets = [one for process in family for one in process.net_connections() if one.status == "LISTEN"]
        return sums, {one.laddr.ip for one in sockets}

    place = procs(gpus=3)
    setup_torch_elastic_env(place)
    assert ask(place, groups) == [([6] * 6, {"127.0.0.1"})] * 3
    setup_torch_elastic_env(part := place.slice(gpus=slice(1, 3)))
    assert ask(part, total) == [3, 3]


def test_the_store_outlives_every_signal_that_slurm_may_send_as_a_warning():
    def warn():
        (gate,) = psutil.Process().children()
        for signum in WARNINGS:
            gate.send_signal(signum)

    place = procs(gpus=2)
    setup_torch_elastic_env(place)
    ask(place.slice(gpus=0), warn)
    assert ask(place, total) == [3, 3]


@needs_newer_torch
def test_a_script_may_choose_another_port_or_make_the_store_itself():
    def exchange():
        from torch.distributed import TCPStore

        rank = int(os.environ["RANK"])
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), 2, rank == 0, TIMEOUT)
        store.set(f"from {rank}", str(rank))
        return store.get(f"from {1 - rank}")

    setup_torch_elastic_env(place := procs(gpus=2))
    assert ask(place, exchange) == [b"1", b"0"]
    assert ask(place, total, f"tcp://127.0.0.1:{reserve_port()}") == [3, 3]


@pytest.mark.skipif("::1" not in own_ips(), reason="IPv6 is off")
def test_child_processes_make_groups_of_their_own_size_over_ipv6():
    program = """if True:
        import os, torch, torch.distributed as dist
        rank = 2 * int(os.environ["RANK"]) + bool(child := os.fork())
        dist.init_process_group("gloo", rank=rank, world_size=4)
        dist.all_reduce(value := torch.tensor(rank))
        dist.destroy_process_group()
        print(child and os.wait() and value.item() or "", end="")
    """

    def twice():
        return [subprocess.check_output([sys.executable, "-c", program], text=True, timeout=200) for _ in range(2)]

    setup_torch_elastic_env(place := procs(gpus=2), use_ipaddr=AddrType.IPv6)
    assert ask(place, lambda: os.environ["MASTER_ADDR"]) == ["::1"] * 2
    assert ask(place, twice) == [["6", "6"]] * 2


def test_survivors_and_new_procs_meet_at_the_same_port(faults):
    place, address = procs(gpus=2), ("127.0.0.1", reserve_port())
    for victim in (0, 1, None):
        setup_torch_elastic_env(place, *address)
        assert ask(place, total) == [3, 3]
        if victim is not None:
            with pytest.raises(RuntimeError, match="exited"):
                ask(place.slice(gpus=victim), os._exit, 1)
            place = place.respawn(keep_live=True).get()


def test_the_store_answers_as_torchs_does():
    def answers(is_ours):
        from concurrent.futures import ThreadPoolExecutor

        from torch.distributed import TCPStore

        own = TCPStore("127.0.0.1", 0, is_master=True)
        port = int(os.environ["MASTER_PORT"]) if is_ours else own.port
        store, other = (TCPStore("127.0.0.1", port, timeout=TIMEOUT) for _ in range(2))
        soon = timedelta(milliseconds=20)
        steps = [
            ("set", "a", "1"), ("add", "a", -5), ("add", "new", 2), ("append", "a", "x"), ("append", "b", ""),
            ("compare_set", "c", "old", "1"), ("compare_set", "c", "", "2"), ("compare_set", "c", "no", "3"),
            ("compare_set", "c", "2", "4"), ("multi_set", ["d", "e"], [bytes(1 << 20), b"\xff"]),
            ("multi_get", ["a", "b", "c", "d", "e"]), ("check", ["a", "z"]), ("check", ["a", "b"]),
            ("wait", ["a", "z"], soon), ("delete_key", "a"), ("delete_key", "a"), ("num_keys",),
            ("queue_push", "q", "1"), ("queue_push", "q", "2"), ("queue_len", "q"), ("queue_pop", "q"),
            ("queue_pop", "q"), ("queue_pop", "q", False), ("barrier", "alone", 2, soon), ("list_keys",),
        ]  # fmt: skip
        seen = []
        for name, *args in steps:
            try:
                answer = getattr(store, name)(*args)
                seen.append(sorted(answer) if name == "list_keys" else answer)
            except (RuntimeError, AttributeError) as error:
                seen.append(type(error).__name__)
        with ThreadPoolExecutor() as pool:
            late = pool.submit(other.get, "late")
            store.set("late", "here")
            if hasattr(store, "barrier"):
                list(pool.map(lambda one: one.barrier("both", 2), (store, other)))
            return [*seen, late.result()]

    setup_torch_elastic_env(place := procs())
    probe = place.spawn("probe", Probe)
    assert probe.run.call_one(answers, True).get() == probe.run.call_one(answers, False).get()


@pytest.mark.parametrize("shares_the_store", ["0", "1"])
@needs_newer_torch
def test_a_checkpoint_is_saved_from_a_background_process(tmp_path, monkeypatch, shares_the_store):
    monkeypatch.setenv("DCP_USE_PREFIX_STORE", shares_the_store)

    def save_and_load():
        import torch
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp

        dist.init_process_group("gloo", timeout=TIMEOUT)
        name, kind = f"rank{dist.get_rank()}", dcp.state_dict_saver.AsyncCheckpointerType.PROCESS
        state = {name: torch.tensor(dist.get_rank() + 5)}
        dcp.async_save(state, checkpoint_id=tmp_path, async_checkpointer_type=kind).result()
        dcp.load(loaded := {"rank0": torch.tensor(0), "rank1": torch.tensor(0)}, checkpoint_id=tmp_path)
        return [value.item() for value in loaded.values()]

    setup_torch_elastic_env(place := procs(gpus=2))
    assert ask(place, save_and_load) == [[5, 6]] * 2
