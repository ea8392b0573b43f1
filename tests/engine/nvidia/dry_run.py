"""Takes the path of a real GPU as far as a machine without one can: the compiler and our launcher are real.

The launcher talks to libcuda.c. Paddle's calls that need a GPU are replaced by mocks that hold them to its own
signatures. test_dry_run.py runs this as a program, with the folder of a model.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import paddle

from engine import LLM
from engine.backends.triton.cuda import CudaLauncher
from engine.backends.triton.memory import Buffer
from tests.engine.api_helpers import complete, greedy

STREAM = 0x5EED00000000
driver = ctypes.CDLL("libcuda.so.1")
modules, contexts = ctypes.c_int.in_dll(driver, "modules_loaded"), (ctypes.c_int * 2).in_dll(driver, "contexts_on")
events, launching, faults = [], [], []


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def on_launch(config, stream, parameters):
    launch = launching.pop()
    given = [value for name, value in launch.arguments.items() if value is not None and not name.isupper()]
    expected = [
        ctypes.c_uint64(own.data_ptr())
        if isinstance(own, Buffer)
        else {int: ctypes.c_int, float: ctypes.c_float}[type(own)](own)
        for own in given
    ]
    found = [type(own).from_address(parameters[index]).value for index, own in enumerate(expected)]
    if (found, tuple(config[:4]), stream) != (
        [own.value for own in expected],
        (*launch.grid, 32 * launch.num_warps),
        STREAM,
    ):
        faults.append(launch.kernel.__name__)
    events.append(launch.kernel.__name__)


def watched_bind(launcher, launch, bind=CudaLauncher.bind):
    work = bind(launcher, launch)
    return lambda: (launching.append(launch), work())


def on_the_host(shape, dtype, device):
    events.append("allocate" if device != "cpu" else "parcel")
    return paddle.to_tensor(np.zeros(shape, dtype))


def mock(name, **behaviour):
    return patch(f"paddle.{name}", autospec=True, **behaviour).start()


def main(folder):
    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    CudaLauncher.bind = watched_bind
    for name in "device.device_guard", "device.Event", "device.synchronize", "device.cuda.empty_cache":
        mock(name)
    patch("engine.backends.gpu.has_paddle_gpu_build", return_value=True).start()
    mock("device.cuda.device_count", return_value=2)
    mock("device.current_stream", return_value=SimpleNamespace(stream_base=SimpleNamespace(cuda_stream=STREAM)))
    mock("cuda.mem_get_info", return_value=(50 << 20, 80 << 30))
    mock("empty", side_effect=on_the_host)
    mock("Tensor.pin_memory", side_effect=lambda tensor: tensor)
    mock("matmul", side_effect=lambda *_, **named: events.append("matmul"))
    patch("paddle.CUDAPlace").start()
    core = patch("paddle.device.cuda.graphs.CoreCUDAGraph").start()
    core.begin_capture_with_pool_id.side_effect = lambda *_: events.append(("begin", modules.value))
    graph = SimpleNamespace(replay=lambda: events.append("replay"), reset=lambda: events.append("reset"))
    core.end_capture.side_effect = lambda: (events.append(("end", modules.value)), graph)[1]

    llm = LLM(folder, device="gpu:1", skip_tokenizer_init=True, max_num_seqs=1, max_num_batched_tokens=80)
    assert llm._engine.backend.name == "triton (gpu:1, sm_90)"
    marks, loaded = [index for index, event in enumerate(events) if isinstance(event, tuple)], modules.value
    for begin, end in zip(marks[::2], marks[1::2], strict=True):
        assert events[begin][1] == loaded and end > begin + 1 and not {"allocate", "parcel"} & {*events[begin:end]}

    assert "matmul" in events
    events.clear()
    with ThreadPoolExecutor() as elsewhere:
        assert elsewhere.submit(complete, llm, [1] * 70, greedy(2)).result().token_ids == [0, 0]
    assert [own for own in events if own not in ("allocate", "parcel")] == [
        "replay",
        "replay",
        "process_logits",
        "sample_token",
    ] * 2
    llm._engine.backend.write_kv([3], llm._engine.backend.read_kv([2], 5))
    assert modules.value == loaded, "a kernel was compiled after the start"
    summing, words = mock("distributed.stream.all_reduce"), llm._engine.backend._plan.sampler.sampled[:1]
    llm._engine.backend._device.all_reduce(words)
    assert summing.call_args.args[0].data_ptr() == words.data_ptr() and summing.call_args.kwargs["use_calc_stream"]
    llm.close()
    assert events.count("reset") == len(marks) // 2 and not faults and not launching
    assert contexts[0] == 0, "memory was taken on another rank's GPU"
    print("ok")


if __name__ == "__main__":
    main(sys.argv[1])
