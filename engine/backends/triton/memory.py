"""Device memory is named and sized first, and allocated later. So a model can be lowered with no device at hand."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from engine.config.cache import ITEM_BYTES

ALIGNMENT = 16  # of every allocation, and what a kernel's widest load needs
_ITEM_BYTES = ITEM_BYTES | {"int32": 4, "float64": 8}


@dataclass(eq=False)
class Memory:
    size: int = 0
    address: int = 0
    owner: object = None  # the library's tensor


@dataclass(frozen=True)
class Buffer:
    memory: Memory
    count: int
    dtype: str
    offset: int = 0  # in bytes

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.dtype]

    @property
    def size(self) -> int:
        return self.count * self.item_bytes

    def __getitem__(self, part: slice) -> "Buffer":
        items = range(self.count)[part]
        return Buffer(self.memory, len(items), self.dtype, self.offset + items.start * self.item_bytes)

    def view(self, dtype: str) -> "Buffer":
        return replace(self, count=self.size // _ITEM_BYTES[dtype], dtype=dtype)

    def data_ptr(self) -> int:
        """With `dtype`, this makes it a tensor to Triton."""
        return self.memory.address + self.offset


class Arena:
    """All who reserve one name share one Memory, which is as large as the largest of them."""

    def __init__(self) -> None:
        self._named: dict[Hashable, Memory] = {}

    def reserve(self, name: Hashable, count: int, dtype: str) -> Buffer:
        buffer = Buffer(self._named.setdefault(name, Memory()), count, dtype)
        if buffer.size >= buffer.memory.size:
            assert not buffer.memory.address or buffer.size == buffer.memory.size, f"{name} is already allocated"
            buffer.memory.size = max(-(-buffer.size // ALIGNMENT), 1) * ALIGNMENT
        return buffer

    def __iter__(self) -> Iterator[Memory]:
        return iter(self._named.values())

    @property
    def bytes(self) -> int:
        return sum(memory.size for memory in self)
