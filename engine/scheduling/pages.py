"""The page pool and its prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is untouched, free, held by sequences, or idle: held by none, but still in the prefix cache.

    An untouched page costs no memory. So a free page is taken first, then an untouched one, and only then is the page
    that has been idle for longest evicted.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.touched = 0
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # longest idle first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        """Shares a page that `match` found."""
        self._idle.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full, computed page to later sequences, unless an equal one is on offer."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def evict(self, keys: Iterable[bytes]) -> None:
        """Frees the idle pages that have these keys."""
        for key in keys:
            page = self._page_of.get(key)
            if page is not None and page in self._idle:
                del self._page_of[key], self._key_of[page], self._idle[page]
                self._free.append(page)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of leading keys that are cached."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages
