"""The sandbox's seccomp filter, which refuses the system calls that namespaces do not confine."""

import errno
import socket
import struct

ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""For each machine, its place in the pairs of numbers below, and its AUDIT_ARCH value."""
REFUSED = {
    # Memory that no process is charged for.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "mq_open": (240, 180),
    # The user's keyrings.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # New namespaces allow new mounts. A filter cannot read clone3's flags, and the C library falls back on clone.
    "unshare": (272, 97),
    "setns": (308, 268),
    "clone3": (435, 435),
    # Large parts of the kernel, of which io_uring could open any socket.
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "ptrace": (101, 117),
}
CLONE, SOCKET, PRLIMIT = (56, 220), (41, 198), (302, 261)
CLONE_NEWUSER, X32_CALLS, AF_NETLINK = 0x10000000, 0x40000000, 16
FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, AF_NETLINK)
"""Those that a network namespace confines. AF_VSOCK, for one, would reach a virtual machine's host."""
LOAD, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
NUMBER, ARCHITECTURE, FIRST_ARGUMENT = 0, 4, 16
Instruction = tuple[int, int, int, int]
"""A BPF instruction: its operation, how many to skip if it holds and if it does not, and its operand."""
ALLOW: Instruction = (RETURN, 0, 0, 0x7FFF0000)
REFUSE: Instruction = (RETURN, 0, 0, 0x00050000 | errno.ENOSYS)


def seccomp_filter(machine: str) -> bytes:
    column, architecture = ARCHITECTURES[machine]
    program = [(LOAD, 0, 0, ARCHITECTURE), (IF_EQUAL, 1, 0, architecture), REFUSE, (LOAD, 0, 0, NUMBER)]
    program += _when(IF_AT_LEAST, X32_CALLS, [REFUSE])
    for numbers in REFUSED.values():
        program += _when(IF_EQUAL, numbers[column], [REFUSE])
    by_argument = {
        CLONE: [*_when(IF_ANY_BIT, CLONE_NEWUSER, [REFUSE]), ALLOW],
        SOCKET: [*(each for family in FAMILIES for each in _when(IF_EQUAL, family, [ALLOW])), REFUSE],
        # Process 1 enforces the limits, and must not be given any.
        PRLIMIT: [*_when(IF_EQUAL, 1, [REFUSE]), ALLOW],
    }
    for numbers, rule in by_argument.items():
        program += _when(IF_EQUAL, numbers[column], [(LOAD, 0, 0, FIRST_ARGUMENT), *rule])
    return b"".join(struct.pack("HBBI", *each) for each in [*program, ALLOW])


def _when(test: int, value: int, then: list[Instruction]) -> list[Instruction]:
    return [(test, 0, len(then), value), *then]
