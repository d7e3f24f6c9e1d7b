"""Counts the instructions in the main loop of each CUDA kernel, from its sm_90 machine code.

It needs no GPU. Counts are not timings: they show whether a loop could keep up with an H100's
memory, not that it does.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import sass

LIBRARY = Path(__file__).parents[1] / "pyutils/libpyutils_cuda.so"
# What an H100's threads can issue in the time that its memory moves a byte: 132 multiprocessors of
# 128 lanes at 1.98 GHz, against the 3.0 TB/s of a copy.
SLOTS_PER_BYTE = 132 * 128 * 1.98e9 / 3.0e12
# The rest is for the work at the ends of a row.
BUDGETED_SHARE = 0.8
# Three blocks of 256 threads on a multiprocessor.
MAX_REGISTERS = 80

# The enumerators of csrc/cuda, as they appear in the kernels' names.
PACKED, MISALIGNED, SCALAR = (f"Access={code}" for code in range(3))
SMOOTHING, SOFTCAP, ANY = (f"Options={code}" for code in range(3))
BF16, FP32 = "BFloat16", "float"
SIZES = {BF16: 2, FP32: 4}


class Loop(NamedTuple):
    title: str
    kernel: str
    moved: int  # bytes read and written for each element
    # The elements in one pass are counted from the global loads or stores of one width.
    access: str
    access_bytes: int
    elements_per_access: float
    budget: int | None = None
    registers: int = MAX_REGISTERS
    # Of a kernel's paths, the one that is meant. The shortest has no options.
    choose: Callable = min
    enters_inner_loops: bool = True
    # Tells the path that is meant from those of other loops in the same kernel.
    recognizes: Callable = bool

    @property
    def allowed(self) -> int:
        return self.budget or round(BUDGETED_SHARE * SLOTS_PER_BYTE * self.moved)


def count_accesses(path: list[sass.Instruction], kind: str, width: int) -> int:
    return sum(step.bytes_moved(kind) == width for step in path)


def loss_loop(
    title: str, name: str, arguments: tuple[str, ...], written: int, **limits: int
) -> Loop:
    """Counts the accesses to the widest operands, and in a backward pass to the gradient."""
    sizes = [SIZES[argument] for argument in arguments if argument in SIZES]
    lanes = 1 if SCALAR in arguments else 16 // max(sizes)
    if written:
        access = ("STG", lanes * written, lanes)
    else:
        access = ("LDG", lanes * max(sizes), lanes / sizes.count(max(sizes)))
    return Loop(title, f"{name}<{', '.join(arguments)}>", sum(sizes) + written, *access, **limits)


def forward(title: str, kernel: str, *arguments: str, **limits: int) -> Loop:
    return loss_loop(title, f"{kernel}_forward_kernel", arguments, 0, **limits)


def backward(title: str, kernel: str, *arguments: str, **limits: int) -> Loop:
    return loss_loop(title, f"{kernel}_backward_kernel", arguments, SIZES[arguments[0]], **limits)


def ema(title: str, averages: int) -> Loop:
    """One kernel has the loops of all dtypes, and each has an inner loop over further averages."""

    def is_of_floats(path: list[sass.Instruction]) -> bool:
        loads, stores = (count_accesses(path, kind, 16) for kind in ("LDG", "STG"))
        converts = ("DFMA", "F2FP", "F2F.F16", "F2F.BF16")
        return loads * averages == stores * (averages + 1) and not any(
            step.opcode.startswith(converts) for step in path
        )

    loop = Loop(title, "ema_kernel", 4 + 8 * averages, "STG", 16, 4 / averages)
    return loop._replace(choose=max, enters_inner_loops=averages > 1, recognizes=is_of_floats)


def distillation(title: str, direction: str, divergence: int, **limits: int) -> Loop:
    """One loop serves all dtypes. Its shortest way with every 16-byte access is that of floats."""

    def packed(ways: list[list[sass.Instruction]], key: Callable) -> list[sass.Instruction]:
        def rank(way: list[sass.Instruction]) -> tuple[int, int]:
            return -count_accesses(way, "LDG", 16) - count_accesses(way, "STG", 16), key(way)

        return min(ways, key=rank)

    def is_meant(path: list[sass.Instruction]) -> bool:
        finds_maximum = sum(step.opcode.startswith("FMNMX") for step in path) >= 16
        return finds_maximum == (direction == "normalisers")

    name, moved = ("backward", 12) if direction == "backward" else ("forward", 8)
    kernel = f"distillation_{name}_kernel<Divergence={divergence}, float>"
    return Loop(title, kernel, moved, "LDG", 16, 2, choose=packed, recognizes=is_meant, **limits)


LOOPS = [
    forward("Forward, bf16", "index", BF16, PACKED, SMOOTHING, budget=8, registers=48),
    forward("Forward, bf16, softcap", "index", BF16, PACKED, SOFTCAP),
    forward("Forward, bf16, other options", "index", BF16, PACKED, ANY),
    forward("Forward, bf16, (N, C, H, W)", "index", BF16, SCALAR, SMOOTHING, budget=20),
    forward("Forward, fp32", "index", FP32, PACKED, ANY),
    backward("Backward, bf16", "index", BF16, PACKED, budget=18),
    backward("Backward, bf16, shifted logits", "index", BF16, MISALIGNED),
    backward("Backward, bf16, (N, C, H, W)", "index", BF16, SCALAR, budget=35),
    backward("Backward, fp32", "index", FP32, PACKED),
    forward("Probabilities, forward, bf16", "probability", BF16, BF16, PACKED),
    forward("Probabilities, forward, bf16 and fp32", "probability", BF16, FP32, PACKED),
    forward("Probabilities, forward, bf16, (N, C, H, W)", "probability", BF16, BF16, SCALAR),
    backward("Probabilities, backward, bf16", "probability", BF16, BF16, PACKED),
    backward("Probabilities, backward, bf16 and fp32", "probability", BF16, FP32, PACKED),
    backward("Probabilities, backward, bf16, (N, C, H, W)", "probability", BF16, BF16, SCALAR),
    forward("Token statistics, forward, bf16", "stats", BF16, PACKED),
    forward("Token statistics, forward, fp32", "stats", FP32, PACKED),
    backward("Token statistics, backward, bf16", "stats", BF16, PACKED),
    backward("Token statistics, backward, bf16, shifted logits", "stats", BF16, MISALIGNED),
    distillation("Distillation, fp32, normalisers", "normalisers", 0),
    distillation("Distillation, fp32, KL", "forward", 0),
    distillation("Distillation, fp32, JSD", "forward", 2),
    distillation("Distillation, fp32, KL, backward", "backward", 0),
    distillation("Distillation, fp32, JSD, backward", "backward", 2),
    ema("EMA, fp32", averages=1),
    ema("EMA, fp32, two averages", averages=2),
    Loop("Padding, 16-byte words", "pad_kernel<uint4>", 32, "STG", 16, 1, choose=max),
]


def count(loop: Loop, kernel: sass.Kernel) -> tuple[float, float]:
    """Instructions for each element, on the path that ``loop`` means and on the longest.

    The main loop is the one that takes the most elements; of several such, the longest.
    """
    candidates = []
    for body in sass.loops(kernel.code):
        inner = [step for nested in sass.loops(body[:-1]) for step in nested]
        avoid = () if loop.enters_inner_loops else inner
        path, longest = (sass.one_pass(body, choose, avoid) for choose in (loop.choose, max))
        elements = count_accesses(path, loop.access, loop.access_bytes) * loop.elements_per_access
        if elements and loop.recognizes(path):
            candidates.append((elements, len(path) / elements, len(longest) / elements))
    if not candidates:
        raise sass.Unreadable(f"{kernel.name} has no loop like that of {loop.title!r}")
    return max(candidates)[1:]


def report(kernels: list[sass.Kernel]) -> tuple[str, list[str]]:
    """A Markdown table, and the titles of the loops that are over a limit."""
    named = {kernel.name: kernel for kernel in kernels}
    rows = [["Main loop", "Count", "Budget", "Share", "Longest", "Registers", "Spills"]]
    rows.append(["---"] + ["---:"] * 6)
    over = []
    for loop in LOOPS:
        if loop.kernel not in named:
            raise sass.Unreadable(f"there is no {loop.kernel}: is the build up to date?")
        kernel = named[loop.kernel]
        usual, longest = count(loop, kernel)
        share = usual / (SLOTS_PER_BYTE * loop.moved)
        counts = [f"{usual:.1f}", loop.allowed, f"{share:.0%}", f"{longest:.1f}"]
        rows.append([loop.title, *map(str, [*counts, kernel.registers, kernel.spilled_bytes])])
        if usual > loop.allowed or kernel.registers > loop.registers or kernel.spilled_bytes:
            over.append(loop.title)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [" | ".join(map(str.ljust, row, widths)) for row in rows]
    return "\n".join(f"| {line} |" for line in lines), over


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "binaries", nargs="*", type=Path, default=[LIBRARY], help="default: the built CUDA library"
    )
    binaries = [path.expanduser() for path in parser.parse_args().binaries]
    for binary in binaries:
        if not binary.is_file():
            sys.exit(f"There is no {binary}. Build it with PYUTILS_CUDA=on.")
    try:
        table, over = report([kernel for path in binaries for kernel in sass.read_kernels(path)])
    except sass.Unreadable as problem:
        sys.exit(f"Cannot count: {problem}")
    print(table)
    print("\nCount: instructions for each element, with no options but those in the title.")
    print("Share: of an H100's issue slots, at the speed of a copy.")
    print("Longest: the count with every option that the kernel supports. Spills are in bytes.")
    if over:
        sys.exit(f"Over budget: {'; '.join(over)}")


if __name__ == "__main__":
    main()
