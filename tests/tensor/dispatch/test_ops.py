"""Distributed tensors: what they share with local ones, and the errors for misuse."""

import copy
import threading
import weakref

import pytest
import torch
from kit import wait_for
from tensors import tools
from tensors.tools import assert_close, on_ranks, shards
from torch.nn.functional import linear

import monarch_hpc as monarch


def test_ops_return_at_once_and_each_rank_has_its_own_values(mesh, tmp_path):
    monarch.remote(wait_for, propagate="inspect")(tmp_path / "go")
    tensor = torch.tensor([1.0, 2.0]) * mesh.process_idx()
    assert isinstance(tensor, monarch.Tensor)
    assert isinstance(tensor, torch.Tensor)
    assert (tensor.mesh, tensor.stream.name, tensor.dropped) == (mesh, "main", False)
    assert "shape=(2,), dtype=torch.float32" in repr(tensor)
    (tmp_path / "go").touch()
    assert shards(tensor) == [[0, 0], [1, 2], [2, 4], [3, 6]]


def test_an_op_runs_on_the_mesh_of_its_inputs(engine):
    row = engine.slice(dp=1)
    with row.activate():
        tensor = torch.ones(2, 2)
    assert (tensor + 1).mesh is row
    assert shards(torch.nn.functional.dropout(tensor[[0]], 0.0) + torch.zeros_like(tensor[0])) == [[[1, 1]]] * 2
    with engine.activate():
        assert torch.cat([tensor, tensor]).mesh is row


PROGRAMS = {
    "promotion": lambda x: (x.long() + 1.5, x.half() * x.double(), x.bool() + 1, x.int() / 2, x.bool() + True),
    "scalar types": lambda x: [x.long() * one for one in (1, 1.0, True, 1j)],
    "views": lambda x: (x.t(), x[1:, ::2], x.expand(2, 2, 3), x.view(torch.int32), x.unbind(), x.diagonal()),
    "write through a view": lambda x: (x[0].mul_(3), x),
    "setitem": lambda x: (x.__setitem__((0, [0, 2]), 7.0), x.__setitem__(x > 4, 0), x),
    "out": lambda x: (torch.add(x, 1, out=torch.empty(0)), torch.max(x, 0, out=(x.new_empty(3), x[0].long()))[1]),
    "t_": lambda x: (x.t_(), x + 1),
    "unsqueeze_": lambda x: (x.unsqueeze_(0), x.squeeze_()),
    "resize_": lambda x: (x.resize_(4), x.clone().resize_(3, 4).fill_(1)),
    "channels last": lambda x: x.expand(2, 4, 2, 3).contiguous(memory_format=torch.channels_last).relu(),
    "conjugate": lambda x: ((x * 1j).conj(), (x * 1j).conj().imag, (x * 1j).conj() * 2),
    "data": lambda x: (x.data.add_(1), setattr(x, "data", x[0] * 2), x),
    "deepcopy": lambda x: [(pair := copy.deepcopy([x, x[1]]))[0].zero_(), pair[1], x],
    "empty": lambda x: (x[:0], torch.tensor([]), x[:0].sum(), torch.cat([x[:0], x])),
    "batch norm": lambda x: (torch.batch_norm(x, None, None, m := x[0] * 0, x[0] + 1, True, 0.5, 1e-5, False), m),
    "norms with wider parameters": lambda x: (
        torch.native_layer_norm(x.bfloat16(), [3], x[0], x[1], 1e-5),
        torch.native_group_norm(x.half(), x[0], x[1], 2, 3, 1, 1, 1e-5),
        torch.native_batch_norm(x.bfloat16(), None, None, x[0] * 0, x[0] + 1, True, 0.5, 1e-5),
    ),
    "linear with a wider bias": lambda x: (
        linear(rows := x.expand(2, 2, 3).bfloat16().transpose(0, 1), x.bfloat16(), x[:, 0]),
        linear(rows, weight=x.bfloat16(), bias=x[:, 0]),
        torch.autocast("cpu")(linear)(rows.float(), x, x[:, 0].double()),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_layouts_and_values_follow_local_torch(engine, name):
    def run():
        result = PROGRAMS[name](torch.arange(6.0).reshape(2, 3))
        return [leaf for leaf in torch.utils._pytree.tree_leaves(result) if leaf is not None]

    def layouts(tensors):
        return [(one.shape, one.stride(), one.storage_offset(), one.dtype, one.device) for one in tensors]

    expected = run()
    with engine.activate():
        actual = run()
    assert layouts(actual) == layouts(expected)
    assert_close(actual, expected)


def test_a_wider_bias_is_an_error_where_torch_fuses_it_with_the_product(mesh):
    with pytest.raises((RuntimeError, monarch.RemoteException), match="must have the same dtype"):
        linear(torch.ones(2, 3), torch.ones(4, 3), torch.ones(4).double()).tolist()


def test_the_controllers_default_dtype_and_autocast_apply(mesh):
    torch.set_default_dtype(torch.float64)
    try:
        made = [torch.ones(1), torch.arange(3) / 3]
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        made.append(torch.ones(2, 2) @ torch.ones(2, 2))
    expected = [torch.float64, torch.float64, torch.bfloat16]
    assert [one.dtype for one in made] == [one.dtype for one in monarch.inspect(made)] == expected


def test_inference_mode(mesh):
    layer, before = torch.nn.Linear(2, 2), torch.ones(3, 2)
    with torch.inference_mode():
        inside = layer(before).reshape(-1).add_(1).to(torch.float64).contiguous()
        assert before[0].sum().item() == 2
    assert shards(inside) == shards((layer(before).reshape(-1) + 1).double())


def test_shape_errors_are_raised_at_the_call_in_torchs_words(mesh):
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    with pytest.raises(IndexError, match="out of range"):
        torch.ones(2).sum(3)


def test_shards_are_freed_with_their_last_handle_or_by_drop(mesh):
    def watch(tensor):
        tools.note(weakref.ref(tensor.untyped_storage()))

    def living():
        return on_ranks(lambda: [ref() is not None for ref in tools.ran])[0]

    first, second = torch.ones(4), torch.ones(4)
    on_ranks(watch, first), on_ranks(watch, second)
    views = first[1:], second[1:]
    del first
    assert living() == [True, True]
    view = views[1]
    del views
    assert living() == [False, True]
    second.drop()
    assert second.dropped
    assert view.dropped
    assert living() == [False, False]
    on_ranks(lambda: tools.ran.clear())


def test_values_are_read_if_all_ranks_agree(mesh):
    two = torch.ones(2).sum()
    assert (two.item(), bool(two), float(two), int(two), f"{two:.1f}") == (2, True, 2, 2, "2.0")
    assert torch.equal(two, two + 0)
    assert not torch.allclose(two, two + 1)
    assert str((two * torch.nan).item()) == "nan"
    for read in (torch.Tensor.item, bool, float, lambda rank: torch.equal(rank, rank * 0)):
        with pytest.raises(RuntimeError, match=r"disagree(.|\n)*inspect"):
            read(mesh.rank("tp"))


def test_a_known_constant_is_forgotten_when_anything_writes_to_it(mesh):
    writes = [
        lambda x: x.add_(2),
        lambda x: x.view(1).mul_(3),
        lambda x: x.reduce_("dp").add_(1),
        lambda x: monarch.remote(lambda x: x.fill_(3), propagate="inspect")(x),
        lambda x: monarch.compile(lambda x: x.add_(2))(x),
        lambda x: torch._foreach_add_([x], 2),
    ]
    for write in writes:
        write(constant := torch.tensor(1.0))
        assert constant.item() == 3


def test_local_tensors(engine):
    local = torch.ones(())
    with engine.activate():
        remote = torch.ones(2)
        assert local.item() == 1
        for misuse in (lambda: local + 1, lambda: local == local, lambda: remote * local, lambda: local.sum()):
            with pytest.raises(TypeError, match="LOCAL_TENSOR"):
                misuse()
    with pytest.raises(TypeError, match=r"add.*float32\[2\], float32\[\] <- LOCAL_TENSOR\)\n.*no_mesh"):
        remote + local
    for misuse in (lambda: local + remote, lambda: remote.add_(local)):
        with pytest.raises(TypeError, match="LOCAL_TENSOR"):
            misuse()
    assert shards(remote) == [[1, 1]] * 4


def test_wrong_mesh_stream_and_dropped(mesh):
    whole = torch.ones(1)
    with mesh.slice(dp=0).activate(), pytest.raises(TypeError, match=r"WRONG_MESH.*to_mesh"):
        whole + torch.ones(1)
    with monarch.Stream("side").activate(), pytest.raises(TypeError, match=r"WRONG_STREAM.*borrow"):
        whole + 1
    whole.drop()
    with pytest.raises(TypeError, match=r"DROPPED.*is dropped at(.|\n)*whole\.drop\(\)"):
        whole + 1
    with pytest.raises(TypeError, match="DROPPED"):
        monarch.inspect(whole)


def test_each_thread_has_its_own_active_mesh(mesh):
    found = {}

    def work(dp):
        found[dp, "before"] = type(torch.ones(1))
        with mesh.slice(dp=dp).activate():
            total = torch.zeros(())
            for _ in range(600):
                total = total + dp + 1
            found[dp] = total.reduce("tp").item()

    threads = [threading.Thread(target=work, args=(dp,)) for dp in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert found == {0: 1200, 1: 2400, (0, "before"): torch.Tensor, (1, "before"): torch.Tensor}


def test_workers_import_the_module_of_a_custom_op_or_say_that_they_cannot(mesh):
    from tensors.custom_ops import halve

    assert shards(halve(torch.ones(()))) == [0.5] * 4
    library = torch.library.Library("only_here", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", torch.clone, "Meta")
    with pytest.raises(monarch.RemoteException, match=r"has no op only_here\.same"):
        monarch.inspect(torch.ops.only_here.same(torch.ones(1)))


def test_torch_compile_runs_its_function_as_it_is(mesh):
    assert shards(torch.compile(lambda x: x * 2 + 1)(mesh.rank("tp"))) == [1, 3] * 2
