"""The page pool of one cache group, with its prefix cache. vLLM calls a page a block."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """Hands out page numbers, counts their references, and finds full pages by the hash of their tokens.

    A page is in one of four states: untouched (never used), free, held by sequences, or evictable (held by no
    sequence, but still in the prefix cache). An untouched page costs no host memory. So `allocate` takes a free page
    first, then an untouched one, and only then evicts the least recently used page.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.touched = 0  # the pages from this number on are untouched
        self._free: list[int] = []
        self._ref_counts: Counter[int] = Counter()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """The number of pages that no sequence holds."""
        return self.size - len(self._ref_counts)

    def is_held(self, page: int) -> bool:
        return page in self._ref_counts

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            del self._page_by_hash[self._hash_by_page.pop(page)]
        self._ref_counts[page] = 1
        return page

    def hold(self, page: int) -> None:
        """Adds a reference to a page that `lookup` found."""
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1

    def release(self, page: int) -> None:
        """Drops a reference. A cached page stays in the prefix cache until its memory is needed."""
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        del self._ref_counts[page]
        if page in self._hash_by_page:
            self._evictable[page] = None
        else:
            self._free.append(page)

    def add_to_cache(self, page: int, page_hash: bytes) -> None:
        """Puts a full, computed page into the prefix cache, unless the cache already has a page with that hash."""
        if page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash] = page
            self._hash_by_page[page] = page_hash

    def lookup(self, page_hash: bytes) -> int | None:
        """Returns the cached page with this hash, if there is one."""
        return self._page_by_hash.get(page_hash)

    def evict(self, page_hashes: Iterable[bytes]) -> None:
        """Frees the cached pages with these hashes, except those that a sequence holds."""
        for page_hash in page_hashes:
            page = self._page_by_hash.get(page_hash)
            if page is not None and page in self._evictable:
                del self._page_by_hash[page_hash], self._hash_by_page[page], self._evictable[page]
                self._free.append(page)

    def evict_all(self) -> None:
        """Frees every cached page that no sequence holds."""
        self.evict(list(self._page_by_hash))
