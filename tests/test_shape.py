import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_hpc.actor import (
    ActorMesh,
    Channel,
    Endpoint,
    Extent,
    Future,
    NDSlice,
    Point,
    Port,
    PortReceiver,
    Shape,
    Slice,
    ValueMesh,
)

pytestmark = pytest.mark.quick


def mesh(**sizes):
    shape = Shape(list(sizes), Slice.new_row_major(list(sizes.values())))
    return ValueMesh(shape, list(range(math.prod(sizes.values()))))


def test_extent():
    extent = Extent(("hosts", "gpus"), (2, 4))
    assert (extent.labels, extent.sizes, extent.nelements) == (["hosts", "gpus"], [2, 4], 8)
    assert dict(extent) == {"hosts": 2, "gpus": 4}
    assert Extent([], []).nelements == 1


def test_point():
    point = Point(1, Extent(["hosts", "gpus"], [1, 2]))
    assert (dict(point), point.rank, point.size("gpus")) == ({"hosts": 0, "gpus": 1}, 1, 2)
    assert point.extent == Extent(["hosts", "gpus"], [1, 2])
    assert str(point) == repr(point) == "{'hosts': 0/1, 'gpus': 1/2}"
    with pytest.raises(TypeError):
        point["gpus"] = 0


def test_slice():
    ranks = Slice(offset=1, sizes=[2, 2], strides=[4, 2])
    assert NDSlice is Slice
    assert (ranks.offset, ranks.sizes, ranks.strides) == (1, [2, 2], [4, 2])
    assert (list(ranks), len(ranks), ranks[2]) == ([1, 3, 5, 7], 4, 5)
    assert (ranks.index(7), ranks.coordinates(5)) == (3, [1, 0])
    for outside in (0, 2, 9):
        for look_up in (ranks.index, ranks.coordinates):
            with pytest.raises(ValueError, match=str(outside)):
                look_up(outside)


def test_shape():
    shape = Shape(["hosts", "gpus"], Slice.new_row_major([2, 3]))
    assert (shape.labels, shape.extent, list(shape.ranks())) == (
        ["hosts", "gpus"],
        Extent(["hosts", "gpus"], [2, 3]),
        list(range(6)),
    )
    assert (shape.at("hosts", 1).labels, list(shape.at("hosts", 1).ranks())) == (["gpus"], [3, 4, 5])
    part = shape.select("gpus", slice(1, 3))
    assert (part.labels, list(part.ranks())) == (["hosts", "gpus"], [1, 2, 4, 5])
    for value in (shape, shape.ndslice, shape.extent, Point(4, shape.extent)):
        assert pickle.loads(pickle.dumps(value)) == value
    assert part != shape


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda m: m.slice(gpus=-1), IndexError),
        (lambda m: m.slice(gpus=4), IndexError),
        (lambda m: m.slice(gpus=slice(2, 2)), ValueError),
        (lambda m: m.slice(gpus=slice(None, None, -1)), ValueError),
        (lambda m: m.slice(cpus=0), TypeError),
        (lambda m: m.split(gpus=("dp", "tp"), tp=3), ValueError),
        (lambda m: m.split(gpus=("dp", "tp")), ValueError),
        (lambda m: m.split(gpus=("hosts", "tp"), tp=2), ValueError),
        (lambda m: m.split(gpus=("dp", "tp"), tp=2, pp=2), ValueError),
        (lambda m: m.slice(gpus=slice(0, 2)).flatten("all"), ValueError),
        (lambda m: m.size("cpus"), KeyError),
        (lambda m: m.item(hosts=0), KeyError),
        (lambda m: m.item(hosts=0, gpus=0, cpus=0), KeyError),
        (lambda m: m.item(hosts=0, gpus=4), IndexError),
    ],
)
def test_bad_views(change, error):
    with pytest.raises(error):
        change(mesh(hosts=2, gpus=4))


def test_split_flatten_rename_and_size():
    whole = mesh(hosts=2, gpus=4)
    split = whole.split(gpus=("dp", "tp"), tp=2)
    assert list(split.sizes.items()) == [("hosts", 2), ("dp", 2), ("tp", 2)]
    assert split.slice(tp=1).values() == [1, 3, 5, 7]
    assert whole.slice(hosts=1).flatten("all").sizes == {"all": 4}
    assert whole.rename(gpus="cores").item(hosts=1, cores=2) == 6
    assert (whole.size(), whole.size("gpus"), split.size(["hosts", "tp"]), len(whole)) == (8, 4, 4, 8)


def test_value_mesh():
    values = pickle.loads(pickle.dumps(mesh(hosts=2, gpus=2).slice(hosts=1)))
    assert type(values) is ValueMesh
    assert [(dict(point), point.rank, value) for point, value in values] == [({"gpus": 0}, 0, 2), ({"gpus": 1}, 1, 3)]
    assert list(values.items()) == list(values)
    assert values.get(1) == 3
    with pytest.raises(ValueError, match="out of range"):
        values.get(2)


@pytest.mark.parametrize("kind", [ValueMesh, ActorMesh, Future, Port, PortReceiver, Channel, Endpoint])
def test_types_take_a_parameter(kind):
    assert kind[int].__origin__ is kind


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_views_agree_with_numpy(sizes, data):
    view, array = mesh(**{f"d{i}": size for i, size in enumerate(sizes)}), np.arange(math.prod(sizes)).reshape(sizes)
    for step in range(data.draw(st.integers(1, 4))):
        if not array.ndim:
            break
        axis = data.draw(st.integers(0, array.ndim - 1))
        label, size = list(view.sizes)[axis], array.shape[axis]
        if data.draw(st.booleans()):
            inner = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
            view = view.split(**{label: (f"a{step}", f"b{step}"), f"b{step}": inner})
            array = array.reshape(*array.shape[:axis], -1, inner, *array.shape[axis + 1 :])
        else:
            start = data.draw(st.integers(0, size - 1))
            part = st.builds(slice, st.just(start), st.none() | st.integers(start + 1, 9), st.integers(1, 3))
            index = data.draw(st.just(start) | part)
            view, array = view.slice(**{label: index}), array[(slice(None),) * axis + (index,)]
    assert tuple(view.sizes.values()) == array.shape
    assert view.values() == array.ravel().tolist()
    assert [tuple(point.values()) for point, _ in view] == list(itertools.product(*map(range, array.shape)))
