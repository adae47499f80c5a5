"""The results of a call, in the shape of the mesh that was called."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from monarch_hpc.runtime.base.hooks import Hook
from monarch_hpc.shape import Mesh, Point, Shape

T = TypeVar("T")
_SHOWN = 32


class ValueMesh(Mesh, Generic[T]):
    """One value per element of a shape, given in rank order."""

    def __init__(self, shape: Shape, values: Iterable[T]) -> None:
        self._shape, self._values = shape, list(values)
        if len(self._values) != len(shape):
            raise ValueError(f"The shape {shape.extent} needs {len(shape)} values, but got {len(self._values)}.")

    @staticmethod
    def from_indexed(shape: Shape, pairs: Iterable[tuple[int, T]]) -> ValueMesh[T]:
        """Make one from a `(rank, value)` for each rank, in any order."""
        values = dict(pairs)
        if values.keys() != set(range(len(shape))):
            raise ValueError(f"The shape {shape.extent} needs a value for each rank below {len(shape)}, and no other.")
        return ValueMesh(shape, (values[rank] for rank in range(len(shape))))

    def _view(self, shape: Shape) -> ValueMesh[T]:
        index = self._shape.ndslice.index
        return ValueMesh(shape, [self._values[index(rank)] for rank in shape.ndslice])

    def item(self, **coords: int) -> T:
        """Return the value at a coordinate in every dimension."""
        if coords.keys() != self.extent.keys():
            raise KeyError(f"item() needs exactly the dimensions {self.extent.labels}, but got {list(coords)}.")
        return self.slice(**coords)._values[0]

    def get(self, rank: int) -> T:
        if not 0 <= rank < len(self._values):
            raise ValueError(f"Rank {rank} is out of range for a mesh of {len(self._values)}.")
        return self._values[rank]

    def values(self) -> list[T]:
        return list(self._values)

    def items(self) -> Iterator[tuple[Point, T]]:
        return ((Point(rank, self.extent), value) for rank, value in enumerate(self._values))

    __iter__ = items

    def __repr__(self) -> str:
        rows = [f"  {point}: {value!r}," for (point, value), _ in zip(self, range(_SHOWN), strict=False)]
        more = [f"  ... and {len(self) - _SHOWN} more"] if len(self) > _SHOWN else []
        return "\n".join([f"ValueMesh({self.extent}):", *rows, *more])

    def _repr_html_(self) -> str:
        return Hook.HTML_TABLE.load()(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueMesh, (self._shape, self._values)
