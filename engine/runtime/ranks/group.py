"""Drives all ranks as one. The first failure ends them all, and is the answer to every later call."""

import math
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.program.backend import Backend, Meeting, Rows
from engine.program.step import Chunk, Draw
from engine.runtime.rank import Blueprint
from engine.runtime.ranks.crew import Crew, request
from engine.runtime.sizing import Needs
from engine.spec.errors import BackendFailure, EngineError


def _crew(blueprint: Blueprint) -> Crew:
    if blueprint.options.distributed_executor_backend == "ray":
        from engine.runtime.ranks.cluster import RayCrew

        return RayCrew(blueprint.options)
    from engine.runtime.ranks.processes import ProcessCrew

    return ProcessCrew(blueprint.options.tensor_parallel_size)


class RankGroup:
    """Starts as a Rank does, and is then the Backend."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._crew = blueprint, _crew(blueprint)
        self._end = weakref.finalize(self, self._crew.close)
        # Ctrl-C lands in the main thread. There it could fall between two ranks' requests, and leave them out of step.
        self._courier = ThreadPoolExecutor(1, "ranks")
        self._failures: list[Exception] = []
        self._timeout = math.inf  # to download and load a model may take any time
        self.name, self.queues = "", False

    def needs(self) -> list[Needs]:
        seats = self._crew.seats
        opened = self._ask({seat.rank: request("open", self._blueprint, seat) for seat in seats})
        names, (self.queues, *_) = zip(*opened, strict=True)
        if len({name.split()[0] for name in names}) > 1:
            raise EngineError(f"the ranks chose different backends ({', '.join(names)}); name one in `backend`")
        self.name = f"{names[0]} x {len(seats)} ranks"
        return [needs for own in self._ask_all("needs") for needs in own]

    def fetch(self) -> list[Needs]:
        return [needs for own in self._ask_all("fetch") for needs in own]

    def stored_head_differs(self) -> bool:
        return any(self._ask_all("stored_head_differs"))

    def load(self, pages: int, advance: Callable[[float], None]) -> Backend:
        seats, key = self._crew.seats, secrets.token_bytes()
        (port,) = self._ask({0: request("listen", seats[0].host)})
        meetings = (Meeting(seat.rank, len(seats), seats[0].host, port, key, self._crew.shared_file) for seat in seats)
        self._ask({meeting.rank: request("join", meeting) for meeting in meetings})
        self._ask_all("load", pages)
        self._timeout = self._blueprint.options.step_timeout
        return self

    def step(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> list[int]:
        return self._run("step", draws, chunks)

    def begin(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> int:
        """Every rank draws, and draws the same: the next step may need the tokens before the host has them."""
        return int(self._ask_all("begin", chunks, draws)[0])

    def finish(self, ticket: int) -> list[int]:
        tokens: list[int] = self._ask({0: request("finish", ticket)})[0]
        return tokens

    def draft(self, chunks: Sequence[Chunk], rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        return self._run("draft", draws, chunks, rows)

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        tokens: list[int] = self._ask({0: request("sample", draws)})[0]
        return tokens

    def logits(self, row: int) -> NDArray[np.float32]:
        logits: NDArray[np.float32] = self._ask({0: request("logits", row)})[0]
        return logits

    def read_kv(self, pages: Sequence[int], tokens: int) -> list[Rows]:
        """The whole model's rows, so that ranks of any number can take them."""
        whole = [np.empty((tokens, part.stop), np.uint8) for part in self._row_parts[-1]]
        holders = {tuple((part.start, part.stop) for part in parts): rank for rank, parts in enumerate(self._row_parts)}
        asked = dict.fromkeys(holders.values(), request("read_kv", pages, tokens))  # of ranks that hold the same, one
        for rank, layers in zip(asked, self._ask(asked), strict=True):
            for rows, part, own in zip(whole, self._row_parts[rank], layers, strict=True):
                rows[:, part] = own
        return whole

    def write_kv(self, pages: Sequence[int], rows: Sequence[Rows]) -> None:
        shares = ([own[:, part] for own, part in zip(rows, parts, strict=True)] for parts in self._row_parts)
        self._ask({rank: request("write_kv", pages, share) for rank, share in enumerate(shares)})

    def weights_digest(self) -> str:
        return str(self._ask({0: request("weights_digest")})[0])

    def check(self) -> None:
        """Raises if a rank has died, which would otherwise wait for the next step to show."""
        self._ask_all("ping")

    def close(self) -> None:
        self._end()
        self._courier.shutdown()

    @cached_property
    def _row_parts(self) -> list[list[slice]]:
        """For each rank and layer."""
        plans = self._blueprint.plan(0).everyone()
        return [self._blueprint.layout(plan).row_parts(plan) for plan in plans]

    def _run(self, method: str, draws: Sequence[Draw], *arguments: object) -> list[int]:
        others = dict.fromkeys(range(1, len(self._crew.seats)), request(method, *arguments, ()))
        tokens: list[int] = self._ask({0: request(method, *arguments, draws)} | others)[0]
        return tokens

    def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        return self._ask(dict.fromkeys(range(len(self._crew.seats)), request(method, *arguments)))

    def _ask(self, requests: Mapping[int, bytes]) -> list[Any]:
        """Seconds are counted, not read off a clock, so that a pause of the whole machine is not taken for a hang."""
        answers = self._courier.submit(_deliver, self._crew, requests, self._failures)
        waited, interval = 0.0, min(self._timeout, 1.0)
        while not wait([answers], interval).done:
            waited += interval
            if waited >= self._timeout:
                message = f"a step took over {self._timeout:g} s, the --step-timeout, so a rank has probably hung"
                self._failures.append(BackendFailure(message))
                self._crew.close()
                raise self._failures[0]
        return answers.result()


def _deliver(crew: Crew, requests: Mapping[int, bytes], failures: list[Exception]) -> list[Any]:
    if not failures:
        try:
            return crew.ask(requests)
        except Exception as error:
            failures.append(error)
            crew.close()
    raise failures[0].with_traceback(None)
