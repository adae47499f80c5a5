"""Loading and saving."""

import io
import pickle

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load, load_file, load_model, save, save_file, save_model
from tensors.programs import check_as_local, plain
from torch import load as load_by_name
from torch import nn
from torch import save as save_by_name

import monarch_hpc as monarch
from monarch_hpc._testing import mock_mesh


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def assorted():
    whole = torch.arange(12.0).view(3, 4)
    views = {"whole": whole, "column": whole[:, 1], "wide": whole[0].expand(2, 4)}
    others = [torch.tensor(3), torch.ones(0, 2), torch.ones(2, dtype=torch.bfloat16), torch.tensor([1j]).conj()]
    return {**views, "others": others, "leaf": torch.ones(1, requires_grad=True), "epoch": 4}


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        ({}, {}),
        ({}, {"mmap": True, "map_location": "cpu"}),
        ({}, {"weights_only": False, "map_location": lambda storage, location: storage}),
        ({"_use_new_zipfile_serialization": False}, {}),
    ],
)
def test_loaded_tensors_keep_their_sharing(engine, tmp_path, saving, loading):
    def program():
        state = load_by_name(tmp_path / "a.pt", **loading)
        state["column"].neg_()
        return state, state["leaf"].requires_grad, state["column"].stride()

    torch.save(assorted(), tmp_path / "a.pt", **saving)
    check_as_local(engine, program)


@pytest.mark.parametrize("make", [assorted, tied, lambda: tied().state_dict()])
def test_a_saved_file_is_the_one_of_local_torch(engine, make):
    files = [io.BytesIO() for _ in range(3)]
    torch.manual_seed(0)
    torch.save(make(), files[0])
    torch.manual_seed(0)
    with engine.activate():
        save_by_name(value := make(), files[1])
    torch.save(value, files[2])
    assert files[0].getvalue() == files[1].getvalue() == files[2].getvalue()


def test_a_whole_module_trains_after_loading_or_pickling(engine, tmp_path):
    def program():
        models = [torch.load(tmp_path / "a.pt", weights_only=False), pickle.loads(pickle.dumps(tied()))]
        for model in models:
            model(torch.randn(4, 3)).square().sum().backward()
        return [[(one.grad, isinstance(one, nn.Parameter)) for one in model.parameters()] for model in models]

    torch.save(tied(), tmp_path / "a.pt")
    check_as_local(engine, program)


def test_safetensors_load_and_save(engine, tmp_path):
    def program():
        path, model = tmp_path / "a.safetensors", tied()
        save_model(tied(), path)
        load_model(model, path)
        with safe_open(path, "pt") as file:
            parts = file.get_tensor("0.bias"), file.get_slice("0.weight")[1:]
        save_file({"turned": parts[1].t().contiguous(), "count": torch.tensor(2)}, tmp_path / "b.safetensors")
        with pytest.raises(RuntimeError, match="share memory"):
            save(model.state_dict())
        return dict(model.state_dict()), parts, load_file(tmp_path / "b.safetensors"), load(save({"a": parts[0]}))

    check_as_local(engine, program)


def test_a_failed_save_leaves_the_file_alone(procs, mesh, tmp_path):
    path = tmp_path / "good"
    path.write_text("good")
    with mock_mesh(1, 1).activate():
        simulated = torch.ones(1)
    with (ended := monarch.spawn_tensor_engine(procs)).activate():
        outlived = torch.ones(1)
    ended.exit()
    for write in (torch.save, save_file):
        for tensor, cause in [(mesh.rank("tp"), "disagree.*inspect"), (simulated, "zeros"), (outlived, "exited")]:
            with pytest.raises(RuntimeError, match=cause):
                write({"fine": torch.ones(1), "other": tensor}, path)
            assert path.read_text() == "good"


def test_a_checkpoint_of_the_gpu_needs_none_in_the_script():
    def devices(**options):
        file.seek(0)
        return [tensor.device.type for tensor in torch.load(file, **options)]

    with mock_mesh(1, 1).activate():
        on_gpu = torch.ones(2, device="cuda")
        torch.save([on_gpu, on_gpu[1:], torch.ones(2)], file := io.BytesIO())
        assert devices() == ["cuda", "cuda", "cpu"]
        assert devices(map_location="cuda") == ["cuda"] * 3
        assert devices(map_location={"cuda:0": "cpu"}) == ["cpu"] * 3
        assert devices(map_location="meta") == ["meta"] * 3
        assert pickle.loads(pickle.dumps(on_gpu)).is_cuda


@pytest.mark.parametrize("assign", [False, True])
def test_states_from_before_the_mesh_load(engine, tmp_path, assign):
    def train(saved):
        model = tied()
        model.load_state_dict(saved[0], assign=assign)
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1))
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
        for part, state in zip((optimizer, scheduler), saved[1:], strict=False):
            part.load_state_dict(state)
        model(torch.randn(4, 3)).sin().sum().backward()
        optimizer.step()
        scheduler.step()
        return [part.state_dict() for part in (model, optimizer, scheduler)]

    torch.save(train([tied().state_dict()]), tmp_path / "a.pt")
    earlier = [torch.load(tmp_path / "a.pt") for _ in range(2)]
    check_as_local(engine, lambda: train(earlier.pop()))


def test_a_resumed_run_equals_an_unbroken_one(procs, engine, tmp_path):
    dataset = torch.utils.data.TensorDataset(torch.randn(8, 3), torch.randn(8, 1))

    def train(epochs, resume=None):
        model = nn.Sequential(tied(), nn.Dropout(0.3), nn.Linear(3, 1))
        optimizer = torch.optim.AdamW(model.parameters())
        parts = model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        if resume:
            *states, generator = torch.load(resume)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)
            torch.set_rng_state(generator)
        for _ in range(epochs):
            for inputs, targets in torch.utils.data.DataLoader(dataset, 4, shuffle=True):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
                parts[2].step()
        torch.save([*(part.state_dict() for part in parts), torch.get_rng_state()], tmp_path / "a.pt")
        return [parameter.detach() for parameter in model.parameters()]

    expected = check_as_local(engine, lambda: train(3))
    with engine.activate():
        torch.manual_seed(7)
        train(1)
    torch.manual_seed(8)
    with (fresh := monarch.spawn_tensor_engine(procs)).activate():
        resumed = monarch.inspect(train(2, tmp_path / "a.pt"), dp=1, tp=1)
    fresh.exit()
    assert plain(resumed) == expected


def test_a_sparse_checkpoint_is_refused(engine):
    torch.save(torch.eye(2).to_sparse(), file := io.BytesIO())
    with engine.activate(), pytest.raises(NotImplementedError, match=r"sparse.*no_mesh"):
        torch.load(io.BytesIO(file.getvalue()))


def test_torchscript_is_not_saved_from_a_mesh(mesh):
    with pytest.raises(RuntimeError, match=r"torch.jit.save.*inspect"):
        torch.jit.save(torch.jit.script(nn.Linear(1, 1)), io.BytesIO())
