"""Counts this machine's accelerator cards, such as GPUs, and checks that the project's software can use them.

A *label* is the policy's name for a kind of accelerator, such as `gpu`. Its `[hardware.LABEL]` table is a `Device`.
"""

import os
import re
import subprocess

from checks.core.errors import CannotCheck
from checks.core.policy import Device
from checks.python.interpreter import Interpreter

_HARDWARE_VARIABLE = "CHECKS_HARDWARE"
# One entry of that variable: `gpu=4`, `gpu:4`, or `gpu` for a single card
_HARDWARE_ENTRY = re.compile(r"\s*(?P<label>[\w.+-]+)\s*(?:[=:]\s*(?P<count>\d{1,6})\s*)?")
_NVIDIA_PROBE = ("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")
_PROBE_TIMEOUT_SECONDS = 30
_VERIFY_TIMEOUT_SECONDS = 300  # importing a framework from a cold disk is slow


def count_cards(label: str, device: Device) -> int:
    """Return the number of cards from `CHECKS_HARDWARE` if it is set, else from the `probe` command, else NVIDIA's."""
    declaration = os.environ.get(_HARDWARE_VARIABLE)
    if declaration is not None:
        return _parse_declaration(declaration).get(label, 0)
    if device.probe:
        return _count_with_probe(device.probe)
    if label == "gpu":
        return _count_visible_nvidia_cards()
    return 0


def verification_error(device: Device, interpreter: Interpreter) -> str | None:
    """Run the device's `verify` command, if it has one. If the command fails, return the last line that it printed."""
    if not device.verify:
        return None
    try:
        completed = subprocess.run(
            device.verify,
            cwd=interpreter.project.folder,
            env=interpreter.environment(),
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_VERIFY_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if completed.returncode == 0:
        return None
    output = (completed.stderr or completed.stdout).decode(errors="replace")
    last_line = output.strip().rpartition("\n")[2]
    return last_line or f"exit {completed.returncode}"


def _parse_declaration(declaration: str) -> dict[str, int]:
    """Return the number of cards for each label in a text such as `gpu=4,xpu=8`."""
    cards = {}
    for entry in declaration.split(","):
        if not entry.strip():
            continue
        match = _HARDWARE_ENTRY.fullmatch(entry)
        if not match:
            raise CannotCheck(
                f"The environment variable {_HARDWARE_VARIABLE} has the invalid entry `{entry}`.",
                "List each kind of hardware with its number of cards, such as `gpu=4,xpu=8`.",
            )
        cards[match["label"].lower()] = int(match["count"] or 1)
    return cards


def _count_visible_nvidia_cards() -> int:
    installed = _count_with_probe(_NVIDIA_PROBE)
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return installed
    device_ids = visible_devices.replace(",", " ").split()
    if "-1" in device_ids:  # CUDA ignores everything from an invalid index on
        device_ids = device_ids[: device_ids.index("-1")]
    return min(installed, len(device_ids))


def _count_with_probe(command: tuple[str, ...]) -> int:
    """Run a command that prints one line for each card. If it is missing, fails or hangs, there is no usable card."""
    try:
        completed = subprocess.run(
            command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_PROBE_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    if completed.returncode != 0:
        return 0
    return len([line for line in completed.stdout.splitlines() if line.strip()])
