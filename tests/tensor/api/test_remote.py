"""Remote functions, and values that stay on the workers."""

import dataclasses
import os
import sys
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from kit import wait_for
from tensors import tools
from tensors.tools import fail_on, on_ranks, shards

import monarch_hpc as monarch
from monarch_hpc import OpaqueRef, remote
from monarch_hpc.cached_remote_function import remote_autograd_function
from monarch_hpc.opaque_module import OpaqueModule
from monarch_hpc.opaque_object import OpaqueObject, opaque_method
from monarch_hpc.tensor.values.propagation import run_and_wait


def test_the_ways_to_name_a_function(mesh, tmp_path):
    (tmp_path / "only_on_workers.py").write_text("def triple(x): return 3 * x")
    on_ranks(lambda: sys.path.append(str(tmp_path)))
    factor = 4

    @remote
    def closure(x):
        return x * factor

    one = torch.ones(())
    results = [remote(tools.double)(one), remote("only_on_workers.triple")(one), closure.rref(one)]
    assert [result.item() for result in results] == [2, 3, 4]
    assert "only_on_workers" not in sys.modules
    with pytest.raises(TypeError, match="callable, or a path"):
        remote(5)
    monarch.function_resolvers.append(lambda number: (lambda x: x * number) if number == 5 else None)
    try:
        assert remote(5)(one).item() == 5
    finally:
        monarch.function_resolvers.pop()


def test_arguments(mesh):
    class Box:
        content = None

    box = Box()
    box.content = torch.ones(1, requires_grad=True)
    assert on_ranks(lambda box: (type(box.content), box.content.requires_grad), box)[0] == (torch.Tensor, False)
    assert not remote(tools.double)(box.content).requires_grad
    dims = on_ranks(lambda mesh: {n: (d.rank, d.size, d.members) for n, d in mesh.dims.items()}, mesh)
    assert dims[2] == {"dp": (1, 2, [0, 2]), "tp": (0, 2, [2, 3])}
    with monarch.no_mesh.activate(), pytest.raises(TypeError, match="require an active device mesh"):
        remote(os.getpid)()
    with pytest.raises(TypeError, match="LOCAL_TENSOR"):
        remote(tools.double)(monarch.inspect(box.content))


def test_a_propagator_gives_structure_views_and_mutations(mesh):
    def function(x, y, label):
        return {"view": x[1:], "new": y.add_(1) * 2, "label": label}

    def propagate(x, y, label):
        assert not isinstance(x, monarch.Tensor)
        return function(x, y, "predicted")

    x, y = torch.zeros(3), torch.zeros(1)
    result = remote(function, propagate=propagate)(x, y=y, label="real")
    result["view"].add_(5)
    assert (result["label"], shards(result["new"])[0], shards(x)[0], shards(y)[0]) == ("predicted", [2], [0, 5, 5], [1])
    with monarch.Stream("side").borrow(y)[1], pytest.raises(TypeError, match="MUTATING_BORROW"):
        remote(function, propagate=propagate)(x, y, "")
    x.drop()
    assert result["view"].dropped


def test_inspect_and_mocked(mesh):
    assert remote(tools.double, propagate="inspect")(torch.ones(1)) is None
    with pytest.raises(NotImplementedError, match="mocked"):
        remote(tools.double, propagate="mocked")(torch.ones(1))
    with pytest.raises(ValueError, match="propagate is"):
        remote(tools.double, propagate="guess")


@pytest.mark.parametrize("propagate", [None, "cached"])
def test_a_function_with_no_propagator_runs_once_for_each_call(mesh, propagate):
    @remote(propagate=propagate)
    def bump(x, step):
        tools.note(step)
        return x.add_(step)[:1]

    x = torch.zeros(2)
    views = [bump(x, step) for step in (1, 1, 2)]
    assert (on_ranks(tools.take_notes), shards(x)) == ([[1, 1, 2]] * 4, [[4, 4]] * 4)
    x.drop()
    assert all(view.dropped for view in views)


@pytest.mark.parametrize("returns", [True, False])
def test_later_calls_do_not_wait(mesh, tmp_path, returns):
    def waits(x):
        wait_for(tmp_path / "go")

    (tmp_path / "go").touch()
    function = remote((lambda x: waits(x) or x + 1) if returns else waits)
    function(torch.ones(1))
    (tmp_path / "go").unlink()
    result = function(torch.ones(1))
    (tmp_path / "go").touch()
    assert shards(result)[0] == [2] if returns else monarch.inspect(result) is None


def test_results_that_depend_on_values_are_fresh(mesh):
    @dataclasses.dataclass
    class Box:
        content: torch.Tensor

    def results(function):
        return [remote(function)(torch.tensor(values)) for values in ([0, 0], [1, 2])]

    assert results(torch.Tensor.tolist) == [[0, 0], [1, 2]]
    assert results(lambda x: sum(x.tolist()) or None) == [None, 3]
    assert [len(one) for one in results(lambda x: x[x > 0]) + results(torch.unique)] == [0, 2, 1, 2]
    assert [shards(box.content)[0] for box in results(lambda x: Box(x + 1))] == [[1, 1], [2, 3]]
    with pytest.raises(RuntimeError, match=r"ranks disagree(.|\n)*\.call\(\)"):
        remote(int)(mesh.rank("tp"))


@pytest.mark.parametrize("later", [lambda x: x[:1] + 0, lambda x: x.double(), lambda x: [x + 0], lambda x: x, print])
def test_a_result_that_changes_unforeseen_fails(mesh, later):
    @remote
    def shifty(x):
        tools.note(0)
        return later(x) if len(tools.ran) > 1 else x + 0

    shifty(torch.ones(2))
    with pytest.raises(monarch.RemoteException, match=r"shifty has another result(.|\n)*propagate="):
        monarch.inspect(shifty(torch.ones(2)))
    on_ranks(tools.take_notes)


def test_a_call_follows_autocast_the_default_device_and_flags(mesh):
    x, dropout = torch.ones(2, 2), torch.nn.Dropout(1)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            for square in (remote(torch.mm), remote(torch.mm, propagate=torch.mm)):
                assert square(x, x).dtype is monarch.inspect(square(x, x)).dtype is dtype
    with torch.device("meta"):
        assert on_ranks(lambda: torch.ones(1).is_meta) == [True] * 4
    apply = remote(lambda module, x: module(x))
    assert [apply(dropout.train(flag), x).sum().item() for flag in (True, False, True)] == [0, 4, 0]


def test_a_global_that_only_the_script_has_changed_is_an_error(mesh, monkeypatch):
    scaled = remote(tools.scaled)
    assert scaled(torch.ones(())).item() == 2
    monkeypatch.setattr(tools, "FACTOR", 3)
    with pytest.raises(monarch.RemoteException, match=r"tools\.FACTOR to 3"):
        scaled(torch.ones(()))
    on_ranks(lambda: setattr(tools, "FACTOR", 3))
    assert scaled(torch.ones(())).item() == 3


def test_the_context_of_a_remote_autograd_function_is_fresh(mesh):
    class ByPeak(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.peak = max(x.tolist())
            return x * ctx.peak

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.peak

    function = remote_autograd_function(ByPeak)
    for peak in (2.0, 3.0):
        function.apply(x := torch.tensor([peak], requires_grad=True)).backward()
        assert x.grad.item() == peak


def test_a_first_call_raises_at_once_and_has_real_groups(mesh):
    with pytest.raises(monarch.RemoteException, match="ZeroDivisionError"):
        remote(lambda: 1 / 0)()

    @remote
    def total(x, group):
        dist.all_reduce(x, group=group)
        return x + 0

    assert shards(total(mesh.process_idx(), mesh.process_group("tp"))) == [1, 1, 5, 5]


def test_a_wrong_count_of_tensors_fails_and_a_wrong_shape_only_warns(mesh):
    with pytest.raises(monarch.RemoteException, match="returned 2 tensors, but its propagator predicted 1"):
        monarch.inspect(remote(lambda x: (x, x), propagate=torch.clone)(torch.ones(1)))
    on_ranks(lambda: setattr(warnings, "showwarning", lambda message, *_: tools.note(str(message))))
    loose = remote("torch.arange", propagate=lambda _: torch.empty(1))
    assert shards(loose(3) + 1) == shards(loose(3).to_mesh(mesh) + 1) == [[1, 2, 3]] * 4
    assert shards(loose(3).reduce("dp")) == [[0, 2, 4]] * 4
    assert on_ranks(tools.take_notes)[0] == [
        "torch.arange returned another shape or dtype than its propagator predicted."
    ]


def test_call_gives_real_results_over_the_active_mesh(mesh):
    index, read = mesh.process_idx(), remote(int)
    assert read.call(index).get().item(dp=1, tp=0) == 2
    with pytest.raises(ValueError, match="one rank"):
        read.call_one(index)
    with mesh.slice(tp=1).activate():
        assert read.call(index).get().values() == [1, 3]
    with mesh.slice(dp=1, tp=0).activate():
        assert read.call_one(index).get() == 2


def test_workers_have_rank_variables(mesh):
    def read():
        return [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]

    assert on_ranks(read)[3] == [3, 4, 3, 4]
    with monarch.local_mesh(hosts=2, gpus_per_host=1) as other, other.activate():
        assert on_ranks(read) == [[0, 2, 0, 1], [1, 2, 0, 1]]


make_ref = remote(lambda value: OpaqueRef([value]), propagate=lambda value: OpaqueRef(None))


def test_an_opaque_ref_keeps_a_value_until_its_handle_goes(mesh):
    ref = make_ref(mesh.process_idx())
    assert on_ranks(lambda tree: int(tree["ref"].value[0]), {"ref": ref}) == [0, 1, 2, 3]
    remote(lambda ref: setattr(ref, "value", tools.Counter(5)), propagate="inspect")(ref)
    assert on_ranks(lambda ref: ref.value.total, ref) == [5] * 4
    for misuse in (lambda: OpaqueRef(1), lambda ref=ref: ref.value):
        with pytest.raises(RuntimeError, match="remote function"):
            misuse()
    on_ranks(lambda ref: tools.note(weakref.ref(ref.value)), ref)
    del ref, misuse
    assert on_ranks(lambda: tools.take_notes()[0]()) == [None] * 4
    with pytest.raises(monarch.RemoteException, match="made to fail"):
        on_ranks(lambda ref: None, make_ref(fail_on(torch.ones(1), 1)))


def test_opaque_objects(mesh):
    class Counter(OpaqueObject):
        @opaque_method
        def add(self, tensor):
            return torch.empty(self.size)

    counter = Counter("tensors.tools.Counter", start=torch.ones(2))
    counter.size = 2
    assert shards(counter.add(mesh.rank("dp"))) == [[1, 1], [1, 1], [2, 2], [2, 2]]
    assert shards(counter.call_method("add", lambda self, x: x.clone(), torch.ones(2)))[3] == [3, 3]
    assert counter.call_method_on_shard_and_fetch("describe", "is ").result() == "is [2.0, 2.0]"
    assert OpaqueObject(tools.Counter, torch.ones(())).call_method_on_shard_and_fetch("describe", "").result() == "1.0"


def test_an_opaque_module_trains_like_the_module(engine):
    def build():
        torch.manual_seed(0)
        module = torch.nn.Linear(3, 2)
        module.unused = torch.nn.Parameter(torch.ones(1))
        return module

    def train(module, **options):
        x, optimizer = torch.ones(4, 3, requires_grad=True), torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (loss := module(x, **options).square().sum()).backward()
            optimizer.step()
        return [loss, x.grad, *module.parameters()]

    expected = train(build())
    with engine.activate():
        module = OpaqueModule(build)
        tools.assert_close(train(module, propagator=lambda self, x: x.new_empty(4, 2)), expected)
        assert shards(module.parameters()[2].grad) == [[0]] * 4
        tools.assert_close(module.call_method("get_parameter", lambda self, name: torch.empty(2), "bias"), expected[3])


def test_run_and_wait_runs_once_and_leaves_the_tensors_on_the_ranks(mesh):
    def work(x, out, group):
        tools.note("ran")
        dist.all_reduce(x, group=group)
        return {"view": x[1:], "found": torch.nonzero(x, out=out), "count": len(x)}

    x, out = torch.tensor([0, 1, 2]), torch.empty(0, dtype=torch.int64)
    result = run_and_wait("work", work, (x, out), {"group": mesh.process_group("tp")})
    result["view"].add_(mesh.rank("dp"))
    assert on_ranks(tools.take_notes) == [["ran"]] * 4
    assert (result["count"], out.shape, shards(result["found"])[3], shards(x)[3]) == (3, (2, 1), [[1], [2]], [0, 3, 5])
    for differs in (torch.nonzero, int):
        with pytest.raises(RuntimeError, match=r"disagree on the result of differs.*inspect\(\).*remote\("):
            run_and_wait("differs", differs, (mesh.rank("dp"),), {})
    with pytest.raises(monarch.RemoteException, match="ZeroDivisionError"):
        run_and_wait("fails", lambda rank: 1 // int(rank), (mesh.rank("dp"),), {})
