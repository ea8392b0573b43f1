"""An error that only follows from another failure is traced back to that failure."""

from tests.checks.explain.logs import NOISE, explain


def test_a_package_that_is_missing_because_its_mirror_is_down_is_an_outage():
    retry = (
        "WARNING: Retrying (Retry(total=0, connect=None)) after connection broken by "
        "'ReadTimeoutError(\"HTTPSConnectionPool(host='mirror.example.com', port=443): Read timed out.\")': /demo/\n"
    )
    missing = "ERROR: No matching distribution found for demo\n"
    assert explain(retry + missing).cause.startswith("`mirror.example.com` could not be reached")
    assert explain(retry + NOISE + missing).kind == "dependency"


def test_nccl_is_not_blamed_for_a_rank_that_died():
    log = f"[rank1]: CUDA out of memory.\n{NOISE * 9}[rank0]: NCCL error: remote process exited\n"
    assert explain(log).kind == "gpu-memory"
