"""A module with every kind of control flow, and its tests. They leave some lines and branches of each kind unrun."""

MODULE = '''\
import asyncio
import contextlib
import functools

LIMIT = 3 if __name__ else 4
if LIMIT > 3:
    UNUSED = True


def branches(number):
    if number < 0:
        sign = -1
    elif number == 0:
        sign = 0
    else:
        sign = 1
    if sign and (
        number > 10
        or number < -10
    ):
        return "large"
    return sign


def loops(items):
    total = 0
    for item in items:
        if item is None:
            continue
        if item == "stop":
            break
        total += item
    else:
        total = -total
    while total > 5:
        total -= 5
    while True:
        if total < 100:
            return total


def exceptions(action):
    try:
        try:
            result = action()
        except KeyError:
            result = "key"
        except (IndexError, OSError) as error:
            raise ValueError from error
        else:
            if result:
                return result
        finally:
            if action is None:
                print("never")
    except ValueError:
        return "value"
    return result


def raises_in_a_condition(mapping):
    if mapping["key"]:
        return 1
    return 2


def managers(exception):
    with contextlib.suppress(KeyError), contextlib.ExitStack():
        if exception:
            raise exception
        with contextlib.ExitStack():
            value = 1
        return value
    return 0


def generator(count):
    for index in range(count):
        try:
            received = yield index
        except KeyError:
            received = None
        if received:
            yield from generator(received)


def abandoned():
    if (yield 1):
        yield 2


async def ticks():
    for index in range(3):
        await asyncio.sleep(0)
        yield index


async def coroutine(stop):
    async with contextlib.AsyncExitStack():
        async for index in ticks():
            if index == stop:
                break
    try:
        await asyncio.wait_for(asyncio.sleep(5), 0.001)
    except asyncio.TimeoutError:
        return index
    return None


def expressions(items):
    squares = [
        item * item
        for item in items
        if item
    ]
    key = lambda item: (
        -item
    )
    unused = lambda: 0
    return any(item > 1 for item in squares), {item: key(item) for item in items}, unused


def decorator(function):
    @functools.wraps(function)
    def wrapper(*args):
        if not args:
            return None
        return function(*args)

    return wrapper


@decorator
def recursive(depth):
    if depth:
        recursive(depth - 1)


class Shape:
    sides = 0
    if sides:
        name = "polygon"

    @property
    def area(self):
        """A docstring is no statement."""
        if self.sides: return 1
        return 0

    def excluded(self):  # pragma: no cover
        return None

    def never_called(self):
        for _ in ():
            pass


def matches(value):
    match value:
        case [first, *_] if first:
            return "list"
        case {"key": _}:
            pass
        case str():
            return "text"


def only_in_a_thread(flag):
    if flag:
        return 1
    return 0


def only_in_a_fork(flag):
    if flag:
        return 1
    return 0


def only_in_a_child_program(flag):
    if flag:
        return 1
    return 0
'''

TESTS = """\
import asyncio
import os
import subprocess
import sys
import threading
import traceback

import pytest

import flow


def test_branches_and_loops():
    assert [flow.branches(number) for number in (-1, 11)] == [-1, "large"]
    assert flow.loops([None, 7, "stop"]) == 2
    assert flow.expressions([0, 2])[:2] == (True, {0: 0, 2: -2})
    assert [flow.matches(value) for value in ([1], {"key": 1})] == ["list", None]


def test_exceptions():
    assert [flow.exceptions(action) for action in (lambda: 1, lambda: {}[0], [].pop)] == [1, "key", "value"]
    with pytest.raises(ZeroDivisionError):
        flow.exceptions(lambda: 1 / 0)
    with pytest.raises(KeyError) as raised:
        flow.raises_in_a_condition({})
    assert traceback.extract_tb(raised.tb)[-1].line.startswith('if mapping["key"]:')
    assert flow.managers(KeyError) == 0
    with pytest.raises(OSError):
        flow.managers(OSError)


def test_generators():
    running = flow.generator(3)
    assert (next(running), running.throw(KeyError), running.send(1)) == (0, 1, 0)
    running.close()
    assert next(flow.abandoned()) == 1
    assert asyncio.run(flow.coroutine(1)) == 1


def test_definitions():
    assert flow.recursive(2) is None
    assert flow.Shape().area == 0


def test_threads_and_processes():
    thread = threading.Thread(target=flow.only_in_a_thread, args=[True])
    thread.start()
    thread.join()
    if os.fork() == 0:
        os._exit(flow.only_in_a_fork(False))
    assert os.wait()[1] == 0
    subprocess.run([sys.executable, "-c", "import flow; flow.only_in_a_child_program(True)"], check=True)
"""
