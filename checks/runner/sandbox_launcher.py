"""Makes the file system read-only for this process, except for one folder, and then executes a command. Linux only.

Usage: sandbox_launcher.py MECHANISMS FOLDER SHARED_MEMORY COMMAND...

MECHANISMS is `mounts`, `landlock`, or both with a comma between them. A further `,isolated` also denies the network and
signals. SHARED_MEMORY is the folder for POSIX shared memory, or empty. If a mechanism cannot be applied, the command
does not run. Child processes inherit the restrictions, and no mechanism needs root. This script starts before each
sandboxed run, so it imports only the standard library.

Python has no wrappers for these system calls. See mount_setattr(2), user_namespaces(7), landlock(7) and seccomp(2).
"""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

# These system calls have the same numbers on x86, Arm, RISC-V, PowerPC and s390.
SYS_PIDFD_SEND_SIGNAL = 424
SYS_IO_URING_SETUP = 425
SYS_MOUNT_SETATTR = 442
SYS_LANDLOCK_CREATE_RULESET = 444
SYS_LANDLOCK_ADD_RULE = 445
SYS_LANDLOCK_RESTRICT_SELF = 446
# These do not. Each machine has its AUDIT_ARCH value, and the numbers of `socket` and `kill`.
ARCH_SOCKET_AND_KILL = {
    "x86_64": (0xC000003E, 41, 62),
    "aarch64": (0xC00000B7, 198, 129),
    "riscv64": (0xC00000F3, 198, 129),
}

# These constants have the names that Linux's headers give them.
CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
AT_FDCWD = -100
AT_RECURSIVE = 0x8000
MOUNT_ATTR_RDONLY = 1
PR_SET_NO_NEW_PRIVS = 38
LANDLOCK_CREATE_RULESET_VERSION = 1
LANDLOCK_RULE_PATH_BENEATH = 1
LANDLOCK_SCOPE_SIGNAL = 2
LANDLOCK_ACCESS_FS_WRITE_FILE = 1 << 1
AF_INET = 2
AF_INET6 = 10
SOCK_DGRAM = 2
SIOCSIFFLAGS = 0x8914
IFF_UP = 1
PR_SET_SECCOMP = 22
SECCOMP_MODE_FILTER = 2
SECCOMP_RET_ALLOW = 0x7FFF0000
SECCOMP_RET_ERRNO = 0x50000
BPF_LD_W_ABS = 0x20
BPF_JMP_JEQ = 0x15
BPF_RET = 0x06

# Bits 4 to 14 are the rights to remove, create, link, rename and truncate files and folders.
LANDLOCK_ALL_WRITE_ACCESS = LANDLOCK_ACCESS_FS_WRITE_FILE | sum(1 << bit for bit in range(4, 15))
LANDLOCK_ABI_WITH_TRUNCATE = 3  # Linux 6.2
LANDLOCK_ABI_WITH_SIGNAL_SCOPE = 6  # Linux 6.12
DEVICE_FOLDERS = ("pts", "dri", "accel", "infiniband", "nvidia-caps")  # in /dev

libc = ctypes.CDLL(None, use_errno=True)


def raise_on_error(result: int) -> int:
    """Return the result of a C library call, or raise its `errno` as an OSError."""
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result


def syscall(number: int, *args: int | bytes | None) -> int:
    c_args = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    return raise_on_error(libc.syscall(ctypes.c_long(number), *c_args))


def mount(source: str, target: str, filesystem_type: bytes | None, flags: int) -> None:
    raise_on_error(libc.mount(os.fsencode(source), os.fsencode(target), filesystem_type, ctypes.c_ulong(flags), None))


def mount_setattr(path: str, flags: int = 0, attr_set: int = 0, attr_clear: int = 0) -> None:
    mount_attr = struct.pack("=4Q", attr_set, attr_clear, 0, 0)  # the last two fields are propagation and userns_fd
    syscall(SYS_MOUNT_SETATTR, AT_FDCWD, os.fsencode(path), flags, mount_attr, len(mount_attr))


def restrict_with_mounts(writable: str, shared_memory: str) -> None:
    """Enter a mount namespace in which every other mount is read-only. Unlike Landlock, this also covers `chmod`."""
    enter_mount_namespace()
    mount("none", "/", None, MS_REC | MS_PRIVATE)  # so that no later change reaches the machine's own mounts
    mount(writable, writable, None, MS_BIND)  # only a mount of its own can have its own attributes
    mount_setattr("/", flags=AT_RECURSIVE, attr_set=MOUNT_ATTR_RDONLY)
    mount_setattr(writable, attr_clear=MOUNT_ATTR_RDONLY)
    if shared_memory:
        mount("tmpfs", shared_memory, b"tmpfs", 0)
    os.chdir(Path.cwd())  # the current folder still refers to the mount that is now read-only


def enter_mount_namespace() -> None:
    if libc.unshare(CLONE_NEWNS) == 0:
        return
    # Anyone but root needs a user namespace too. The process keeps its user and group IDs in it.
    user_id = os.geteuid()
    group_id = os.getegid()
    raise_on_error(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
    Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")


def restrict_with_landlock(writable: str, shared_memory: str) -> None:
    """Deny writes elsewhere, except to character devices. Newer kernels also deny signals to outside processes."""
    abi_version = syscall(SYS_LANDLOCK_CREATE_RULESET, None, 0, LANDLOCK_CREATE_RULESET_VERSION)
    if abi_version < LANDLOCK_ABI_WITH_TRUNCATE:
        raise OSError("Landlock before Linux 6.2 cannot keep files from being truncated")
    scopes = LANDLOCK_SCOPE_SIGNAL if abi_version >= LANDLOCK_ABI_WITH_SIGNAL_SCOPE else 0
    ruleset_attr = struct.pack("=3Q", LANDLOCK_ALL_WRITE_ACCESS, 0, scopes)  # the zero leaves the network unrestricted
    ruleset = syscall(SYS_LANDLOCK_CREATE_RULESET, ruleset_attr, len(ruleset_attr), 0)

    for device in character_devices():
        allow_access(ruleset, str(device), LANDLOCK_ACCESS_FS_WRITE_FILE)
    allow_access(ruleset, writable, LANDLOCK_ALL_WRITE_ACCESS)
    if shared_memory:
        allow_access(ruleset, shared_memory, LANDLOCK_ALL_WRITE_ACCESS)

    forbid_new_privileges()
    syscall(SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0)


def forbid_new_privileges() -> None:
    """Landlock and seccomp require a promise that the process will not gain privileges from a setuid program."""
    raise_on_error(libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def isolate() -> None:
    """Deny `kill`, and every socket that could lead to another process, such as that of a local database.

    Where the process may have a network namespace of its own, it keeps the loopback interface of that namespace.
    """
    allowed_families = []
    if libc.unshare(CLONE_NEWNET) == 0:
        descriptor = raise_on_error(libc.socket(AF_INET, SOCK_DGRAM, 0))
        fcntl.ioctl(descriptor, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        os.close(descriptor)
        allowed_families = [AF_INET, AF_INET6]
    instructions = seccomp_filter(allowed_families)
    buffer = ctypes.create_string_buffer(b"".join(instructions))
    sock_fprog = struct.pack("HP", len(instructions), ctypes.addressof(buffer))
    forbid_new_privileges()
    raise_on_error(libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), sock_fprog))


def seccomp_filter(allowed_families: list[int]) -> list[bytes]:
    """Return a BPF program. It reads the call's number at offset 0, its architecture at 4, and its argument at 16."""

    def instruction(opcode: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", opcode, skip_if_true, skip_if_false, operand)

    architecture, sys_socket, sys_kill = ARCH_SOCKET_AND_KILL[os.uname().machine]
    allow = instruction(BPF_RET, SECCOMP_RET_ALLOW)
    deny = instruction(BPF_RET, SECCOMP_RET_ERRNO | errno.EPERM)
    program = [instruction(BPF_LD_W_ABS, 4), instruction(BPF_JMP_JEQ, architecture, skip_if_true=1), deny]
    program.append(instruction(BPF_LD_W_ABS, 0))
    for number in (sys_kill, SYS_PIDFD_SEND_SIGNAL, SYS_IO_URING_SETUP):  # io_uring can open sockets too
        program += [instruction(BPF_JMP_JEQ, number, skip_if_false=1), deny]
    program += [instruction(BPF_JMP_JEQ, sys_socket, skip_if_true=1), allow, instruction(BPF_LD_W_ABS, 16)]
    for family in allowed_families:
        program += [instruction(BPF_JMP_JEQ, family, skip_if_false=1), allow]
    return [*program, deny]


def allow_access(ruleset: int, path: str, access: int) -> None:
    """Add a Landlock rule that grants `access` to `path` and to everything beneath it."""
    descriptor = os.open(path, os.O_PATH)
    path_beneath_attr = struct.pack("=Qi", access, descriptor)
    syscall(SYS_LANDLOCK_ADD_RULE, ruleset, LANDLOCK_RULE_PATH_BENEATH, path_beneath_attr, 0)
    os.close(descriptor)


def character_devices() -> Iterator[Path]:
    """Yield /dev/null, terminals, GPUs and the like, which tests open for writing. Disks are block devices."""
    for path in Path("/dev").iterdir():
        if path.name in DEVICE_FOLDERS or (not path.is_symlink() and path.is_char_device()):
            yield path


def main() -> None:
    mechanisms, writable, shared_memory, *command = sys.argv[1:]
    restrict_by_name = {"mounts": restrict_with_mounts, "landlock": restrict_with_landlock}
    for name in mechanisms.split(","):
        if name == "isolated":
            isolate()
        else:
            restrict_by_name[name](writable, shared_memory)
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
