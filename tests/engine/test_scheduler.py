"""The scheduler and the page pool, under random arrivals and aborts, in a tiny pool."""

import random
from array import array
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine.scheduling.pages import PagePool
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence
from engine.spec import CacheLayout, LayerCache, StepBudget


def make_scheduler(
    *, seqs=4, tokens=16, scored=64, block_size=4, pages=8, idle_limit=None, caching=True, drafts=0, lookahead=0
):
    budget = StepBudget(seqs, tokens, drafts, max_scored_tokens=scored)
    layout = CacheLayout((LayerCache(1, "float32"),), block_size)
    return Scheduler(budget, layout, PagePool(pages, idle_limit), prefix_caching=caching, lookahead=lookahead)


class Traffic(RuleBasedStateMachine):
    """A slot's stand-in for KV is the tokens that it was computed from, so a wrong or stale page shows."""

    @initialize(
        seqs=st.integers(1, 4),
        spare_tokens=st.integers(0, 8),
        scored=st.integers(1, 3),
        block_size=st.integers(1, 4),
        pages=st.integers(2, 8),
        idle_limit=st.none() | st.integers(0, 2),
        caching=st.booleans(),
        drafts=st.integers(0, 3),
        lookahead=st.integers(0, 1),
    )
    def start(self, seqs, spare_tokens, **options):
        self.scheduler = make_scheduler(seqs=seqs, tokens=seqs * (options["drafts"] + 1) + spare_tokens, **options)
        self.lookahead, self.guesses = options["lookahead"], random.Random(0)
        self.size, self.pool = options["block_size"], self.scheduler.pool
        self.slots, self.final_length, self.next_logits = {}, {}, {}

    @rule(data=st.data(), score=st.booleans(), copies=st.integers(1, 3))
    def arrive(self, data, score, copies):
        capacity = self.pool.size * self.size
        prompt = data.draw(st.lists(st.integers(0, 1), min_size=1, max_size=capacity - 1))
        for _ in range(copies):
            sequence = TokenSequence(prompt, score_prompt=score)
            self.final_length[sequence] = sequence.final_length = data.draw(st.integers(len(prompt) + 1, capacity))
            self.next_logits[sequence] = 0 if score else len(prompt) - 1
            self.scheduler.add(sequence)

    @precondition(lambda self: self.final_length)
    @rule(data=st.data())
    def abort(self, data):
        self.leave(list(self.final_length)[data.draw(st.integers(0, len(self.final_length) - 1))])

    @rule(count=st.integers(1, 4))
    def steps(self, count):
        for _ in range(count):
            self.step()

    def step(self):
        budget = self.scheduler.budget
        chunks = self.scheduler.schedule(budget.num_speculative_tokens)
        for sequence, chunk in chunks.items():
            if drafts := self.guesses.choices([0, 1], k=sequence.draft_room):
                tokens = sequence.tokens + array("i", drafts)
                chunks[sequence] = chunk._replace(tokens=tokens, stop=len(tokens), logit_rows=len(drafts) + 1)
        assert bool(chunks) == bool(self.final_length)
        assert list(chunks) == self.scheduler.running, "a running sequence is starved"
        assert len(chunks) <= budget.max_num_seqs
        assert sum(chunk.stop - chunk.start for chunk in chunks.values()) <= budget.max_step_tokens
        assert sum(chunk.logit_rows for chunk in chunks.values()) <= budget.max_logit_rows
        holders = Counter(page for sequence in chunks for page in sequence.pages)
        for chunk in chunks.values():
            assert chunk.logit_rows <= chunk.stop - chunk.start > 0
            for position in range(chunk.stop):
                slot = self.slot(chunk, position)
                if position < chunk.start:
                    assert self.slots[slot] == chunk.tokens[: position + 1 + self.lookahead]
                else:
                    assert holders[slot[0]] == 1, "a shared page is written"
                    self.slots[slot] = chunk.tokens[: position + 1]
        for sequence, chunk in chunks.items():
            tokens = sequence.tokens
            while len(tokens) <= chunk.stop and chunk.tokens[: len(tokens)] == tokens:
                assert chunk.logit_rows and len(tokens) < self.final_length[sequence]
                tokens.append(sum(tokens) % 2)
            self.scheduler.advance(sequence, chunk)
            for position in range(chunk.start, sequence.computed * self.lookahead):
                self.slots[self.slot(chunk, position)].append(tokens[position + 1])
            self.scheduler.share(sequence, chunk)
            if chunk.logit_rows:
                assert chunk.stop - chunk.logit_rows == self.next_logits[sequence], "logits are skipped or repeated"
                self.next_logits[sequence] = sequence.computed
            if len(tokens) == self.final_length[sequence]:
                self.leave(sequence)

    def slot(self, chunk, position):
        return chunk.pages[position // self.size], position % self.size

    def leave(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_length[sequence]
        assert not sequence.pages

    @invariant()
    def every_page_is_accounted_for(self):
        held = {page for sequence in self.final_length for page in sequence.pages}
        assert held <= set(range(self.pool.size))
        assert self.pool.available == self.pool.size - len(held)
        assert {*self.scheduler.running, *self.scheduler.waiting} == set(self.final_length)

    def teardown(self):
        """The oldest sequence is never preempted, so each step brings it at least one token nearer its end."""
        if not hasattr(self, "pool"):
            return
        for _ in range(sum(self.final_length.values())):
            if self.final_length:
                self.step()
        assert not self.final_length, "a request never finishes"
        assert sorted(self.pool.allocate() for _ in range(self.pool.size)) == list(range(self.pool.size))


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, stateful_step_count=30
)


def prefill(scheduler, prompt):
    sequence = TokenSequence(prompt)
    scheduler.add(sequence)
    chunk = scheduler.schedule()[sequence]
    sequence.tokens.append(0)
    scheduler.advance(sequence, chunk)
    scheduler.share(sequence, chunk)
    scheduler.remove(sequence)
    return chunk.start, chunk.stop


def test_a_prompt_of_exactly_one_page_sent_twice_is_computed_again():
    scheduler = make_scheduler()
    assert [prefill(scheduler, prompt) for prompt in (range(4), range(4), range(5))] == [(0, 4), (0, 4), (4, 5)]


def test_a_page_is_reused_only_after_the_same_earlier_tokens():
    scheduler = make_scheduler()
    prefill(scheduler, [1] * 4 + [2] * 5)
    assert prefill(scheduler, [2] * 9) == (0, 9)
    assert prefill(scheduler, [1] * 4 + [3] * 5) == (4, 9)


def test_a_long_prompt_does_not_stall_a_decoding_sequence():
    scheduler = make_scheduler(tokens=6, pages=20)
    short, long = TokenSequence([1]), TokenSequence(range(40))
    scheduler.add(short)
    scheduler.add(long)
    for step in range(3):
        chunks = scheduler.schedule()
        assert [(chunk.start, chunk.stop) for chunk in chunks.values()] == [(step, step + 1), (5 * step, 5 * step + 5)]
        short.tokens.append(0)
        for sequence, chunk in chunks.items():
            scheduler.advance(sequence, chunk)


def test_the_end_of_a_cached_prompt_is_evicted_before_its_beginning():
    scheduler = make_scheduler(pages=4)
    prefill(scheduler, range(13))
    prefill(scheduler, [99] * 5)
    assert prefill(scheduler, range(13)) == (8, 13)


def test_the_prefix_cache_touches_no_more_pages_than_its_limit():
    scheduler = make_scheduler(pages=1000, idle_limit=10)
    for first in range(100):
        prefill(scheduler, range(first, first + 12))
    assert 10 < scheduler.pool.touched <= 10 + 3 + 1
