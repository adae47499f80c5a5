"""What an agent arranges on its node: the number of ranks, their GPUs and cores, and their timers."""

import os

import pytest
from torchrun_here import messages, run

from monarch_hpc.torchrun.agent import numa

CORES = os.sched_getaffinity(0)


@pytest.fixture
def two_gpus(sh):
    rows = "echo '0, GPU-a, 00000000:FE:00.0'; echo '1, GPU-b, 00000000:FF:00.0'"
    sh.env["PATH"] += f":{sh.write('bin/nvidia-smi', f'#!/bin/sh{os.linesep}{rows}').parent}"
    sh.env.pop("CUDA_VISIBLE_DEVICES", None)


def test_ranks_are_counted_on_the_node(sh):
    body = "rank or print(os.environ['WORLD_SIZE'])"
    assert int(run(sh, "--nproc-per-node auto", body, CUDA_VISIBLE_DEVICES="").stdout) == len(CORES)
    assert "finds no GPU" in run(sh, "--nproc-per-node gpu", body, status=1, CUDA_VISIBLE_DEVICES="").stderr


@pytest.mark.parametrize("flag", ["--virtual-local-rank", "--numa-binding node"])
def test_too_few_gpus_are_refused(sh, two_gpus, flag):
    (message,) = messages(run(sh, f"--nproc-per-node 2 {flag}", "", status=1, CUDA_VISIBLE_DEVICES="1").stderr)
    assert "needs a GPU for each of the 2 ranks" in message


def test_numa_binding_pins_each_rank(sh, two_gpus):
    done = run(sh, "--nproc-per-node 2 --numa-binding exclusive", "import csv; print(rank, *os.sched_getaffinity(0))")
    found = [set(map(int, line.split()[1:])) for line in sorted(done.stdout.splitlines())]
    assert found == numa.cores_of_ranks("exclusive", 2, sh.env)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("mode", "expected"),
    [("node", range(4, 8)), ("socket", range(8)), ("exclusive", [6, 7]), ("core-complex", [6, 7])],
)
def test_each_binding_on_a_machine_of_two_sockets(tmp_path, monkeypatch, mode, expected):
    for core in range(16):
        facts = {
            f"node{core // 4}/cpulist": "",
            "topology/physical_package_id": core // 8,
            "topology/thread_siblings_list": core // 2,
            "cache/index0/shared_cpu_list": core,
            "cache/index3/shared_cpu_list": core // 2,
        }
        for name, value in facts.items():
            (path := tmp_path / f"cpu{core}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(value))
    monkeypatch.setattr(numa, "_CPUS", tmp_path)
    monkeypatch.setattr(numa, "_nodes_of_gpus", lambda _: [1, 2, 1])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert numa.cores_of_ranks(mode, 3, {})[2] == set(expected)


def test_a_timer_of_torchs_signals_the_process_that_has_set_it(sh):
    body = """
        from torch.distributed.elastic.timer import FileTimerClient, expires

        def overrun(scope, number=signal.SIGKILL):
            with expires(0.1, scope, FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"], number)):
                time.sleep(200)

        with expires(1, "kept", FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"])):
            pass
        if not os.fork():
            overrun("child")
        print(os.wait()[1])
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        try:
            overrun("handled", signal.SIGUSR1)
        except KeyboardInterrupt:
            time.sleep(1)
        overrun("step")
    """
    done = run(sh, "", body, status=137, TORCHELASTIC_ENABLE_FILE_TIMER="1")
    assert done.stdout == "9\n"
    assert "has passed the deadline of its timer 'step'" in done.stderr
