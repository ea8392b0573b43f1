"""A sequence as the scheduler sees it: its known tokens, how many of them are computed, and its pages."""

import hashlib
from array import array
from collections.abc import Iterable, Mapping

from engine.config import CacheGroup
from engine.program.step import NO_ADAPTER, NO_SECOND_SEGMENT, Chunk, PageTables


class TokenSequence:
    """One completion's tokens and scheduling state. A request with `n` completions has `n` sequences."""

    def __init__(
        self,
        prompt: Iterable[int],
        *,
        score_prompt: bool = False,
        salt: bytes = b"",
        cache_namespace: bytes = b"",
        priority: int = 0,
        adapter: int = NO_ADAPTER,
        second_segment: int = NO_SECOND_SEGMENT,
        image_digests: Mapping[int, bytes] | None = None,
    ) -> None:
        """`score_prompt` asks for logits at every prompt position. A lower `priority` is more urgent.

        Only sequences with equal `salt` and equal `cache_namespace` share pages. The pages of a salt are freed with
        its last sequence, whereas those of a namespace stay in the prefix cache for later requests.
        `image_digests` has a hash of each image's content, by the position of the image's first token.
        """
        self.salt = salt
        self.cache_namespace = cache_namespace
        self.priority = priority
        self.adapter = adapter  # Chunk explains this field and the next
        self.second_segment = second_segment
        self._image_digests = image_digests or {}
        self.tokens = array("i", prompt)
        self.prompt_length = len(self.tokens)
        self.final_length = 2**31  # the sequence ends here at the latest, so no draft goes beyond it

        self.num_computed_tokens = 0  # the number of leading tokens whose KV has been computed
        self.num_draft_model_tokens = 0  # the same, for the KV of a draft model
        self.num_cached_tokens: int | None = None  # how many tokens the prefix cache supplied at first admission
        # This is the first position that still needs logits.
        self.first_logits_position = 0 if score_prompt else len(self.tokens) - 1
        self.num_draft_slots = 0  # how many draft tokens the current step has budget and pages for

        # KVCacheManager maintains these four.
        self.pages: PageTables = {}  # empty unless the sequence is running
        self.first_held_page: dict[CacheGroup, int] = {}  # earlier entries of the group's page table are NO_PAGE
        self.num_slots = 0  # every group's page table reaches at least this many tokens
        self.awaited_page: bytes | None = None  # the hash of the last prefix page that another sequence is to fill

        self.num_admissions = 0  # how often the sequence has started running; more than once after a preemption
        self.first_scheduled_time: float | None = None  # when it first left the queue, by `time.perf_counter`
        self.times_passed = 0  # how many later sequences started while this one waited for pages
        self.awaits_remote_kv = False  # a prefill node computes the prompt, and its KV has not all arrived
        self.paused = False  # the sequence is left out of steps, as long as there are others to run
        self._page_hashes: list[bytes] = []

    @property
    def is_decoding(self) -> bool:
        """Whether only the newest generated token is left to compute. The last token of a prompt does not count."""
        return self.num_computed_tokens == len(self.tokens) - 1 >= self.prompt_length

    def chunk(self, start: int, stop: int, logit_rows: int) -> Chunk:
        return Chunk(self.tokens, self.pages, start, stop, logit_rows, self.adapter, self.second_segment)

    def page_hash(self, index: int, block_size: int, extra_hash_tokens: int) -> bytes:
        """Returns the hash of all that page `index` depends on: the tokens and images up to its end, and the adapter.

        The hash also covers the namespace, the salt, and `extra_hash_tokens` tokens after the page.
        """
        hashes = self._page_hashes
        while len(hashes) <= index:
            start = len(hashes) * block_size
            parent_hash = hashes[-1] if hashes else self.adapter.to_bytes(4) + self.cache_namespace + self.salt
            stop = start + block_size + extra_hash_tokens
            page_hash = hashlib.sha256(parent_hash + self.tokens[start:stop].tobytes())
            for position, digest in self._image_digests.items():
                if start <= position < stop:
                    page_hash.update(digest)
            hashes.append(page_hash.digest())
        return hashes[index]
