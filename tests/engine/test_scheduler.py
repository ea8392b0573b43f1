"""The scheduler and the page pool, under random arrivals and aborts, in a tiny pool."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine.scheduling.pages import PagePool
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence
from engine.spec import CacheLayout, LayerCache, StepBudget


def make_scheduler(*, seqs=4, tokens=16, scored=64, block_size=4, pages=8, idle_limit=None, caching=True):
    budget = StepBudget(seqs, tokens, max_scored_tokens=scored)
    layout = CacheLayout((LayerCache(1, "float32"),), block_size)
    return Scheduler(budget, layout, PagePool(pages, idle_limit), prefix_caching=caching)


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
    )
    def start(self, seqs, spare_tokens, **options):
        self.scheduler = make_scheduler(seqs=seqs, tokens=seqs + spare_tokens, **options)
        self.size, self.pool = options["block_size"], self.scheduler.pool
        self.slots, self.final_length, self.next_logits = {}, {}, {}

    @rule(data=st.data(), score=st.booleans(), copies=st.integers(1, 3))
    def arrive(self, data, score, copies):
        capacity = self.pool.size * self.size
        prompt = data.draw(st.lists(st.integers(0, 1), min_size=1, max_size=capacity - 1))
        for _ in range(copies):
            sequence = TokenSequence(prompt, score_prompt=score)
            self.final_length[sequence] = data.draw(st.integers(len(prompt) + 1, capacity))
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
        chunks, budget = self.scheduler.schedule(), self.scheduler.budget
        assert bool(chunks) == bool(self.final_length)
        assert list(chunks) == self.scheduler.running, "a running sequence is starved"
        assert len(chunks) <= budget.max_num_seqs
        assert sum(chunk.stop - chunk.start for chunk in chunks.values()) <= budget.max_step_tokens
        assert sum(chunk.logit_rows for chunk in chunks.values()) <= budget.max_logit_rows
        holders = Counter(page for sequence in chunks for page in sequence.pages)
        for chunk in chunks.values():
            assert chunk.logit_rows <= chunk.stop - chunk.start > 0
            for position in range(chunk.stop):
                slot, kv = (chunk.pages[position // self.size], position % self.size), chunk.tokens[: position + 1]
                if position < chunk.start:
                    assert self.slots[slot] == kv
                else:
                    assert holders[slot[0]] == 1, "a shared page is written"
                    self.slots[slot] = kv
        for sequence, chunk in chunks.items():
            self.scheduler.advance(sequence, chunk)
            if chunk.logit_rows:
                assert chunk.stop - chunk.logit_rows == self.next_logits[sequence], "logits are skipped or repeated"
                self.next_logits[sequence] = chunk.stop
            if chunk.stop == len(sequence.tokens):
                assert chunk.logit_rows
                sequence.tokens.append(sum(sequence.tokens) % 2)
                if len(sequence.tokens) == self.final_length[sequence]:
                    self.leave(sequence)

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
    scheduler.advance(sequence, chunk)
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
        for sequence, chunk in chunks.items():
            scheduler.advance(sequence, chunk)
        short.tokens.append(0)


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
