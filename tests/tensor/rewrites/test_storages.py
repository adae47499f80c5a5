"""What reaches for the memory of a distributed tensor."""

import copy
import ctypes
import itertools

import pytest
import torch
from tensors.programs import check_as_local
from tensors.tools import shards

import monarch_hpc as monarch

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


def test_addresses_show_ties_and_overlaps(engine):
    def program():
        whole = torch.zeros(4, 4)
        views = [whole, whole.detach(), whole.t(), whole[1], whole.view(torch.int16)[1, 2:], whole[:0], whole + 0]
        facts = [
            (a.data_ptr() == b.data_ptr(), a.is_set_to(b), a.untyped_storage().data_ptr() == b.storage().data_ptr())
            for a, b in itertools.product(views, views)
        ]
        offsets = [torch.Tensor.data_ptr(view) - whole.data_ptr() for view in views[:5]]
        overlaps = [whole[0].data_ptr() + count > whole[1].data_ptr() for count in (16, 17)]
        return facts, offsets, overlaps, whole[:0].data_ptr(), len({view.data_ptr() for view in views})

    check_as_local(engine, program)


def test_storages_read_and_write_the_shards(engine):
    def program():
        whole, other = torch.arange(6.0), torch.zeros(6)
        storage = whole[2:4].untyped_storage()
        window = torch.empty(0).set_(storage, 1, (2, 2))
        window += 10
        other.untyped_storage().copy_(storage)
        whole.storage()[0] = -1
        kept = torch.empty(0).set_(storage.clone())
        torch.empty(0).set_(whole[3:], 1, (2,), (1,)).neg_()
        sizes = storage.nbytes(), len(whole.storage()), storage is whole.untyped_storage()
        return (
            whole,
            other,
            window,
            kept,
            sizes,
            whole.storage().tolist(),
            torch.Tensor.tolist(kept),
            torch.ones(2).set_(),
        )

    check_as_local(engine, program)


def test_a_shallow_copy_shares_the_elements_but_not_the_shape(engine):
    def program():
        parameter = torch.nn.Parameter(torch.ones(2, 3))
        twin = copy.copy(parameter)
        twin.data.mul_(2)
        copy.copy(parameter.detach()).t_()
        return parameter, twin, twin is parameter, isinstance(twin, torch.nn.Parameter), twin.requires_grad

    check_as_local(engine, program)


def test_python_functions_map_the_elements(engine):
    def program():
        seen, labels = [], torch.arange(6).view(2, 3)
        labels[:, 1].apply_(lambda label: seen.append(label) or label * 10)
        torch.Tensor.map_(labels, torch.tensor([1, 2, 3]), lambda a, b: a - b)
        return labels.map2_(labels + 1, labels * 2, max), seen

    check_as_local(engine, program)


def test_a_buffer_becomes_a_distributed_tensor(mesh):
    data = bytearray([1, 2, 3, 4])
    tensor = torch.frombuffer(data, dtype=torch.uint8, offset=1)
    data[3] = 9
    assert shards(tensor + 1) == [[3, 4, 10]] * 4


def test_a_pinned_tensor_is_a_copy(mesh):
    tensor = torch.ones(2)
    pinned = tensor.pin_memory()
    tensor += 1
    assert (tensor.is_pinned(), pinned.is_pinned(), shards(pinned)[0]) == (False, True, [1, 1])


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda tensor: int(tensor.data_ptr()), "data_ptr"),
        (lambda tensor: ctypes.memset(tensor.data_ptr() + 4, 0, 4), "data_ptr"),
        (lambda tensor: tensor.untyped_storage().resize_(0), "resize_"),
        (lambda tensor: tensor.untyped_storage().byteswap(torch.float32), "byteswap"),
        (lambda tensor: tensor.set_(torch.UntypedStorage(8)), "set_"),
        (lambda tensor: tensor.new(tensor.untyped_storage()), "storage"),
        (lambda tensor: tensor.share_memory_(), "share_memory_"),
        (lambda tensor: torch.from_dlpack(tensor), "__dlpack__"),
        (lambda tensor: torch.utils.dlpack.to_dlpack(tensor), "to_dlpack"),
        (lambda tensor: tensor.__cuda_array_interface__, "__cuda_array_interface__"),
        (lambda tensor: (tensor * tensor.mesh.rank("dp")).apply_(abs), "apply_"),
    ],
)
def test_what_cannot_work_is_refused_by_name(mesh, use, name):
    tensor = torch.ones(2)
    with pytest.raises(Exception, match=rf"{name}.*(inspect|mesh|remote)"):
        use(tensor)
    assert monarch.inspect(tensor).tolist() == [1, 1]
