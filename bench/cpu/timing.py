"""Timing rivals in turns, so that each meets the same load on the machine."""

import statistics
import time


def in_turns(calls, seconds=1.0, turn=0.01, clock=time.perf_counter, summary=statistics.median):
    """Each call's time in ms: the `summary` of its turns, each that of a run of warm calls."""
    turns = {name: [] for name in calls}
    for call in calls.values():
        call()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, turns.values())) < 3:
        for name, call in calls.items():
            times, end = [], time.perf_counter() + turn
            while not times or time.perf_counter() < end:
                start = clock()
                call()
                times.append(clock() - start)
            turns[name].append(summary(times))
    return {name: 1e3 * summary(times) for name, times in turns.items()}
