"""DataLoader under a mesh."""

import dataclasses
import multiprocessing

import pytest
import torch
from tensors.programs import check_as_local
from tensors.tools import shards
from torch.utils import data

import monarch_hpc as monarch

LOCAL = data.TensorDataset(torch.arange(12.0).view(6, 2), torch.arange(6))


class Noisy(data.Dataset):
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"x": self.values[index] + torch.rand(2), "label": index % 2, "name": f"n{index}"}


class Counting(data.IterableDataset):
    def __iter__(self):
        return (torch.full((2,), number) for number in range(5))


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    first: torch.Tensor


def epochs(dataset, **options):
    loader = data.DataLoader(dataset, batch_size=4, **options)
    return [[*loader, torch.rand(1)] for _ in range(2)]


@pytest.mark.parametrize(
    "program",
    [
        lambda: epochs(LOCAL, shuffle=True),
        lambda: epochs(LOCAL, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: epochs(Noisy(torch.randn(6, 2)), shuffle=True),
        lambda: epochs(Noisy(torch.randn(6, 2)), shuffle=True, num_workers=2),
        lambda: epochs(Noisy(torch.randn(8, 2)[2:]), shuffle=True, num_workers=1, persistent_workers=True),
        lambda: epochs(Counting(), num_workers=1),
        lambda: epochs(data.Subset(LOCAL, torch.randperm(6)[:5])),
        lambda: epochs(data.random_split(LOCAL, [0.7, 0.3])[0], shuffle=True),
        lambda: epochs(LOCAL, sampler=data.WeightedRandomSampler([1, 2, 3, 4, 5, 6], 6)),
        lambda: epochs(LOCAL, sampler=data.SubsetRandomSampler(torch.tensor([5, 1, 3]))),
        lambda: epochs(LOCAL, sampler=torch.randperm(6), num_workers=1),
        lambda: epochs(LOCAL, sampler=data.DistributedSampler(LOCAL, 2, 1)),
    ],
)
def test_the_batches_are_those_of_local_torch(engine, program):
    check_as_local(engine, program)


def test_a_spawned_worker_gets_copies_of_distributed_tensors(mesh):
    loader = data.DataLoader(data.TensorDataset(torch.arange(3)), 3, num_workers=1, multiprocessing_context="spawn")
    assert [shards(batch) for (batch,) in loader] == [[[0, 1, 2]] * 4]


def test_a_forked_worker_gets_copies_of_the_tensors_in_closures(mesh):
    scale = torch.tensor(3)
    loader = data.DataLoader(range(2), 2, num_workers=1, collate_fn=lambda items: torch.tensor(items) * scale)
    assert [shards(batch) for batch in loader] == [[[0, 3]] * 4]


def test_ranks_with_their_own_generators_get_one_order(mesh):
    monarch.remote(lambda rank: torch.manual_seed(int(rank)), propagate="inspect")(mesh.process_idx())
    weighted = data.WeightedRandomSampler(torch.ones(50), 50, replacement=False)
    for sampler in (data.RandomSampler(range(50)), weighted, data.random_split(range(50), [50, 0])[0].indices):
        first, *others = shards(next(iter(data.DataLoader(range(50), 50, sampler=sampler))))
        assert others == [first] * 3
        assert sorted(sampler) == sorted(first) == list(range(50)) != first


def test_a_batch_of_any_class_moves_and_leaves_the_dataset_alone(engine):
    values = torch.arange(4.0)
    dataset = [Batch(values, values[:1])]
    batches = iter(data.DataLoader(dataset * 2, batch_size=None, collate_fn=lambda batch: batch))
    with engine.activate():
        batch = next(batches)
        batch.first.add_(5)
    assert shards(batch.values) == [[5, 1, 2, 3]] * 4
    assert next(batches).values is values
    assert values.tolist() == [0, 1, 2, 3]


def test_each_rank_keeps_its_own_data_but_not_in_workers(mesh):
    dataset = data.TensorDataset(torch.arange(2) + 10 * mesh.rank("dp"))
    assert [shards(batch) for (batch,) in data.DataLoader(dataset, 2)] == [[[0, 1], [0, 1], [10, 11], [10, 11]]]
    with pytest.raises(RuntimeError, match=r"forked child.*ranks agree"):
        list(data.DataLoader(dataset, num_workers=1))
    with pytest.raises(TypeError, match="ranks agree"):
        list(data.DataLoader(dataset.tensors, batch_size=None, num_workers=1))


def test_each_rank_picks_its_part_of_a_batch(mesh):
    (batch,) = data.DataLoader(range(4), 4)
    assert shards(batch.unflatten(0, (2, -1))[mesh.rank("dp")]) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_a_dataset_may_activate_the_mesh(mesh):
    def collate(items):
        with mesh.activate():
            return torch.tensor(items) + mesh.rank("tp")

    assert [shards(batch) for batch in data.DataLoader(range(1), collate_fn=collate)] == [[[0], [1], [0], [1]]]


def test_only_the_viewed_part_of_a_dataset_travels(engine):
    tokens = torch.arange(10_000)
    with engine.activate():
        with monarch.no_mesh.activate():
            dataset = [(tokens[5000:5003], tokens[5001:5004])]
        ((inputs, targets),) = data.DataLoader(dataset, batch_size=None)
    assert (shards(inputs)[0], shards(targets)[0]) == ([5000, 5001, 5002], [5001, 5002, 5003])
    assert inputs.untyped_storage().nbytes() < 100


def test_a_batch_that_would_lose_its_gradient_is_refused(engine):
    loader = data.DataLoader(torch.ones(2, 2, requires_grad=True))
    with engine.activate(), pytest.raises(RuntimeError, match="Detach"):
        list(loader)


def test_a_forked_child_has_local_torch(mesh):
    tensor, context = torch.ones(2), multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def child():
        answers.put(torch.ones(3).sum().item())
        with pytest.raises(RuntimeError) as error:
            tensor.sum().item()
        answers.put(str(error.value))

    process = context.Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert answers.get() == 3
    assert "forked child" in answers.get()
    with pytest.raises(TypeError, match="inspect"):
        answers.put(tensor)
