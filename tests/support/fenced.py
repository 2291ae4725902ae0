"""Running generated code on every instruction set, on noise and between unreadable pages.

Many programs are linked into one C harness, which runs natively or under qemu-user. A stray access
ends it. Each convolution takes a kernel that is drawn at random, whatever the cost estimate says.
"""

import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from unittest.mock import patch

import numpy as np

from bitmill import Model, golden
from bitmill.cpu import lowering
from bitmill.cpu.codegen import memory, program
from bitmill.cpu.codegen.isa import INSTRUCTION_SETS
from bitmill.cpu.kernels import choice, planes
from bitmill.cpu.runtime import native
from support import devices

PAGE = 4096
TARGETS = {
    "avx512": "x86_64-linux-avx512",
    "avx2-vnni": "x86_64-linux",
    "avx2": "x86_64-linux",
    "portable": "x86_64-linux-portable",
    "neon-dotprod": "aarch64-linux-dotprod",
    "neon": "aarch64-linux",
    "neon-armv7": "armv7-linux",
}
"""An export target with each instruction set's triple and emulator."""

HARNESS = """
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include "programs.h"

static size_t number(void) {
    uint32_t value;
    if (fread(&value, 4, 1, stdin) != 1) exit(2);
    return value;
}

/* Noise, with the pieces that stdin gives and with its unreadable pages. */
static char *region(void) {
    static uint32_t state;
    size_t size = number();
    char *start = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t k = 0; k < size / 4; k++) {
        state = state * 1664525 + 1013904223;
        ((uint32_t *)start)[k] = state ^ state >> 15;
    }
    for (size_t pieces = number(); pieces--;) {
        size_t at = number(), length = number();
        if (fread(start + at, 1, length, stdin) != length) exit(2);
    }
    for (size_t fences = number(); fences--;)
        if (mprotect(start + number(), 4096, PROT_NONE)) exit(3);
    return start;
}

static char *constants, *arena, *team, *a[ARGUMENTS];
static size_t k, passes, threads;

static void *work(void *thread) {
    int own = (size_t)thread;
    if (programs[k](constants, arena, passes, team, own, threads, sched_yield, OPERANDS)) exit(4);
    return 0;
}

int main(void) {
    for (k = 0; k < sizeof programs / sizeof *programs; k++) {
        constants = region(), arena = region(), team = calloc(1, 4096);
        passes = number(), threads = number();
        char *given = region();
        size_t count = number(), sizes[ARGUMENTS];
        for (size_t n = 0; n < count; n++) a[n] = given + number(), sizes[n] = number();
        pthread_t helpers[8];
        for (size_t n = 1; n < threads; n++) pthread_create(helpers + n, 0, work, (void *)n);
        work(0);
        for (size_t n = 1; n < threads; n++) pthread_join(helpers[n], 0);
        for (size_t n = 1; n < count; n++) fwrite(a[n], 1, sizes[n], stdout);
        fflush(stdout);
    }
    return 0;
}
"""


@dataclass
class Trial:
    """A model and its inputs. `seed` draws its kernels, unless `kernel` is set, and its memory."""

    model: Model
    x: np.ndarray
    seed: int
    kernel: type | None = None

    @cached_property
    def expected(self):
        outputs = golden.Engine(self.model)(self.x)
        return outputs if isinstance(outputs, tuple) else (outputs,)


def _numbers(*numbers):
    return np.array(numbers, np.uint32).tobytes()


class _Region:
    """Room for each size between two unreadable pages, against the one before it or after it."""

    def __init__(self, sizes, at_end, contents=()):
        fences = np.cumsum([0, *(memory.round_up(size, PAGE) + PAGE for size in sizes)]).tolist()
        starts = [fence + PAGE for fence in fences[:-1]]
        ends = [fence - size for fence, size in zip(fences[1:], sizes, strict=True)]
        self.size = fences[-1]
        self.offsets = ends if at_end else starts
        pieces = [
            _numbers(offset, content.nbytes) + content.tobytes()
            for offset, content in zip(self.offsets, contents, strict=False)
        ]
        head, tail = _numbers(fences[-1] + PAGE, len(pieces)), _numbers(len(fences), *fences)
        self.message = b"".join([head, *pieces, tail])


def _generate(trial, isa):
    """The trial's program, and what the harness reads to run it."""
    rng, regions, place = np.random.default_rng(trial.seed), {}, memory.place
    at_end, shares_memory = rng.random() < 0.7, rng.random() < 0.3
    threads, placed = int(rng.choice([1, 1, 2, 3, 7])), []
    samples = len(trial.x) if rng.random() < 0.25 else 1

    def choose(*layer):
        kernels = list(choice.cycles(*layer))
        return trial.kernel if trial.kernel in kernels else kernels[rng.integers(len(kernels))]

    def place_apart(uses):
        """It is called for the arena, and then for each thread's own memory, which follows it."""
        if shares_memory:
            offsets, size = place(uses)
            placed.append([size])
            region = _Region([size], at_end)
            return {b: at + region.offsets[0] for b, at in offsets.items()}, region.size
        buffers = list(dict.fromkeys(buffer for used in uses for buffer in used))
        placed.append([buffer.size for buffer in buffers])
        region = _Region(placed[-1], at_end)
        return dict(zip(buffers, region.offsets, strict=True)), region.size

    def gather_apart(buffers):
        buffers = list(dict.fromkeys(buffers))
        contents = [buffer.content for buffer in buffers]
        regions["constants"] = _Region([buffer.size for buffer in buffers], at_end, contents)
        return dict(zip(buffers, regions["constants"].offsets, strict=True)), None

    with ExitStack() as stack:
        stack.enter_context(patch.object(planes, "_FEW_WORDS", rng.choice([0, 1 << 30])))
        stack.enter_context(patch.object(choice, "choose", choose))
        stack.enter_context(patch.object(memory, "place", place_apart))
        stack.enter_context(patch.object(program, "_gather", gather_apart))
        made = lowering.generate(trial.model, isa, trial.model.outputs, samples=samples)
    sizes = [array.nbytes for array in (trial.x, *trial.expected)]
    given = _Region(sizes, at_end, [trial.x])
    places = np.column_stack([given.offsets, sizes]).ravel()
    arena = _Region(placed[0] + placed[1] * threads, at_end)
    call = (
        _numbers(len(trial.x) // samples, threads) + given.message + _numbers(len(sizes), *places)
    )
    return made, regions["constants"].message + arena.message + call


def failures(trials, instruction_set, folder):
    """A line for each trial that differs from golden, and for one that stops the harness."""
    isa, target = INSTRUCTION_SETS[instruction_set], TARGETS[instruction_set]
    devices.require(target, isa.name)
    triple, messages, objects = devices.triple(target), [], []
    for k, trial in enumerate(trials):
        made, message = _generate(trial, isa)
        text = made.text.replace(f"@{program.ENTRY}(", f"@alone{k}(")
        text = text.replace(f"@{program.TEAM_ENTRY}(", f"@run{k}(")
        objects.append(folder / f"{k}.o")
        objects[-1].write_bytes(native.compile_module(text, isa, triple))
        messages.append(message)
    count = 1 + max(len(trial.expected) for trial in trials)
    names = ", ".join(f"run{k}" for k in range(len(trials)))
    (folder / "programs.h").write_text(
        f"#define ARGUMENTS {count}\n"
        f"#define OPERANDS {', '.join(f'a[{k}]' for k in range(count))}\n"
        "typedef int program(char *, char *, size_t, char *, int, int, int (*)(void)"
        f"{', char *' * count});\n"
        f"program {names}, *programs[] = {{{names}}};\n"
    )
    (folder / "harness.c").write_text(HARNESS)
    command = devices.build(
        target, folder, folder / "harness.c", "-O1", "-pthread", objects=objects
    )
    done = subprocess.run(command, input=b"".join(messages), capture_output=True, timeout=600)
    found, printed = [], done.stdout
    for trial in trials:
        expected = b"".join(output.tobytes() for output in trial.expected)
        if len(printed) < len(expected):
            return [*found, f"seed {trial.seed} stops on {isa.name}, with status {done.returncode}"]
        if printed[: len(expected)] != expected:
            found.append(f"seed {trial.seed} differs from golden on {isa.name}")
        printed = printed[len(expected) :]
    return found
