"""Counts this machine's accelerator cards."""

import os
import re
import subprocess

from checks.core.errors import CannotCheck
from checks.core.policy import Device
from checks.python.interpreter import Interpreter

DECLARED = "CHECKS_HARDWARE"
_PROBE_SECONDS = 30
_VERIFY_SECONDS = 300  # importing a framework from a cold disk is slow


def count_cards(label: str, device: Device) -> int:
    """What the machine declares, such as `gpu=4,xpu=8`, or else the lines that the label's probe prints."""
    if (declared := os.environ.get(DECLARED)) is not None:
        return _declared(declared).get(label, 0)
    if device.probe:
        return _lines(device.probe)
    if label != "gpu":
        return 0
    cards = _lines(("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    named = re.findall(r"[^,\s]+", visible)
    return min(cards, [*named, "-1"].index("-1"))  # CUDA reads no further than an invalid index


def unusable(device: Device, interpreter: Interpreter) -> str | None:
    """Why the project's own software cannot use cards that are there: the last words of `verify`, if it fails."""
    if not device.verify:
        return None
    try:
        done = subprocess.run(
            device.verify,
            cwd=interpreter.project.folder,
            env=interpreter.environment(),
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_VERIFY_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    said = (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2]
    return (said or f"exit {done.returncode}") if done.returncode else None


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
