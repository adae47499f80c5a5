"""Small programs give on each rank what they give in local torch."""

import copy
import weakref

import numpy
import pytest
import torch
from tensors.tools import shards
from torch import nn
from torch.utils._pytree import tree_map_only

import monarch_hpc as monarch

# Each sets `r`. `local` is a tensor from before the mesh, and `outside` leaves the mesh for a while.
IDIOMS = """
t = torch.tensor(3); t += 1; r = t, t.item(), t * torch.ones(2)
a, b = torch.tensor(1.0), torch.zeros(()); torch._foreach_add_([a, b, a], 2); r = a, b, a.item(), b.item(), a._version
t = torch.tensor(2.0); t += t; t.add_(t, alpha=2); r = t, t.item()
r = f"{torch.ones(2).sum()} {torch.ones(2).sum():.2f}", torch.arange(4).view(2, 2).t().tolist()
r = torch.tensor([[torch.ones(2).sum()], [torch.tensor(5)]]), float(numpy.mean([torch.ones(()), torch.zeros(())]))
a = numpy.zeros(3); t = torch.from_numpy(a); a[0] = 1; r = [t + 0]; t += 2; r += [a.tolist(), t]
a = numpy.zeros(3); t = torch.from_numpy(a); a[1] = 7; del a; r = t.sum(), t.add_(1)
a = numpy.zeros((3, 4)); t, u = torch.as_tensor(a[:, 1]), torch.asarray(a.T); t += 1; a[0] = 5; r = t, u, u.stride()
a = numpy.zeros(2); t = torch.tensor(a); a[0] = 1; t += 2; r = t, a.tolist()
r = torch.from_numpy(numpy.frombuffer(bytes(range(256)) * 4000, "u1")); junk = [bytes(1024000) for _ in range(9)]; r = r.sum()
a = numpy.zeros(()); t = torch.from_numpy(a); a += 1; r = t.item()
t = torch.zeros(4); a, b = t.numpy(), t[2:].numpy(); t += 1; b[0] = 5; r = a.tolist(), t * 1, numpy.asarray(t).tolist()
t = torch.zeros(4); b, a = t[2:].numpy(), t.numpy(); b[0] = 5; r = t * 1, a.tolist()
r = torch.zeros(2, 2).copy_(local), local.to("cpu") * 2, torch.tensor(local)
local.copy_(torch.arange(2.0)); r = local.tolist()
t = local.to(torch.float32); t += 1; r = local.tolist(), nn.Parameter(local)
a = torch.arange(6).view(3, 2); a[torch.tensor(1)].zero_(); a[a.sum() % 3] += 4; r = a, a[a[0, 0] % 2, None]
a = torch.arange(24).view(2, 3, 4); r = a[torch.ones(1).long().sum(), :, torch.tensor([0, 1])]
a = torch.arange(6.0); r = a[a > 2], a.nonzero(), (a // 2).unique(return_counts=True), a.tensor_split(a[2:4].long())
a = torch.arange(4.0, requires_grad=True); a[a > 1].pow(2).sum().backward(); r = a.grad
r = torch.arange(3).repeat_interleave(torch.arange(3)), torch.arange(3).bincount(), nn.functional.one_hot(torch.arange(3))
p = nn.utils.rnn.pack_padded_sequence(x := torch.rand(2, 4, 2).requires_grad_(), [2, 4], True, False); r = nn.utils.rnn.pad_packed_sequence(nn.GRU(2, 3)(p)[0], True, 7); r[0].sum().backward(); r = r, x.grad
r = torch.ones(1).new_tensor([t := torch.ones(2).sum()]), torch.LongTensor([t.long()]), torch.tensor([t > 1]), torch.inference_mode()(lambda: (torch.ones(2).tolist(), local.tolist()))()
torch.rand(3); g, h = torch.default_generator.clone_state(), copy.deepcopy(torch.default_generator); r = [torch.rand(1, generator=one) for one in (g, h, None)]
mean = torch.zeros(()); torch.batch_norm_update_stats(torch.ones(4, 1), mean.view(1), torch.ones(1), 0.5); r = mean.item()
t = torch.zeros(2, 2); t[0] = local; t[1, None] = local; r = t
torch.set_flush_denormal(True); r = torch.tensor([1e-30]) * 1e-10; torch.set_flush_denormal(False); r = r, torch.tensor([1e-30]) * 1e-10
import pickle; r = pickle.loads(pickle.dumps(torch.tensor([1j]).conj())) + 0
import contextlib; r = 0; exec("with contextlib.suppress(torch.linalg.LinAlgError): r = torch.linalg.cholesky(-torch.eye(2))")
t = torch.tensor(3.0); t.numpy()[...] = 5; r = t.item(), t.item()
t = torch.zeros(4); a = t[:2].numpy(); b = t.numpy(); b += 1; a += 1; r = t + 0, b.tolist()
t = outside(local.detach).to("cpu"); t += 1; r = local.tolist()
r = (torch.ones(2) > 0) ** True
z = torch.tensor([1j, 2j]); z.conj().imag.random_(generator=torch.Generator()); r = z
x = torch.rand(2, 3, 4).permute(2, 0, 1).requires_grad_(); r = torch.autograd.grad(x.masked_select(x > 0.5).sum(), x)[0]; r = r, r.stride()
x = torch.rand(3); r = nn.HuberLoss()(x.bfloat16(), x * 2), torch.normal(x.bfloat16(), x), x.outer(x).double().addr(x, x); r = r, [str(one.dtype) for one in r]
r = torch.linspace(torch.tensor(1j), 4, 3), torch.logspace(0, torch.tensor(1j), 2); r = r, [str(one.dtype) for one in r]
r = [one.untyped_storage().data_ptr() == 0 for one in (torch.from_numpy(numpy.zeros(0)), torch.zeros(0))]
r = format(nn.Parameter(torch.tensor(1.5))), f"{nn.Parameter(torch.ones(()), False)}"
r = [loss(torch.rand(3, 4), torch.ones(3, 4)).untyped_storage().nbytes() for loss in (nn.MSELoss(), nn.SmoothL1Loss(), nn.SoftMarginLoss(), nn.BCELoss(), nn.L1Loss())]
t = torch.ones(2, requires_grad=True); r = [one.requires_grad for one in torch.inference_mode()(torch.atleast_2d)(t, t.detach())]
m = nn.Linear(2, 2); torch.inference_mode()(m.double)(); r = m.weight.is_inference(), m.weight.view(-1).requires_grad
r = torch.inference_mode()(torch.ones(2).view)(torch.int32).is_inference(), torch.inference_mode()(torch.ones)(2).view(torch.int32).is_inference()
m = torch.inference_mode()(lambda: nn.Linear(2, 2))(); r = m(torch.ones(3, 2)).requires_grad, m.weight.detach().clone()
t = torch.ones(2); torch.inference_mode()(nn.functional.dropout)(t, inplace=True); r = t, t._version
m = nn.LazyLinear(2); torch.inference_mode()(m)(torch.ones(3)); m(torch.ones(3)).sum().backward(); torch.optim.SGD(m.parameters(), foreach=True).step(); r = m.weight.data
r = torch.ones(()).expand(0).numpy().tolist(), torch.empty_strided((0, 1), (1, 0)).tolist(), torch.empty_strided((1, 1), (3, 3)).zero_().tolist()
with torch.inference_mode(): r = torch.tensor([1j]).conj().imag; r.data = r.clone()
r = nn.functional.max_pool1d(torch.arange(8.0).view(2, 4), 2)._base is None
r = torch.inference_mode()(lambda: nn.functional.dropout(t := torch.ones(2), training=False) is t)()
layer = nn.LazyLinear(2); weight = layer.weight; r = layer(torch.ones(3)), weight is layer.weight, weight
r = copy.deepcopy(nn.LazyLinear(2).to("cpu").double())(torch.ones(3).double())
layer = nn.Linear(2, 2); layer(torch.ones(2)).sum().backward(); r = copy.deepcopy(layer).weight.grad is None
z = torch.tensor([1j]); r = copy.deepcopy([z, z.conj()])
nn.Parameter(local).data.add_(1); r = local.tolist()
t = torch.zeros(2); t[...] = outside(torch.tensor, 2.0); local[...] = t.sum(); r = t, local.tolist()
x = torch.rand(400, requires_grad=True); r = torch.autograd.grad(x.sgn().sum(), x)[0]; r = r if hasattr(r, "mesh") else r.clone()
s = torch.get_rng_state(); torch.manual_seed(4); torch.set_rng_state(s); r = torch.initial_seed()
x = torch.rand(5, 5); r = torch.linalg.eigvalsh(x), torch.linalg.svdvals(x), x.norm("nuc")
x = torch.rand(3, 4); r = torch.inference_mode()(torch.autocast("cpu")(torch.einsum))("ij,kj->ik", x, x)
x = torch.rand(3, 4); r = torch.autocast("cpu")(torch.linalg.pinv)(x), torch.no_grad()(nn.LSTM(4, 4))(x)
x = torch.rand(4, 3).t(); r = (2**x).stride(), (x // x.contiguous()).stride(), x.sin().stride()
r = torch.ones(0).take_along_dim(torch.ones(0).long(), 0)
r = nn.LazyBatchNorm1d()(torch.arange(6.0).view(3, 2))
layer = nn.utils.skip_init(nn.Linear, 2, 3); layer.reset_parameters(); r = layer(torch.ones(2))
r = (torch.ones(2, device="meta") + 1).is_meta, torch.ones(2).to("meta").is_meta
torch.default_generator.manual_seed(3); r = torch.rand(2), torch.initial_seed()
r = [torch.rand(2)]; torch.manual_seed(1); r += [torch.rand(2)]; torch.manual_seed(1); r += [torch.rand(2)]
g = torch.Generator().manual_seed(1); r = torch.rand(2, generator=g), torch.rand(2), torch.randperm(5, generator=g)
g = torch.Generator().manual_seed(1); r = torch.ones(3).normal_(generator=g), g.get_state().tolist()
r = torch.rand(2, generator=torch.default_generator), torch.rand(2, generator=torch.manual_seed(4)), torch.rand(2)
s = torch.default_generator.get_state(); r = [torch.rand(2)]; torch.default_generator.set_state(s); r += [torch.rand(2)]
g = torch.Generator(); torch.rand(1); g.set_state(torch.get_rng_state()); r = torch.rand(2, generator=g), torch.rand(2)
r = torch.randn(3), outside(lambda: torch.randn(3).tolist()), torch.randn(3), outside(lambda: torch.rand(1).item())
torch.rand(1); s = outside(torch.get_rng_state); r = [torch.rand(2)]; outside(torch.set_rng_state, s); r += [torch.rand(2)]
torch.rand(1); s = outside(lambda: torch.get_rng_state().clone()); torch.rand(2); torch.set_rng_state(s); r = torch.rand(2)
r = [torch.rand(1)]; outside(torch.manual_seed, 5); r += [nn.functional.dropout(torch.ones(9))]
torch.use_deterministic_algorithms(True); r = torch.empty(2000).isnan().all()
torch.set_default_dtype(torch.float64); r = torch.tensor([2**24 + 1]) == 2.0**24, torch.arange(3).sin(), torch.rand(2)
torch.set_default_dtype(torch.float64); r = torch._foreach_div([torch.arange(3), torch.ones(2)], 3)
torch.set_default_dtype(torch.float64); a = torch.ones(1) + 1; torch.set_default_dtype(torch.float32); r = a * 1j, a.long() / 3
""".strip().splitlines()  # noqa: E501

MISTAKES = """
nn.functional.one_hot(torch.tensor([0, 3]), 3)
nn.functional.one_hot(torch.tensor([-1]))
w = torch.ones(2, requires_grad=True); loss = (w * w).sum(); torch._foreach_mul_([w.detach()], 2); loss.backward()
torch.ones(2, requires_grad=True).numpy()
torch.arange(3)[torch.tensor(3)]
torch.from_numpy(numpy.zeros(2)).resize_(3)
torch.ones(3).quantile(torch.tensor([-0.01])).tolist()
t = torch.zeros(()); torch.add(torch.ones(2), t, out=t)
torch._foreach_neg_([torch.inference_mode()(torch.ones)(2)])
nn.functional.dropout(torch.inference_mode()(torch.ones)(2), inplace=True)
torch.ones(3).set_(torch.arange(3))
torch.use_deterministic_algorithms(True); torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2)).tolist()
""".strip().splitlines()


def outside(function, *args):
    with monarch.no_mesh.activate():
        return function(*args)


def run(source, mesh):
    names = {"copy": copy, "numpy": numpy, "torch": torch, "nn": nn, "outside": outside, "local": torch.ones(2)}
    torch.manual_seed(0)
    try:
        with mesh.activate():
            exec(source, names)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    return names["r"]


def shown(tree):
    return tree_map_only(torch.Tensor, lambda tensor: (tensor.dtype, tensor.tolist()), tree)


@pytest.mark.parametrize("source", IDIOMS)
def test_an_idiom_gives_torchs_answer(engine, source):
    expected = shown(run(source, monarch.no_mesh)), torch.rand(1).item()
    for dp in range(2):  # The second time, the script knows the ops.
        result = run(source, engine)
        drawn = torch.rand(1).item()
        with engine.activate():
            result = monarch.inspect(result, dp=dp, tp=dp)
        assert (shown(result), drawn) == expected


@pytest.mark.parametrize("source", MISTAKES)
def test_a_mistake_raises_as_in_torch(engine, source):
    source += ".tolist()" * source.startswith("nn.")
    with pytest.raises((RuntimeError, IndexError)) as local:
        run(source, monarch.no_mesh)
    with pytest.raises((RuntimeError, IndexError, monarch.RemoteException)) as distributed:
        run(source, engine)
    assert str(local.value)[:25] in str(distributed.value)


@pytest.mark.parametrize(
    "use",
    [
        torch.clone,
        torch.cov,
        torch.Tensor.double,
        lambda x: torch._foreach_neg([x]),
        torch.autocast("cpu")(lambda x: nn.utils.rnn.pad_sequence([x])),
    ],
)
def test_an_inference_tensor_that_torch_might_track_is_refused(engine, use):
    with engine.activate():
        with torch.inference_mode():
            weight = torch.ones(2, 2, requires_grad=True)
        with pytest.raises(RuntimeError, match="made in inference mode and requires grad"):
            use(weight)
        use(weight.detach().clone())
        torch.no_grad()(use)(weight)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        torch.nonzero,
        lambda x: x[x > 0],
        lambda x: x.tensor_split(x.long()),
        lambda x: outside(torch.ones, 2).copy_(x),
    ],
)
def test_what_needs_the_data_points_to_inspect_if_the_ranks_disagree(mesh, read):
    with pytest.raises(RuntimeError, match=r"disagree(.|\n)*inspect"):
        read(torch.ones(2) * mesh.rank("tp"))


def test_a_parameter_takes_no_format_for_numbers(mesh):
    with pytest.raises(TypeError, match="unsupported format string"):
        f"{nn.Parameter(torch.ones(())):.2f}"


def test_a_value_that_would_give_an_integer_tensor_a_gradient_is_refused(mesh):
    value = torch.tensor(2.5, requires_grad=True)
    counts = torch.arange(3)
    for index in (slice(None), slice(1, None), counts > 0):
        with pytest.raises(RuntimeError, match=r"detach\(\) the value"):
            counts[index] = value
    with pytest.raises(RuntimeError, match=r"detach\(\) the value"):
        counts[1:].eq_(value)
    with pytest.raises(RuntimeError, match=r"detach\(\) the value"):
        torch._foreach_copy_([counts[1:]], [value])
    assert counts.tolist() == [0, 1, 2]
    counts[1:] = value.detach()
    assert counts.tolist() == [0, 2, 2]


CHANGES = [
    lambda x: x.requires_grad_(),
    lambda x: setattr(x, "requires_grad", True),
    lambda x: x.unsqueeze_(0),
    lambda x: x.set_(x + 1),
    lambda x: setattr(x, "data", x + 1),
    lambda x: x[:1].add_(torch.ones(1, requires_grad=True)),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_plain_torch_would_not_have_copied_cannot_part_from_its_origin(mesh, change):
    local = outside(torch.ones, 2)
    moved = local.to("cpu")
    with pytest.raises(RuntimeError, match="copy=True"):
        change(moved)
    assert (moved.tolist(), moved.requires_grad) == ([1, 1], False)
    change(local.to("cpu", copy=True))
    change(moved.detach())
    outside(change, local)
    with pytest.raises(RuntimeError, match="copy=True"):
        moved + 1
    del local
    change(moved)


def test_set_takes_no_source_that_requires_grad(mesh):
    with pytest.raises(RuntimeError, match=r"detach\(\) the source"):
        torch.zeros(2).set_(source := torch.ones(3, requires_grad=True))
    assert torch.no_grad()(torch.zeros(2).set_)(source).tolist() == [1, 1, 1]


def test_a_view_of_a_weight_that_was_frozen_and_changed_says_what_to_do(mesh):
    weight = torch.ones(3, requires_grad=True)
    part = weight[:2]
    weight.requires_grad_(False).add_(1)
    with pytest.raises(RuntimeError, match="Make the view again"):
        part.sum()
    assert weight[:2].sum().item() == 4


def test_a_compiled_function_that_waits_for_a_shape_runs_at_each_call(mesh):
    positive = monarch.compile(lambda x: x[x > 0] * 2)
    assert [positive(torch.arange(3) - step).tolist() for step in range(4)] == [[2, 4], [2], [], []]


def test_a_remote_function_keeps_torchs_checks_at_its_first_call(mesh):
    with pytest.raises(monarch.RemoteException, match="smaller than num_classes"):
        monarch.remote(lambda labels: torch.nn.functional.one_hot(labels, 2))(torch.arange(3))


def test_each_ranks_own_index_gives_a_view(mesh):
    table, rank = torch.zeros(2, 2), mesh.rank("tp")
    row = table[rank]
    table[..., rank] += 1
    row *= 3
    assert shards(table) == [[[3, 0], [1, 0]], [[0, 1], [0, 3]]] * 2
    weight = torch.ones(2, requires_grad=True)
    weight[rank].backward()
    assert shards(weight.grad) == [[1, 0], [0, 1]] * 2
    with pytest.raises(TypeError, match="NOT_A_VIEW"):
        (weight * 2)[rank].zero_()


@pytest.mark.parametrize("rows", [2, 200_000])
def test_an_array_is_shared_until_the_ranks_write_different_values(mesh, rows):
    array = numpy.arange(2.0 * rows).reshape(rows, 2).T
    tensor, total = torch.from_numpy(array), array[1].sum()
    assert shards(tensor.add_(mesh.rank("tp"))[1].sum()) == [total, total + rows] * 2
    array[:] = 0
    with pytest.raises(RuntimeError, match=r"NumPy array.*torch\.tensor\(array\)"):
        tensor.sum()


def test_a_shared_tensor_that_has_moved_is_not_read(mesh):
    local = outside(torch.ones, 2)
    shared = local.to("cpu")
    outside(local.resize_, 1 << 20)
    with pytest.raises(RuntimeError, match="resized or moved"):
        shared + 1


def test_a_compiled_function_shares_an_array_too(mesh):
    array = numpy.zeros(1)
    tensor = torch.from_numpy(array)
    double = monarch.compile(lambda: tensor.mul_(2).sum())
    for _ in range(4):
        array += 1
        total = double()
    assert total.item() == array[0] == 30


def test_a_module_from_before_the_mesh_moves_there_with_its_ties_and_its_optimizer(engine):
    def train(mesh):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        model[2].weight = model[0].weight
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.eye(2)).sum().backward()
        model[2].bias.register_hook(lambda grad: grad * -9)
        with mesh.activate():
            model.to("cpu")(torch.eye(2)).square().sum().backward()
            optimizer.step()
            return [one.tolist() for one in model.state_dict().values()], type(model[0].weight) is monarch.Tensor

    expected, _ = train(monarch.no_mesh)
    weights, is_distributed = train(engine)
    assert is_distributed
    torch.testing.assert_close(weights, expected)


def test_blocks_write_to_a_shared_array(mesh):
    tensor = torch.zeros(1)
    add = monarch.compile(lambda: tensor.add_(1))
    for _ in range(3):
        add()
    array = tensor.numpy()
    add()
    assert array[0] == 4
    with monarch.coalescing():
        before = tensor + 0
        array += 1
        tensor *= 2
    assert (before.item(), array[0]) == (4, 10)


def test_each_ranks_own_row_follows_a_shared_array_and_can_be_copied(mesh):
    array = numpy.zeros((2, 1))
    row = torch.from_numpy(array)[mesh.rank("tp")]
    array[:, 0] = 4, 5
    assert shards(copy.deepcopy(row)) == [[4], [5]] * 2
    with pytest.raises(RuntimeError, match="0-d index"):
        row.storage_offset()


def test_a_remote_function_refuses_state_that_it_would_not_advance(mesh):
    for state in (torch.Generator(), torch.optim.SGD([torch.ones(1)])):
        with pytest.raises(TypeError, match="would not advance"):
            monarch.remote(repr)(state)


def test_a_lazy_parameter_that_torch_cannot_swap_stays_as_it_is(mesh):
    layer = nn.LazyLinear(2)
    watcher = weakref.ref(layer.weight)
    with pytest.raises(RuntimeError, match="Cannot swap"):
        layer(torch.ones(3))
    assert nn.parameter.is_lazy(watcher())
