"""Shapes: named dimensions over a strided set of ranks, and the views that every mesh offers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from monarch_hpc.keywords import aliases


class Extent(Mapping[str, int]):
    """The size of each dimension, by label."""

    def __init__(self, labels: Iterable[str], sizes: Iterable[int]) -> None:
        self._labels, self._sizes = tuple(labels), tuple(sizes)
        if len(self._labels) != len(self._sizes):
            raise ValueError(f"The labels {self.labels} and the sizes {self.sizes} differ in number.")
        if len(set(self._labels)) != len(self._labels):
            raise ValueError(f"The dimensions {self.labels} have a duplicate name. Give each its own.")

    @property
    def labels(self) -> list[str]:
        return list(self._labels)

    @property
    def sizes(self) -> list[int]:
        return list(self._sizes)

    @property
    def nelements(self) -> int:
        return math.prod(self._sizes)

    def __getitem__(self, label: str) -> int:
        if label not in self._labels:
            raise KeyError(f"There is no dimension {label!r}; there are {self.labels}.")
        return self._sizes[self._labels.index(label)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Extent):
            return (self._labels, self._sizes) == (other._labels, other._sizes)
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self._labels, self._sizes))

    def __repr__(self) -> str:
        return repr(dict(self))


class Point(Mapping[str, int]):
    """One element of an extent: its coordinate in each dimension, by label."""

    def __init__(self, rank: int, extent: Extent) -> None:
        if not 0 <= rank < extent.nelements:
            raise ValueError(f"Rank {rank} is out of range for {extent}.")
        self._rank, self._extent = rank, extent

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def extent(self) -> Extent:
        return self._extent

    def size(self, label: str) -> int:
        return self._extent[label]

    def __getitem__(self, label: str) -> int:
        size = self._extent[label]
        inner = self._extent.sizes[self._extent.labels.index(label) + 1 :]
        return self._rank // math.prod(inner) % size

    def __iter__(self) -> Iterator[str]:
        return iter(self._extent)

    def __len__(self) -> int:
        return len(self._extent)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Point):
            return (self._rank, self._extent) == (other._rank, other._extent)
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self._rank, self._extent))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{label!r}: {self[label]}/{size}" for label, size in self._extent.items()) + "}"


class Slice(Sequence[int]):
    """A strided sequence of ranks, in row-major order."""

    def __init__(self, *, offset: int, sizes: Iterable[int], strides: Iterable[int]) -> None:
        self._offset, self._sizes, self._strides = offset, tuple(sizes), tuple(strides)
        if len(self._sizes) != len(self._strides):
            raise ValueError(f"The sizes {self.sizes} and the strides {self.strides} differ in number.")
        if min((offset, *self._sizes)) < 0 or any(stride < 1 for stride in self._strides):
            raise ValueError(f"{self} needs positive strides, and no negative size or offset.")

    @staticmethod
    def new_row_major(sizes: Iterable[int]) -> Slice:
        sizes = list(sizes)
        return Slice(offset=0, sizes=sizes, strides=[math.prod(sizes[i + 1 :]) or 1 for i in range(len(sizes))])

    @property
    def offset(self) -> int:
        return self._offset

    @property
    def sizes(self) -> list[int]:
        return list(self._sizes)

    @property
    def strides(self) -> list[int]:
        return list(self._strides)

    @property
    def ndim(self) -> int:
        return len(self._sizes)

    def get(self, index: int) -> int:
        """Return the rank at a position."""
        return self[index]

    def nditem(self, coordinates: Sequence[int]) -> int:
        """Return the rank at a coordinate in each dimension."""
        if not all(0 <= at < size for at, size in zip(coordinates, self._sizes, strict=True)):
            raise IndexError(f"The coordinates {list(coordinates)} are out of range for {self}.")
        return self._offset + sum(map(operator.mul, coordinates, self._strides))

    @aliases(rank="value")
    def coordinates(self, value: int) -> list[int]:
        """Return where `value` lies in each dimension."""
        left, found = value - self._offset, [0] * len(self._sizes)
        for axis in sorted(range(len(found)), key=self._strides.__getitem__, reverse=True):
            if self._sizes[axis] > 1:
                found[axis], left = divmod(left, self._strides[axis])
        if left or not all(0 <= at < size for at, size in zip(found, self._sizes, strict=True)):
            raise ValueError(f"Rank {value} is not in {self}.")
        return found

    @aliases(rank="value")
    def index(self, value: int) -> int:  # type: ignore[override]
        position = 0
        for at, size in zip(self.coordinates(value), self._sizes, strict=True):
            position = position * size + at
        return position

    def __contains__(self, rank: Any) -> bool:
        try:
            self.coordinates(rank)
        except ValueError:
            return False
        return True

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return tuple(self)[position]
        if not -len(self) <= position < len(self):
            raise IndexError(f"Index {position} is out of range for {self}.")
        rank = self._offset
        for size, stride in zip(reversed(self._sizes), reversed(self._strides), strict=True):
            position, at = divmod(position, size)
            rank += at * stride
        return rank

    def __iter__(self) -> Iterator[int]:
        ranks = [self._offset]
        for size, stride in zip(self._sizes, self._strides, strict=True):
            ranks = [rank + step for rank in ranks for step in range(0, size * stride, stride)]
        return iter(ranks)

    def __len__(self) -> int:
        return math.prod(self._sizes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slice) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._offset, self._sizes, self._strides))

    def __repr__(self) -> str:
        return f"Slice(offset={self._offset}, sizes={self.sizes}, strides={self.strides})"


class Shape:
    """A slice whose dimensions have labels."""

    def __init__(self, labels: Iterable[str], slice: Slice) -> None:
        self.extent, self.ndslice = Extent(labels, slice.sizes), slice

    @staticmethod
    def of(sizes: Mapping[str, int]) -> Shape:
        """Return the shape with these dimensions whose ranks count from 0."""
        return Shape(sizes, Slice.new_row_major(sizes.values()))

    @staticmethod
    def unity() -> Shape:
        """Return the shape with no dimensions, and so one rank."""
        return Shape.of({})

    @property
    def labels(self) -> list[str]:
        return self.extent.labels

    def coordinates(self, rank: int) -> dict[str, int]:
        return dict(zip(self.labels, self.ndslice.coordinates(rank), strict=True))

    def index(self, **coordinates: int) -> Shape:
        """Like `at`, for several dimensions."""
        return functools.reduce(lambda shape, item: shape.at(*item), coordinates.items(), self)

    def ranks(self) -> list[int]:
        return list(self.ndslice)

    def at(self, label: str, index: int) -> Shape:
        """Keep one coordinate of a dimension, and drop the dimension."""
        size, stride = self._dimension(label)
        if not 0 <= index < size:
            raise IndexError(f"Index {index} is out of range for the dimension {label!r} of size {size}.")
        return self._replace(label, [], index * stride)

    @aliases(part="slice")
    def select(self, label: str, slice: slice) -> Shape:
        """Keep a range of a dimension."""
        size, stride = self._dimension(label)
        kept = range(size)[slice]
        if not kept or kept.step < 0:
            raise ValueError(f"{slice} is empty or reversed for the dimension {label!r} of size {size}.")
        return self._replace(label, [(label, len(kept), stride * kept.step)], kept.start * stride)

    def _dimension(self, label: str) -> tuple[int, int]:
        if label not in self.extent:
            raise ValueError(f"There is no dimension {label!r}; there are {self.labels}.")
        return self.extent[label], self.ndslice.strides[self.labels.index(label)]

    def _dimensions(self) -> list[tuple[str, int, int]]:
        return list(zip(self.labels, self.ndslice.sizes, self.ndslice.strides, strict=True))

    def _replace(self, label: str, new: list[tuple[str, int, int]], shift: int = 0) -> Shape:
        return self._rebuilt([d for old in self._dimensions() for d in (new if old[0] == label else [old])], shift)

    def _rebuilt(self, dims: list[tuple[str, int, int]], shift: int = 0) -> Shape:
        ranks = Slice(offset=self.ndslice.offset + shift, sizes=[d[1] for d in dims], strides=[d[2] for d in dims])
        return Shape([d[0] for d in dims], ranks)

    def __len__(self) -> int:
        return len(self.ndslice)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.extent, self.ndslice))

    def __repr__(self) -> str:
        return f"Shape({self.labels}, {self.ndslice})"


M = TypeVar("M", bound="Mesh")


def _split_sizes(label: str, size: int, names: Sequence[str], given: dict[str, Any]) -> list[int]:
    known = {name: given[name] for name in names if name in given}
    if len(names) - len(known) > 1:
        raise ValueError(f"Splitting {label!r} into {names} is ambiguous. Give all the sizes but one.")
    product = math.prod(known.values())
    if min(known.values(), default=1) < 1 or size % product or (len(known) == len(names) and product != size):
        raise ValueError(f"The dimension {label!r} of size {size} does not split evenly into {names} with {known}.")
    return [known.get(name, size // product) for name in names]


class Mesh:
    """The views of any mesh. They send nothing, and their ranks count from 0."""

    _shape: Shape

    def _view(self: M, shape: Shape) -> M:
        """Return the same kind of mesh over `shape`, whose ranks are a subset of this one's."""
        raise NotImplementedError

    def slice(self: M, **dims: Any) -> M:
        """Pick along dimensions: an int drops the dimension, and a slice keeps it."""
        shape = self._shape
        for label, part in dims.items():
            if label not in shape.extent:
                raise TypeError(f"Cannot slice by {label!r}: the dimensions are {self._shape.labels}.")
            shape = shape.select(label, part) if isinstance(part, slice) else shape.at(label, operator.index(part))
        return self._view(shape)

    def split(self: M, **splits: Any) -> M:
        """Split dimensions, outermost first: `split(gpus=("dp", "tp"), tp=2)`."""
        sizes = {name: size for name, size in splits.items() if isinstance(size, int)}
        parts = {
            name: [new] if isinstance(new, str) else list(new) for name, new in splits.items() if name not in sizes
        }
        if unknown := [label for label in parts if label not in self.extent]:
            raise ValueError(f"Cannot split {unknown}: the dimensions are {self._shape.labels}.")
        if unused := sizes.keys() - {name for names in parts.values() for name in names}:
            raise ValueError(f"The sizes of {sorted(unused)} are unused: no split makes such a dimension.")
        dims = []
        for label, size, stride in self._shape._dimensions():
            names = parts.get(label, [label])
            new = _split_sizes(label, size, names, sizes) if label in parts else [size]
            dims += [(name, new[i], stride * math.prod(new[i + 1 :])) for i, name in enumerate(names)]
        return self._view(self._shape._rebuilt(dims))

    def flatten(self: M, name: str) -> M:
        """Join all dimensions into one."""
        ranks = self._shape.ranks()
        if ranks != list(range(ranks[0], ranks[0] + len(ranks))):
            raise ValueError(f"Cannot flatten {self._shape}: its ranks are not contiguous. Flatten before you slice.")
        return self._view(self._shape._rebuilt([(name, len(ranks), 1)]))

    def rename(self: M, **names: str) -> M:
        """Rename dimensions: `rename(old="new")`."""
        return self.split(**{old: (new,) for old, new in names.items()})

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """Return the size of a dimension, the product of several, or the number of elements."""
        labels = self.extent if dim is None else [dim] if isinstance(dim, str) else dim
        return math.prod(self.extent[label] for label in labels)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.extent)

    @property
    def extent(self) -> Extent:
        return self._shape.extent

    # Private in Monarch too, but its examples read them.

    @property
    def _labels(self) -> list[str]:
        return self._shape.labels

    @property
    def _ndslice(self) -> Slice:
        return self._shape.ndslice

    def __len__(self) -> int:
        return len(self._shape)


def shape_of(mesh: Mesh) -> Shape:
    """Return a mesh's dimensions, with the ranks that they stand for in the mesh that it is a view of."""
    return mesh._shape
