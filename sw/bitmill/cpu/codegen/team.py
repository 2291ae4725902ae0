"""How several threads share one run of a program, with atomics and no library.

Every thread walks through the kernels in order. A kernel is cut into a few parts for each thread.
A thread takes its own parts first, which keeps its data in its cache, and then those that others
have not begun. It moves on when all are finished. So a thread that comes late, or never, only
leaves more for the rest.
"""

from bitmill.cpu.codegen.memory import ALIGNMENT
from bitmill.cpu.codegen.shared_loops import WHOLE

_PARTS_EACH = 4
_SPINS_BEFORE_YIELDING = 50_000


def block_bytes(threads: int) -> int:
    """Return the size of the block that the threads share, which must hold zeros when they start.

    Its first cache line has the run's status. Each thread's has two counts, over the whole run: of
    its own parts that have been begun, and of the parts that it has finished.
    """
    return (1 + threads) * ALIGNMENT


PARTS_RUN = 12
"""The offset in `MEMBER` of the parts that the thread has taken of the present kernel."""
MEMBER = "{i32, i32, i32, i32, i32, i32, ptr, ptr}"
"""A thread's own state: the start and end of its part, the kernels that it has left behind, the
parts that it ran of this one, its number, the team's size, the team's block, and a function that
yields the processor, or null."""

NEXT_PART = f"""\
define internal i32 @next_part(ptr %start_at) #0 {{
  %end_at = getelementptr {MEMBER}, ptr %start_at, i32 0, i32 1
  %kernels_at = getelementptr {MEMBER}, ptr %start_at, i32 0, i32 2
  %ran_at = getelementptr {MEMBER}, ptr %start_at, i32 0, i32 3
  %own_at = getelementptr {MEMBER}, ptr %start_at, i32 0, i32 4
  %threads_at = getelementptr {MEMBER}, ptr %start_at, i32 0, i32 5
  %team_at = getelementptr {MEMBER}, ptr %start_at, i32 0, i32 6
  %yield_at = getelementptr {MEMBER}, ptr %start_at, i32 0, i32 7
  %ran = load i32, ptr %ran_at
  %threads = load i32, ptr %threads_at
  %single = icmp eq i32 %threads, 1
  br i1 %single, label %alone, label %together
alone:
  %first = xor i32 %ran, 1
  store i32 %first, ptr %ran_at
  ret i32 %first
together:
  %team = load ptr, ptr %team_at
  %own = load i32, ptr %own_at
  %kernels = load i32, ptr %kernels_at
  %earlier = mul i32 %kernels, {_PARTS_EACH}
  %parts = mul i32 %threads, {_PARTS_EACH}
  br label %visit
visit:
  %owner = phi i32 [%own, %together], [%neighbour, %exhausted]
  %line = add i32 %owner, 1
  %counter = getelementptr [{ALIGNMENT} x i8], ptr %team, i32 %line
  br label %look
look:
  %claimed = load atomic i32, ptr %counter monotonic, align 4
  %index = sub i32 %claimed, %earlier
  %open = icmp slt i32 %index, {_PARTS_EACH}
  br i1 %open, label %claim, label %exhausted
claim:
  %more = add i32 %claimed, 1
  %swap = cmpxchg ptr %counter, i32 %claimed, i32 %more monotonic monotonic
  %won = extractvalue {{i32, i1}} %swap, 1
  br i1 %won, label %take, label %look
take:
  ; ARMv7 divides floats, but would call a library to divide integers.
  %divisor = sitofp i32 %parts to float
  %quotient = fdiv float {WHOLE}.0, %divisor
  %floor = fptosi float %quotient to i32
  %size = add i32 %floor, 1
  %before = mul i32 %owner, {_PARTS_EACH}
  %part = add i32 %before, %index
  %start = mul i32 %part, %size
  %end = add i32 %start, %size
  store i32 %start, ptr %start_at
  store i32 %end, ptr %end_at
  %counted = add i32 %ran, 1
  store i32 %counted, ptr %ran_at
  ret i32 1
exhausted:
  %after = add i32 %owner, 1
  %wraps = icmp eq i32 %after, %threads
  %neighbour = select i1 %wraps, i32 0, i32 %after
  %round = icmp eq i32 %neighbour, %own
  br i1 %round, label %report, label %visit
report:
  %own_line = add i32 %own, 1
  %own_count = getelementptr [{ALIGNMENT} x i8], ptr %team, i32 %own_line, i32 4
  %so_far = load atomic i32, ptr %own_count monotonic, align 4
  %now = add i32 %so_far, %ran
  store atomic i32 %now, ptr %own_count release, align 4
  %passed = add i32 %kernels, 1
  %due = mul i32 %passed, %parts
  %yield = load ptr, ptr %yield_at
  %can_yield = icmp ne ptr %yield, null
  br label %wait
wait:
  %spins = phi i32 [0, %report], [%spun, %spin], [%spins, %rest]
  br label %tally
tally:
  %other = phi i32 [0, %wait], [%other_line, %tally]
  %wanted = phi i32 [%due, %wait], [%missing, %tally]
  %other_line = add i32 %other, 1
  %other_count = getelementptr [{ALIGNMENT} x i8], ptr %team, i32 %other_line, i32 4
  %finished = load atomic i32, ptr %other_count acquire, align 4
  %missing = sub i32 %wanted, %finished
  %last = icmp eq i32 %other_line, %threads
  br i1 %last, label %decide, label %tally
decide:
  %busy = icmp sgt i32 %missing, 0
  br i1 %busy, label %spin, label %leave
spin:
  %spun = add i32 %spins, 1
  %long = icmp ugt i32 %spun, {_SPINS_BEFORE_YIELDING}
  %rests = and i1 %long, %can_yield
  br i1 %rests, label %rest, label %wait
rest:
  %ignored = call i32 %yield()
  br label %wait
leave:
  store i32 %passed, ptr %kernels_at
  store i32 0, ptr %ran_at
  ret i32 0
}}"""
"""Gives the thread a part of the present kernel and returns 1, or returns 0 once all are done."""
