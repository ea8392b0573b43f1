"""Counts this machine's accelerator cards."""

import os
import re
import subprocess
from collections.abc import Mapping

from checks.model.errors import CannotCheck
from checks.model.policy import Device

DECLARED = "CHECKS_HARDWARE"
_PROBE_SECONDS = 30


def count_cards(label: str, devices: Mapping[str, Device]) -> int:
    """What the machine declares, such as `gpu=4,xpu=8`, or else the lines that the label's probe prints."""
    if (declared := os.environ.get(DECLARED)) is not None:
        return _declared(declared).get(label, 0)
    if label in devices and devices[label].probe:
        return _lines(devices[label].probe)
    if label != "gpu":
        return 0
    cards = _lines(("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    named = re.findall(r"[^,\s]+", visible)
    return min(cards, [*named, "-1"].index("-1"))  # CUDA reads no further than an invalid index


def _declared(text: str) -> dict[str, int]:
    cards = {}
    for entry in filter(str.strip, text.split(",")):
        if not (match := re.fullmatch(r"\s*([\w.+-]+)\s*(?:[=:]\s*(\d{1,6})\s*)?", entry)):
            raise CannotCheck(f"{DECLARED} holds `{entry}`.", "Write labels and card counts, such as `gpu=4,xpu=8`.")
        cards[match[1].lower()] = int(match[2] or 1)
    return cards


def _lines(command: tuple[str, ...]) -> int:
    """A probe that is absent, fails or hangs has found no usable card."""
    try:
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return 0 if done.returncode else sum(bool(line.strip()) for line in done.stdout.splitlines())
