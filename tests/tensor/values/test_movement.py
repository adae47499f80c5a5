"""reduce, to_mesh, slice_mesh and fetches."""

import functools
import operator

import pytest
import torch
from kit import wait_for
from tensors.tools import fail_on, shards

import monarch_hpc as monarch
from monarch_hpc._testing import mock_mesh

COMBINE = {"sum": operator.add, "product": operator.mul, "min": min, "max": max}
COMBINE |= {"band": operator.and_, "bor": operator.or_, "bxor": operator.xor}
GROUPS = {"dp": [[0, 2], [1, 3]] * 2, "tp": [[0, 1]] * 2 + [[2, 3]] * 2, (): [[0, 1, 2, 3]] * 4}


def numbered(mesh):
    """Rank r has [r + 1, 3r + 5]."""
    return mesh.process_idx() * torch.tensor([1, 3]) + torch.tensor([1, 5])


@pytest.mark.parametrize("kind", COMBINE)
@pytest.mark.parametrize("dims", GROUPS, ids=str)
def test_all_reduce_and_reduce_scatter(mesh, kind, dims):
    tensor = numbered(mesh)
    before = shards(tensor)
    expected = [
        [functools.reduce(COMBINE[kind], [before[r][i] for r in ranks]) for i in (0, 1)] for ranks in GROUPS[dims]
    ]
    assert shards(tensor.reduce(dims, kind)) == expected
    if dims:
        rows = [row[at] for row, at in zip(expected, shards(mesh.rank(dims)), strict=True)]
        assert shards(tensor.reduce(dims, kind, scatter=True)) == rows
    assert shards(tensor) == before


def test_average_gather_and_all_to_all(mesh):
    tensor = numbered(mesh)
    assert shards(tensor.float().reduce(["tp", "dp"], "avg")) == [[2.5, 9.5]] * 4
    assert shards(tensor.float().reduce("tp", "avg", scatter=True)) == [1.5, 6.5, 3.5, 12.5]
    assert shards(tensor.reduce("dp", "stack")) == [[[1, 5], [3, 11]], [[2, 8], [4, 14]]] * 2
    assert shards(tensor.reduce("tp", "stack", scatter=True)) == [[1, 2], [5, 8], [3, 4], [11, 14]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.complex64, torch.float8_e4m3fn])
def test_dtypes_that_gloo_lacks(mesh, dtype):
    total = mesh.rank("tp").to(dtype).reduce(())
    assert total.dtype is dtype
    assert shards(total.to(torch.complex64)) == [1 if dtype is torch.bool else 2] * 4
    assert shards(total.reduce("dp", "stack").to_mesh(mesh)) == [[shards(total)[0]] * 2] * 4


def test_in_place_out_strided_empty_and_lone(mesh):
    grid = torch.arange(4).reshape(2, 2)
    column = grid[:, 1]
    assert column.reduce_("dp") is column
    assert shards(grid) == [[[0, 2], [2, 6]]] * 4
    out = torch.zeros(2, 2, dtype=torch.int64).t()
    assert grid[0].reduce("tp", "stack", out=out) is out
    assert shards(out) == [[[0, 2], [0, 2]]] * 4
    assert shards(torch.ones(0).reduce("dp")) == [[]] * 4
    with mesh.slice(dp=slice(1)).activate():
        alone = torch.ones(1)
        alone.reduce("dp").add_(1), alone.reduce("dp", scatter=True).add_(1)
        assert shards(alone) == [[1]] * 2


@pytest.mark.parametrize(
    ("error", "text", "misuse"),
    [
        (KeyError, "pp", lambda x: x.reduce("pp")),
        (ValueError, "duplicate", lambda x: x.reduce(("dp", "dp"))),
        (ValueError, "unknown", lambda x: x.reduce("dp", "median")),
        (ValueError, "is not valid for multiple dimensions", lambda x: x.reduce(("dp", "tp"), "stack")),
        (ValueError, "is not valid for multiple dimensions", lambda x: x.reduce((), scatter=True)),
        (TypeError, "When scattering", lambda x: x.reduce("dp", scatter=True)),
        (ValueError, r"Reduce expects the shape to be torch.Size\(", lambda x: x.reduce("dp", out=x[1:])),
        (NotImplementedError, "to_mesh", lambda x: x.reduce("dp", mesh=x.mesh)),
        (TypeError, "avg", lambda x: x.long().reduce("dp", "avg")),
        (TypeError, "bor", lambda x: x.reduce("dp", "bor")),
        (ValueError, "in place", lambda x: x.reduce_("dp", "stack")),
        (ValueError, "in place", lambda x: x.reduce_("dp", scatter=True)),
        (TypeError, "REQUIRES_GRAD", lambda x: x.requires_grad_().reduce("dp")),
        (TypeError, "REQUIRES_GRAD", lambda x: x.requires_grad_().to_mesh(x.mesh)),
        (ValueError, "pairs ranks by name", lambda x: x.to_mesh(x.mesh.slice(dp=0))),
        (ValueError, "pairs ranks by name", lambda x: x.to_mesh(x.mesh.slice(dp=slice(1)))),
        (ValueError, "not on the tensor engine", lambda x: x.to_mesh(mock_mesh(2, 2))),
    ],
)
def test_misuse(mesh, error, text, misuse):
    with pytest.raises(error, match=text):
        misuse(torch.ones(3))


def test_to_mesh_copies_and_pairs_ranks_by_name(mesh):
    index = mesh.process_idx()
    index.to_mesh(mesh).add_(10)
    assert shards(index) == [0, 1, 2, 3]
    assert shards(index.to_mesh(mesh.rename(dp="tp", tp="dp"))) == [0, 2, 1, 3]
    assert shards(index.slice_mesh(dp=1).to_mesh(mesh)) == [2, 3, 2, 3]
    assert shards(index.slice_mesh(dp=1, tp=0).to_mesh(mesh)) == [2] * 4
    with mesh.slice(dp=0).activate():
        assert shards(mesh.process_idx().to_mesh(mesh.slice(dp=1))) == [0, 1]
    side = monarch.Stream("side")
    moved = index.to_mesh(mesh, side)
    with side.activate():
        assert (moved.stream, moved.to_mesh(mesh).stream, shards(moved)) == (side, side, [0, 1, 2, 3])


def test_the_top_level_functions_map_over_pytrees_and_record_no_autograd(mesh):
    tree = {"a": [torch.ones(1, requires_grad=True)], "b": mesh.process_idx(), "c": "text"}
    with torch.no_grad():
        results = [monarch.reduce(tree, "dp"), monarch.to_mesh(tree, mesh)]
        results.append(monarch.slice_mesh(tree, dp=0).to_mesh(mesh))
        assert monarch.reduce_(tree, "tp")["b"] is tree["b"]
    assert [shards(one["b"]) for one in (*results, tree)] == [[2, 4, 2, 4], [0, 1, 2, 3], [0, 1, 0, 1], [1, 1, 5, 5]]
    assert [(one["a"][0].requires_grad, one["c"]) for one in results] == [(False, "text")] * 3


def test_a_fetch_gives_local_copies_of_one_rank(mesh):
    index, weight = mesh.process_idx(), torch.ones(1, requires_grad=True)
    future = monarch.fetch_shard({"index": index, "more": [weight, 7]}, dp=1, tp=0)
    index.add_(10)
    assert isinstance(future, monarch.Future)
    fetched = future.result()
    assert (fetched["index"].item(), fetched["more"][1]) == (2, 7)
    assert (type(fetched["more"][0]), fetched["more"][0].requires_grad) == (torch.Tensor, False)
    assert monarch.inspect(index).item() == 10
    assert monarch.inspect(index, {"dp": 1, "tp": 1}).item() == 13
    with mesh.slice(dp=1).activate():
        assert monarch.inspect(mesh.process_idx(), tp=1).item() == 3
    for error, text, coordinates in [
        (ValueError, "Missing key", {"dp": 0}),
        (KeyError, "pp", {"dp": 0, "tp": 0, "pp": 0}),
        (IndexError, "out of range", {"dp": 2, "tp": 0}),
    ]:
        with pytest.raises(error, match=text):
            monarch.fetch_shard(index, **coordinates)


def test_a_fetch_waits_for_all_ranks_and_reports_a_failure_on_any(mesh, tmp_path):
    monarch.remote(lambda rank: rank == 3 and wait_for(tmp_path / "go"), propagate="inspect")(mesh.process_idx())
    futures = [monarch.fetch_shard(torch.ones(1)), monarch.fetch_shard(None)]
    for future in futures:
        with pytest.raises(TimeoutError):
            future.result(0.05)
    (tmp_path / "go").touch()
    assert (futures[0].result().item(), futures[1].result()) == (1, None)
    with pytest.raises(monarch.RemoteException, match="on rank 3"):
        monarch.inspect(fail_on(torch.ones(1), 3))


def test_call_on_shard_and_fetch_gives_any_value(mesh):
    make = monarch.remote(lambda rank, kind: kind(rank.item()))
    error = monarch.call_on_shard_and_fetch(make, mesh.process_idx(), kind=KeyError, shard={"dp": 1, "tp": 0}).result()
    assert (type(error), error.args) == (KeyError, (2,))
    assert monarch.call_on_shard_and_fetch(make, mesh.process_idx(), str).result() == "0"
