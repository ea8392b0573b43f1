"""Device memory that is named and sized first, and allocated later. This lets a model be lowered without a device."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from engine.config.cache import ITEM_BYTES

ALIGNMENT = 16  # bytes. Every allocation has this alignment, which a 128-bit vector load needs.
_ITEM_BYTES = ITEM_BYTES | {"int32": 4, "float64": 8}


@dataclass(eq=False)
class Allocation:
    """A range of device memory. Its address is 0 until `Device.allocate` has been called."""

    nbytes: int = 0
    address: int = 0
    tensor: object = None  # the Paddle or PyTorch tensor that keeps the memory alive


@dataclass(frozen=True)
class Buffer:
    """A flat, typed view of part of an allocation."""

    allocation: Allocation
    count: int  # elements
    dtype: str
    offset: int = 0  # bytes

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return self.count * self.item_bytes

    def __getitem__(self, part: slice) -> "Buffer":
        items = range(self.count)[part]
        return Buffer(self.allocation, len(items), self.dtype, self.offset + items.start * self.item_bytes)

    def view(self, dtype: str) -> "Buffer":
        return replace(self, count=self.nbytes // _ITEM_BYTES[dtype], dtype=dtype)

    def data_ptr(self) -> int:
        """Returns the address. Triton treats any object that has this method and a `dtype` as a tensor."""
        return self.allocation.address + self.offset


class Arena:
    """A set of named allocations. Buffers that are reserved under one name share an allocation that fits each."""

    def __init__(self) -> None:
        self._allocations: dict[Hashable, Allocation] = {}

    def reserve(self, name: Hashable, count: int, dtype: str) -> Buffer:
        allocation = self._allocations.setdefault(name, Allocation())
        buffer = Buffer(allocation, count, dtype)
        if buffer.nbytes >= allocation.nbytes:
            assert not allocation.address or buffer.nbytes == allocation.nbytes, f"{name} is already allocated"
            allocation.nbytes = max(-(-buffer.nbytes // ALIGNMENT), 1) * ALIGNMENT
        return buffer

    def __iter__(self) -> Iterator[Allocation]:
        return iter(self._allocations.values())

    @property
    def nbytes(self) -> int:
        return sum(allocation.nbytes for allocation in self)
