"""Makes the interpreter notice what only a GPU would suffer from: a stray or misaligned address, and a race."""

from collections import defaultdict

import numpy as np

from engine.backends import gpu
from engine.backends.triton.interpreter import Interpreter, _builder
from engine.backends.triton.memory import Buffer

_POISONED_BYTES = 1 << 24


class Sanitizer:
    def __init__(self, monkeypatch):
        device_class = type(gpu._host_device())
        run, allocate = Interpreter.run, device_class.allocate

        def checked_run(interpreter, launch):
            assert min(launch.grid) > 0 and max(launch.grid[1:]) < 2**16, "no GPU takes this grid"
            self._buffers = [value for value in launch.arguments.values() if isinstance(value, Buffer)]
            self._accesses = defaultdict(list)
            run(interpreter, launch)
            for accesses in self._accesses.values():
                assert not _race(accesses), f"two programs of {launch.kernel.__name__} meet at one address"

        def poisoned(device, memory):
            """As floats these bytes are NaN, and as integers -1."""
            allocate(device, memory)
            size = min(memory.nbytes, _POISONED_BYTES)
            device.upload(Buffer(memory, size, "uint8"), np.full(size, 255, np.uint8))

        monkeypatch.setattr(Interpreter, "run", checked_run)
        monkeypatch.setattr(device_class, "allocate", poisoned)
        for name, pointers, mask in ("masked_load", 0, 1), ("masked_store", 0, 2), ("atomic_rmw", 1, 3):
            usual = getattr(_builder, f"create_{name}")
            monkeypatch.setattr(
                _builder, f"create_{name}", self._watching(usual, pointers, mask, name != "masked_load")
            )

    def _watching(self, usual, pointers, mask, writes):
        def watched(*arguments):
            handle = arguments[pointers]
            addresses = handle.data[np.broadcast_to(arguments[mask].data, handle.data.shape)]
            if addresses.size:
                size, low, high = handle.get_element_ty().primitive_bitwidth // 8, addresses.min(), addresses.max()
                homes = [
                    own for own in self._buffers if own.data_ptr() <= low and high + size <= own.data_ptr() + own.nbytes
                ]
                assert homes, "an address lies outside the launch's buffers"
                assert not (addresses % size).any(), "an address is misaligned"
                self._accesses[homes[0].allocation].append((_builder.grid_idx, addresses, writes))
            return usual(*arguments)

        return watched


def _race(accesses):
    """Whether a program touches an address that another writes."""
    if not any(writes for *_, writes in accesses):
        return False
    programs = {program: index for index, (program, *_) in enumerate(accesses)}
    sizes = [len(addresses) for _, addresses, _ in accesses]
    who = np.repeat([programs[program] for program, *_ in accesses], sizes)
    writes = np.repeat([writes for *_, writes in accesses], sizes)
    addresses, which = np.unique(np.concatenate([addresses for _, addresses, _ in accesses]), return_inverse=True)
    writer = np.full(len(addresses), -1)
    writer[which[writes]] = who[writes]
    return ((writer[which] >= 0) & (writer[which] != who)).any()
