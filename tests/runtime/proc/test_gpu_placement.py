"""Which GPU "cuda" means. These need none: a stand-in for torch has a current device for each thread, as CUDA does."""

import json
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.quick]

CUDA = """
import os, threading

_thread, _lock, _queued, started, contexts = threading.local(), threading.Lock(), [], [], set()

def device_count():
    return len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))

def _lazy_call(call):
    call() if started else _queued.append(call)

def _lazy_init():
    if started and started != [os.getpid()]:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if not hasattr(_thread, "is_starting"):
        with _lock:
            _thread.is_starting = True
            while _queued:
                _queued.pop(0)()
            started[:] = [os.getpid()]

def current_device():
    _lazy_init()
    return getattr(_thread, "device", 0)

def set_device(index):
    _lazy_init()
    contexts.add(index)
    _thread.device = index

def allocate():
    if not started:
        _lazy_init()
    contexts.add(device := getattr(_thread, "device", 0))
    return device
"""


@pytest.fixture
def run(sh, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("from torch import cuda\nclass Tensor: ...\nclass dtype: ...\n")
    (tmp_path / "torch/cuda.py").write_text(CUDA)
    (tmp_path / "tools.py").write_text("def gpu():\n    import torch\n    return torch.cuda.allocate()\n")

    def run(source, devices="0,1,2,3"):
        done = sh.run(sys.executable, sh.script(source), CUDA_VISIBLE_DEVICES=devices)
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    return run


def test_every_thread_gets_the_procs_gpu_whichever_starts_cuda(run):
    lines, errors = run("""
        import asyncio, queue, threading
        from concurrent.futures import ThreadPoolExecutor
        from monarch_hpc.actor import this_host
        from tools import gpu

        class Loader(Actor):
            @endpoint
            async def load(self):
                import torch
                go, waiting, seen = queue.SimpleQueue(), threading.Barrier(3), []

                def blocked():
                    waiting.wait()
                    go.get()
                    seen.append(gpu())

                threads = [threading.Thread(target=blocked) for _ in range(2)]
                for thread in threads:
                    thread.start()
                waiting.wait()
                had_started = bool(torch.cuda.started)
                seen += [await asyncio.to_thread(gpu), gpu(), ThreadPoolExecutor().submit(gpu).result()]
                for thread in threads:
                    go.put(None)
                for thread in threads:
                    thread.join()
                return had_started, seen, sorted(torch.cuda.contexts)

        procs = this_host().spawn_procs({"gpus": 3})
        probe = procs.spawn("probe", Probe)
        print(json.dumps(probe.run.call(lambda: "torch" in sys.modules).get().values()))
        print(json.dumps(procs.spawn("loader", Loader).load.call().get().values()))
        print(json.dumps(probe.run.call(lambda: (gpu(), os.environ["CUDA_VISIBLE_DEVICES"])).get().values()))
    """)
    assert lines == [[False] * 3, [[False, [k] * 5, [k]] for k in range(3)], [[k, "0,1,2,3"] for k in range(3)]]
    assert not errors


def test_the_programs_own_choice_stays(run):
    lines, _ = run("""
        from monarch_hpc.actor import this_host
        from monarch_hpc.spmd import SPMDActor
        from tools import gpu

        def choose():
            import torch
            torch.cuda.set_device(3)

        def narrow():
            os.environ["CUDA_VISIBLE_DEVICES"] = "2"

        for bootstrap in (choose, narrow):
            probe = this_host().spawn_procs({"gpus": 2}, bootstrap).spawn("probe", Probe)
            print(json.dumps([probe.run.call(gpu).get().values() for _ in range(2)]))
        Path("script.py").write_text("import tools; assert tools.gpu() == 0")
        main = this_host().spawn_procs({"gpus": 2}).spawn("spmd", SPMDActor).main
        print(json.dumps(main.call("127.0.0.1", 1, ["script.py"]).get().values()))
    """)
    assert lines == [[[3, 3]] * 2, [[0, 0]] * 2, [True, True]]


def test_other_dimensions_slices_and_respawns(run):
    lines, errors = run("""
        from monarch_hpc.actor import this_host
        from tools import gpu

        for sizes in ({"replicas": 2, "gpus": 2}, {"gpus": 2, "replicas": 2}, {"loaders": 5}):
            print(ask(this_host(), gpu, **sizes))
        procs = this_host().spawn_procs({"gpus": 3}).respawn().get()
        print(procs.slice(gpus=slice(1, 3)).spawn("probe", Probe).run.call(gpu).get().values())
    """)
    assert (lines, errors) == ([[0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 2, 3, 0], [1, 2]], "")


@pytest.mark.parametrize(
    ("devices", "seen"), [("5,7", [[0, "5,7"], [1, "5,7"]]), ("MIG-a,MIG-b", [[0, "MIG-a"], [0, "MIG-b"]])]
)
def test_too_few_gpus_or_mig_slices_are_shared_in_turn(run, devices, seen):
    source = """
        from monarch_hpc.actor import this_host
        from tools import gpu

        print(json.dumps(ask(this_host(), lambda: (gpu(), os.environ["CUDA_VISIBLE_DEVICES"]), gpus=3)))
    """
    lines, errors = run(source, devices)
    (notice,) = errors.splitlines()
    assert lines == [[*seen, seen[0]]]
    assert "3 procs on a host with 2 GPUs" in notice


def test_a_machine_with_no_gpu_says_nothing(run):
    assert run("from monarch_hpc.actor import this_host\nprint(ask(this_host(), int, gpus=2))", "") == ([[0, 0]], "")
