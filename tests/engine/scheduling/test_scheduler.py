"""The scheduler and the page pool, under random arrivals and aborts, in a tiny pool."""

import math
import random
from array import array
from collections import Counter
from itertools import product

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from engine.config import CacheGroup, CacheLayout, LayerCache, StepBudget
from engine.program.step import NO_PAGE
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import TokenSequence


def make_scheduler(
    role="mixed",
    *,
    seqs=4,
    tokens=16,
    scored=64,
    block_size=4,
    pages=8,
    doubling=math.inf,
    beside_decodes=None,
    caching=True,
    drafts=0,
    extra_hash_tokens=0,
    windows=(None,),
):
    budget = StepBudget(seqs, tokens, drafts, role, scored)
    groups = tuple(map(CacheGroup, windows))
    layout = CacheLayout((LayerCache(1, "float32"),) * len(groups), block_size, groups)
    options = {"prefix_caching": caching, "extra_hash_tokens": extra_hash_tokens, "cost_doubling_position": doubling}
    return Scheduler(
        budget, layout, dict.fromkeys(groups, pages), prompt_tokens_beside_decodes=beside_decodes, **options
    )


class Traffic(RuleBasedStateMachine):
    """A slot's stand-in for KV is the tokens that it was computed from, so a wrong or stale page shows."""

    @initialize(
        seqs=st.integers(1, 4),
        spare_tokens=st.integers(0, 8),
        scored=st.integers(1, 3),
        block_size=st.integers(1, 4),
        pages=st.integers(2, 8),
        doubling=st.sampled_from([math.inf, 7, 0.5]),
        beside_decodes=st.sampled_from([None, None, 1, 3]),
        caching=st.booleans(),
        drafts=st.integers(0, 3),
        extra_hash_tokens=st.integers(0, 1),
        windows=st.sampled_from([(None,), (None,), (1,), (3,), (None, 2), (5, None), (2, 6)]),
    )
    def start(self, seqs, spare_tokens, **options):
        self.scheduler = make_scheduler(seqs=seqs, tokens=seqs * (options["drafts"] + 1) + spare_tokens, **options)
        self.extra_hash_tokens, self.guesses = options["extra_hash_tokens"], random.Random(0)
        self.size, self.pools = options["block_size"], self.scheduler.kv_cache.pools
        # A sliding-window pool that has room for all that one sequence holds does not limit the sequence's length.
        step_tokens, pages = self.scheduler.budget.max_step_tokens, options["pages"]
        limits = [group.max_pages_per_sequence(step_tokens, self.size) for group in self.pools]
        self.capacity = pages * self.size * (3 if all(limit and limit <= pages for limit in limits) else 1)
        self.slots, self.final_length, self.next_logits = {}, {}, {}

    @rule(data=st.data(), score=st.booleans(), copies=st.integers(1, 3))
    def arrive(self, data, score, copies):
        capacity = self.capacity
        prompt = data.draw(st.lists(st.integers(0, 1), min_size=1, max_size=capacity - 1))
        for _ in range(copies):
            sequence = TokenSequence(prompt, score_prompt=score, priority=data.draw(st.sampled_from([0, 0, 0, -1, 1])))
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
            if drafts := self.guesses.choices([0, 1], k=sequence.num_draft_slots):
                tokens = sequence.tokens + array("i", drafts)
                chunks[sequence] = chunk._replace(tokens=tokens, stop=len(tokens), logit_rows=len(drafts) + 1)
        assert bool(chunks) == bool(self.final_length)
        assert list(chunks) == self.scheduler.running, "a running sequence is starved"
        assert len(chunks) <= budget.max_num_seqs
        assert sum(chunk.stop - chunk.start for chunk in chunks.values()) <= budget.max_step_tokens
        assert sum(chunk.logit_rows for chunk in chunks.values()) <= budget.max_logit_rows
        holders = Counter(
            (group, page) for sequence in chunks for group in self.pools for page in sequence.pages[group]
        )
        for chunk, group in product(chunks.values(), self.pools):
            assert chunk.logit_rows <= chunk.stop - chunk.start > 0
            first_attended = max(chunk.start - group.window + 1, 0) if group.window else 0
            for position in range(first_attended, chunk.stop):
                slot = self.slot(chunk, group, position)
                if position < chunk.start:
                    assert self.slots[slot] == chunk.tokens[: position + 1 + self.extra_hash_tokens]
                else:
                    assert holders[slot[0]] == 1, "a shared page is written"
                    self.slots[slot] = chunk.tokens[: position + 1]
        for sequence, chunk in chunks.items():
            tokens = sequence.tokens
            while len(tokens) <= chunk.stop and chunk.tokens[: len(tokens)] == tokens:
                assert chunk.logit_rows and len(tokens) < self.final_length[sequence]
                tokens.append(sum(tokens) % 2)
            self.scheduler.advance(sequence, chunk)
            for position in range(chunk.start, sequence.num_computed_tokens * self.extra_hash_tokens):
                for group in self.pools:
                    self.slots[self.slot(chunk, group, position)].append(tokens[position + 1])
            self.scheduler.cache_full_pages(sequence, chunk)
            if chunk.logit_rows:
                assert chunk.stop - chunk.logit_rows == self.next_logits[sequence], "logits are skipped or repeated"
                self.next_logits[sequence] = sequence.num_computed_tokens
            if len(tokens) == self.final_length[sequence]:
                self.leave(sequence)

    def slot(self, chunk, group, position):
        page = chunk.pages[group][position // self.size]
        assert page != NO_PAGE
        return (group, page), position % self.size

    def leave(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_length[sequence]
        assert not sequence.pages

    @invariant()
    def every_page_is_accounted_for(self):
        for group, pool in self.pools.items():
            tables = {sequence: sequence.pages.get(group, []) for sequence in self.final_length}
            held = {page for table in tables.values() for page in table} - {NO_PAGE}
            assert held <= set(range(pool.size))
            assert all(
                max(each.num_computed_tokens, each.num_draft_model_tokens) <= len(table) * self.size
                for each, table in tables.items()
            )
            assert pool.available == pool.size - len(held)
            limit = group.max_pages_per_sequence(self.scheduler.budget.max_step_tokens, self.size) or math.inf
            assert all(len(table) - table.count(NO_PAGE) <= limit for table in tables.values())
        assert {*self.scheduler.running, *self.scheduler.waiting} == set(self.final_length)

    def teardown(self):
        """The oldest sequence is never preempted, so each step brings it at least one token nearer its end."""
        if not hasattr(self, "pools"):
            return
        for _ in range(sum(self.final_length.values())):
            if self.final_length:
                self.step()
        assert not self.final_length, "a request never finishes"
        for pool in self.pools.values():
            assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(
    derandomize=True, database=None, deadline=None, max_examples=250, stateful_step_count=30
)


def arrive(scheduler, *prompts, **options):
    sequences = [TokenSequence(prompt, **options) for prompt in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def step(scheduler):
    """Where each chunk starts and stops. No draft is accepted."""
    chunks = scheduler.schedule(scheduler.budget.num_speculative_tokens)
    for sequence, chunk in chunks.items():
        if chunk.stop == len(sequence.tokens):
            sequence.tokens.append(0)
        scheduler.advance(sequence, chunk)
        scheduler.cache_full_pages(sequence, chunk)
    return [(chunk.start, chunk.stop) for chunk in chunks.values()]


def prefill(scheduler, prompt):
    (sequence,) = arrive(scheduler, prompt)
    (span,) = step(scheduler)
    scheduler.remove(sequence)
    return span


def test_a_prompt_of_exactly_one_page_sent_twice_is_computed_again():
    scheduler = make_scheduler()
    assert [prefill(scheduler, prompt) for prompt in (range(4), range(4), range(5))] == [(0, 4), (0, 4), (4, 5)]


def test_a_page_is_reused_only_after_the_same_earlier_tokens():
    scheduler = make_scheduler()
    prefill(scheduler, [1] * 4 + [2] * 5)
    assert prefill(scheduler, [2] * 9) == (0, 9)
    assert prefill(scheduler, [1] * 4 + [3] * 5) == (4, 9)


def test_a_prefix_hit_needs_the_full_layers_whole_prefix_but_only_the_last_window_of_the_others():
    scheduler = make_scheduler(tokens=64, pages=50, windows=(None, 8))
    (sequence,) = arrive(scheduler, range(41))
    step(scheduler)
    scheduler.remove(sequence)
    full_pool, window_pool = scheduler.kv_cache.pools.values()

    def hit_without(pool, *pages):
        pool.evict(sequence.page_hash(page, 4, 0) for page in pages)
        return scheduler.kv_cache.num_cached_pages(TokenSequence(range(41)))

    assert hit_without(window_pool, 0, 1, 2, 7) == 10
    assert hit_without(full_pool, 9) == 7  # a hit of 9 or of 8 pages would need the window layers' page 7
    assert hit_without(window_pool, 5) == 5
    assert hit_without(window_pool, 4) == 0


def test_a_long_prompt_does_not_stall_a_decoding_sequence():
    scheduler = make_scheduler(tokens=6, pages=20)
    arrive(scheduler, [1], range(40))
    for n in range(3):
        assert step(scheduler) == [(n, n + 1), (5 * n, 5 * n + 5)]


def test_the_end_of_a_cached_prompt_is_evicted_before_its_beginning():
    scheduler = make_scheduler(pages=4)
    prefill(scheduler, range(13))
    prefill(scheduler, [99] * 5)
    assert prefill(scheduler, range(13)) == (8, 13)


def test_the_prefix_cache_may_fill_the_whole_pool():
    scheduler = make_scheduler(pages=301)
    prompts = [range(first, first + 13) for first in range(100)]
    assert [prefill(scheduler, prompt) for prompt in prompts * 2] == [(0, 13)] * 100 + [(12, 13)] * 100


@pytest.mark.parametrize("long_prompts", [1, 3])
def test_a_short_prompt_behind_long_ones_is_computed_in_the_next_step(long_prompts):
    scheduler = make_scheduler(tokens=512, pages=5000)
    arrive(scheduler, *([number] * 6000 for number in range(long_prompts)))
    step(scheduler)
    arrive(scheduler, range(10))
    first, *_, last = step(scheduler)
    assert (first, last) == ((512, 1024 - 10 - (long_prompts - 1)), (0, 10))


def test_a_short_prompt_is_not_hidden_by_completions_that_wait_for_their_shared_prompt():
    scheduler = make_scheduler(seqs=8, tokens=64, pages=500)
    arrive(scheduler, *[[7] * 600] * 64)
    step(scheduler)
    arrive(scheduler, range(10))
    assert step(scheduler) == [(64, 118), (0, 10)]


def test_short_prompts_pass_one_that_waits_for_pages_but_not_for_ever():
    scheduler = make_scheduler(seqs=4, tokens=64, pages=24, caching=False)
    first, blocked = arrive(scheduler, [1] * 60, [2] * 60)
    step(scheduler)
    started = []
    for _ in range(6):
        (short,) = arrive(scheduler, [3])
        step(scheduler)
        started.append(short in scheduler.running)
        scheduler.remove(short)
    assert started == [True] * 4 + [False] * 2
    scheduler.remove(first)
    step(scheduler)
    assert scheduler.running == [blocked]


def test_a_long_prompt_keeps_half_of_each_step_however_many_short_ones_come():
    scheduler = make_scheduler(seqs=16, tokens=128, pages=1000)
    (long,) = arrive(scheduler, [0] * 1000)
    numbers = iter(range(1, 10**6))
    while len(long.tokens) == 1000:
        arrive(scheduler, *([next(numbers)] * 20 for _ in range(10)))
        start, stop = step(scheduler)[0]
        assert stop == 1000 or stop - start >= (128 - 16) / 2
        for sequence in [sequence for sequence in scheduler.running[1:] if sequence.is_decoding]:
            scheduler.remove(sequence)


def test_a_prompt_that_is_short_only_because_of_the_cache_goes_ahead_too():
    scheduler = make_scheduler(tokens=64, pages=500)
    prefill(scheduler, range(61))
    arrive(scheduler, [7] * 150)
    step(scheduler)
    arrive(scheduler, range(65))
    assert step(scheduler) == [(64, 123), (60, 65)]


@pytest.mark.parametrize(("decoding", "lengths"), [(False, [101] * 4), (True, [100, 50, 40, 34])])
def test_chunks_shrink_with_their_depth_only_while_another_sequence_decodes(decoding, lengths):
    scheduler = make_scheduler(tokens=101, pages=500, doubling=100)
    if decoding:
        arrive(scheduler, [1])
        step(scheduler)
    arrive(scheduler, range(1000))
    assert [stop - start for start, stop in (step(scheduler)[-1] for _ in lengths)] == lengths


@pytest.mark.parametrize(("decoding", "lengths"), [(False, [100, 100]), (True, [21, 21])])
def test_prompts_get_the_lower_budget_only_while_another_sequence_decodes(decoding, lengths):
    """A running prompt also has the one token that every running sequence is guaranteed."""
    scheduler = make_scheduler(tokens=100, pages=500, beside_decodes=20)
    arrive(scheduler, *[[1]] * decoding, range(1000))
    step(scheduler)
    assert [stop - start for start, stop in (step(scheduler)[-1] for _ in lengths)] == lengths


def test_a_burst_of_prompts_shares_the_lower_budget():
    scheduler = make_scheduler(seqs=8, tokens=100, pages=500, beside_decodes=20)
    arrive(scheduler, [1])
    step(scheduler)
    arrive(scheduler, *([token] * 8 for token in range(2, 8)))
    assert step(scheduler) == [(1, 2), (0, 8), (0, 8), (0, 4)]


def test_prompts_that_arrive_together_compute_their_common_pages_once():
    scheduler = make_scheduler(tokens=64, pages=50)
    arrive(scheduler, range(14), range(14), [9] * 3, [*range(8), 0, 0])
    assert step(scheduler) == [(0, 14), (0, 3)]
    assert step(scheduler) == [(14, 15), (3, 4), (12, 14), (8, 10)]


def test_a_prompt_that_waits_for_anothers_pages_computes_them_if_that_one_is_aborted():
    scheduler = make_scheduler(tokens=6, pages=50)
    first, _ = arrive(scheduler, range(14), range(14))
    step(scheduler)
    scheduler.remove(first)
    assert step(scheduler) == [(4, 10)]


def test_a_paused_sequence_sits_out_steps_unless_it_is_the_only_one():
    scheduler = make_scheduler()
    paused, other = arrive(scheduler, [1], [2, 3])
    step(scheduler)
    paused.paused = True
    assert step(scheduler) == [(2, 3)]
    scheduler.remove(other)
    assert step(scheduler) == [(1, 2)]


@pytest.mark.parametrize("size", [1, 4])
def test_every_token_of_a_page_is_part_of_its_name(size):
    for position in range(12):
        scheduler = make_scheduler(block_size=size, pages=32)
        prefill(scheduler, [1] * 13)
        assert prefill(scheduler, [1 + (at == position) for at in range(13)]) == (position // size * size, 13)


def test_no_room_is_made_for_drafts_unless_they_are_asked_for():
    scheduler = make_scheduler(drafts=3)
    (sequence,) = arrive(scheduler, [1])
    step(scheduler)
    assert (sequence in scheduler.schedule(), sequence.num_draft_slots) == (True, 0)


def test_a_prompt_that_must_wait_for_pages_takes_nothing_from_the_one_before_it():
    scheduler = make_scheduler(pages=4)
    arrive(scheduler, range(10), [9] * 10)
    assert step(scheduler) == [(0, 10)]


def test_a_scored_prompt_goes_as_fast_as_the_rows_of_logits_allow():
    scheduler = make_scheduler(seqs=1, scored=2)
    arrive(scheduler, range(10), score_prompt=True)
    assert (step(scheduler), scheduler.budget.max_logit_rows) == ([(0, 3)], 3)


def test_an_older_prompt_leaves_room_for_the_drafts_of_a_younger_sequence():
    scheduler = make_scheduler(seqs=2, tokens=8, scored=6, drafts=3, pages=20)
    arrive(scheduler, range(30), score_prompt=True)
    (younger,) = arrive(scheduler, [9])
    assert step(scheduler) == [(0, 7), (0, 1)]
    assert (step(scheduler), younger.num_draft_slots) == ([(7, 11), (1, 2)], 3)


def test_a_sequence_that_resumes_from_the_cache_drafts_only_what_the_step_has_left():
    scheduler = make_scheduler(seqs=2, tokens=8, drafts=3)
    (resumed,) = arrive(scheduler, range(4))
    step(scheduler)
    scheduler.remove(resumed)
    arrive(scheduler, [9] * 6)
    scheduler.add(resumed)
    assert (step(scheduler), resumed.num_draft_slots) == ([(0, 6), (4, 5)], 1)


def test_preemption_is_foreseen_and_counted_and_its_victims_go_before_those_who_never_began():
    scheduler = make_scheduler(seqs=3, block_size=1, pages=6, caching=False)
    oldest, middle, youngest, late = arrive(scheduler, [1], [2], [3], [4])
    foreseen = []
    for _ in range(4):
        foreseen.append(scheduler.must_preempt())
        step(scheduler)
    assert (foreseen, scheduler.preemptions) == ([False, False, True, True], 2)
    assert list(scheduler.waiting) == [middle, youngest, late]
    scheduler.remove(oldest)
    assert (step(scheduler), middle.num_admissions) == ([(0, 4)], 2)


def test_the_least_urgent_sequence_is_preempted_even_if_it_is_the_oldest():
    scheduler = make_scheduler(seqs=3, block_size=1, pages=6, caching=False)
    (background,) = arrive(scheduler, [1], priority=1)
    step(scheduler)
    (urgent,) = arrive(scheduler, [2], priority=-1)
    while not scheduler.preemptions:
        step(scheduler)
    assert (scheduler.running, list(scheduler.waiting)) == ([urgent], [background])
    (ordinary,) = arrive(scheduler, [3, 4, 5])
    step(scheduler)
    assert list(scheduler.waiting) == [ordinary, background]


def test_on_a_prefill_node_prompts_that_only_await_their_transfer_take_no_share_of_a_step():
    scheduler = make_scheduler("prefill", tokens=4, scored=2)
    arrive(scheduler, range(10), score_prompt=True)
    arrive(scheduler, [1], [2])
    assert (step(scheduler), len(scheduler.running), step(scheduler)) == ([(0, 3)], 3, [(3, 6)])


class TestOnADecodeNode:
    @pytest.fixture
    def scheduler(self):
        return make_scheduler("decode", pages=20)

    def fetch(self, scheduler, prompt):
        (sequence,) = arrive(scheduler, prompt)
        assert step(scheduler) == []
        scheduler.receive_remote_kv(sequence, len(prompt) - 1 - sequence.num_computed_tokens, last=True)
        return sequence

    def test_a_draft_model_goes_on_from_the_last_whole_page_that_came(self, scheduler):
        sequence = self.fetch(scheduler, range(11))
        assert (sequence.num_draft_model_tokens, step(scheduler)) == (8, [(10, 11)])

    def test_a_prompt_that_is_cached_to_its_end_still_has_its_last_page_computed(self, scheduler):
        scheduler.remove(self.fetch(scheduler, range(9)))
        arrive(scheduler, range(8))
        assert step(scheduler) == [(4, 8)]

    def test_a_page_that_is_on_its_way_is_waited_for_until_its_owner_leaves(self, scheduler):
        scheduler.remove(self.fetch(scheduler, range(5)))
        first, second, other = arrive(scheduler, range(13), range(13), [9] * 13)
        step(scheduler)
        assert scheduler.running == [first, other]
        scheduler.remove(first)
        step(scheduler)
        assert scheduler.running == [other, second]

    def test_the_page_of_a_last_token_is_not_on_its_way(self, scheduler):
        both = arrive(scheduler, range(4), range(9))
        step(scheduler)
        assert scheduler.running == both
