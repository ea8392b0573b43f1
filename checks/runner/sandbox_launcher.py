"""Makes the file system read-only for this process, except for one folder, and then executes a command. Linux only.

Usage: sandbox_launcher.py MECHANISMS FOLDER SHARED_MEMORY COMMAND...

MECHANISMS is `mounts`, `landlock` or both with a comma. SHARED_MEMORY is the folder for POSIX shared memory, or
empty. If a mechanism cannot be applied, the command does not run. Child processes inherit the restrictions, and
neither mechanism needs root. This script starts before each experiment, so it imports only the standard library.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

# These system calls have the same numbers on x86, Arm, RISC-V, PowerPC and s390.
SYS_MOUNT_SETATTR = 442
SYS_LANDLOCK_CREATE_RULESET, SYS_LANDLOCK_ADD_RULE, SYS_LANDLOCK_RESTRICT_SELF = 444, 445, 446

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = -100, 0x8000, 1
PR_SET_NO_NEW_PRIVS = 38

LANDLOCK_CREATE_RULESET_VERSION, LANDLOCK_RULE_PATH_BENEATH, LANDLOCK_SCOPE_SIGNAL = 1, 1, 2
ACCESS_WRITE_FILE = 1 << 1
ACCESS_ALL_WRITES = ACCESS_WRITE_FILE | sum(1 << bit for bit in range(4, 15))  # remove, make, refer and truncate
ABI_WITH_TRUNCATE, ABI_WITH_SIGNAL_SCOPE = 3, 6
DEVICE_FOLDERS = ("pts", "dri", "accel", "infiniband", "nvidia-caps")

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def syscall(number: int, *args: int | bytes | None) -> int:
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in (number, *args)]
    return checked(libc.syscall(*words))


def mount(source: str, target: str, kind: bytes | None, flags: int) -> None:
    checked(libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None))


def change_mount(path: str, flags: int, set_attributes: int, clear_attributes: int) -> None:
    attributes = struct.pack("=4Q", set_attributes, clear_attributes, 0, 0)
    syscall(SYS_MOUNT_SETATTR, AT_FDCWD, os.fsencode(path), flags, attributes, len(attributes))


def restrict_with_mounts(writable: str, shared_memory: str) -> None:
    """Enters a mount namespace in which every mount is read-only. Unlike Landlock, this also covers `chmod`."""
    if libc.unshare(CLONE_NEWNS) < 0:  # only root can do that without a user namespace
        user, group = os.geteuid(), os.getegid()
        checked(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    mount("none", "/", None, MS_REC | MS_PRIVATE)  # so that no later step reaches the machine's own mounts
    mount(writable, writable, None, MS_BIND)
    change_mount("/", AT_RECURSIVE, MOUNT_ATTR_RDONLY, 0)
    change_mount(writable, 0, 0, MOUNT_ATTR_RDONLY)
    if shared_memory:
        mount("tmpfs", shared_memory, b"tmpfs", 0)
    os.chdir(Path.cwd())  # the current folder still refers to the mount that is now read-only


def restrict_with_landlock(writable: str, shared_memory: str) -> None:
    abi = syscall(SYS_LANDLOCK_CREATE_RULESET, None, 0, LANDLOCK_CREATE_RULESET_VERSION)
    if abi < ABI_WITH_TRUNCATE:
        raise OSError("Landlock before Linux 6.2 cannot keep files from being truncated")
    scopes = LANDLOCK_SCOPE_SIGNAL if abi >= ABI_WITH_SIGNAL_SCOPE else 0
    attributes = struct.pack("=3Q", ACCESS_ALL_WRITES, 0, scopes)
    ruleset = syscall(SYS_LANDLOCK_CREATE_RULESET, attributes, len(attributes), 0)
    rules = dict.fromkeys(map(str, character_devices()), ACCESS_WRITE_FILE)
    rules |= dict.fromkeys(filter(None, [writable, shared_memory]), ACCESS_ALL_WRITES)
    for path, access in rules.items():
        descriptor = os.open(path, os.O_PATH)
        syscall(SYS_LANDLOCK_ADD_RULE, ruleset, LANDLOCK_RULE_PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
        os.close(descriptor)
    checked(libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    syscall(SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def character_devices() -> Iterator[Path]:
    """Yields /dev/null, terminals, GPUs and the like, which tests open for writing. Disks are block devices."""
    for path in Path("/dev").iterdir():
        if path.name in DEVICE_FOLDERS or (not path.is_symlink() and path.is_char_device()):
            yield path


if __name__ == "__main__":
    mechanisms, folder, shared_memory, *command = sys.argv[1:]
    for name in mechanisms.split(","):
        {"mounts": restrict_with_mounts, "landlock": restrict_with_landlock}[name](folder, shared_memory)
    os.execv(command[0], command)
