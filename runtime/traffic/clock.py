"""Converts timestamps to elapsed time, which is unaffected by clock steps and wraparound.

The firmware's clock.c implements the same rules.
"""

import numpy as np

from tcc.runtime.traffic.frames import JITTER_NS, Integers, Records
from tcc.runtime.traffic.jit import select_kernel

MAX_ELAPSED_NS = 1 << 61

_STATE = np.dtype(
    [
        ("timestamp_ns", np.int64),  # the highest since the latest step
        ("elapsed_ns", np.int64),  # at that timestamp
        ("step_timestamp_ns", np.int64),  # the same two, just before the latest step
        ("step_elapsed_ns", np.int64),
    ]
)


class Clock:
    """Converts timestamps to elapsed time across clock steps.

    A backward step over `jitter_ns` counts as 0, and a forward step as at most `max_step_ns`.
    """

    def __init__(self, max_step_ns: int, jitter_ns: int = JITTER_NS) -> None:
        self._jitter_ns, self._idle_ns = jitter_ns, 0
        self._state, self._max_step_ns = np.zeros(1, _STATE), min(max_step_ns, MAX_ELAPSED_NS)

    def convert_timestamps(self, timestamps_ns: Integers) -> Integers:
        """Return the elapsed time at each timestamp, which decreases only for a late packet."""
        times_ns, previous_ns = timestamps_ns.copy(), int(self._state["timestamp_ns"][0])
        select_kernel(_convert_timestamps, len(times_ns))(
            self._state, self._max_step_ns, self._jitter_ns, times_ns
        )
        # After a backward step during an idle period, resume from the time that had elapsed.
        if len(times_ns):
            lag_ns, self._idle_ns = self._idle_ns - int(times_ns[0]), 0
            has_stepped_back = int(timestamps_ns[0]) - previous_ns < -self._jitter_ns
            if lag_ns > (0 if has_stepped_back else self._jitter_ns):
                times_ns += lag_ns
                self._state["elapsed_ns"] += lag_ns
                self._state["step_elapsed_ns"] += lag_ns
        return times_ns

    def convert_idle_timestamp(self, timestamp_ns: int) -> int:
        """Return the elapsed time at `timestamp_ns`, an estimate made while no packet arrives."""
        state = self._state[0]
        step_ns = min(max(timestamp_ns - int(state["timestamp_ns"]), 0), self._max_step_ns)
        self._idle_ns = min(int(state["elapsed_ns"]) + step_ns, MAX_ELAPSED_NS)
        return self._idle_ns


def _convert_timestamps(
    states: Records, max_step_ns: int, jitter_ns: int, times_ns: Integers
) -> None:
    state = states[0]
    previous_ns, elapsed_ns = state.timestamp_ns, state.elapsed_ns
    return_ns = state.step_timestamp_ns - jitter_ns
    for index in range(len(times_ns)):
        timestamp_ns = times_ns[index]
        step_ns = timestamp_ns - previous_ns
        if step_ns < 0:
            if step_ns >= -jitter_ns:
                times_ns[index] = elapsed_ns + step_ns
                continue
            state.step_timestamp_ns, state.step_elapsed_ns = previous_ns, elapsed_ns
            return_ns, step_ns = previous_ns - jitter_ns, 0
        elif previous_ns < return_ns <= timestamp_ns:
            # Back on the earlier timeline, as when two interfaces with different clocks alternate.
            step_ns = timestamp_ns - state.step_timestamp_ns
            step_ns = max(step_ns - (elapsed_ns - state.step_elapsed_ns), 0)
        elapsed_ns += step_ns if step_ns < max_step_ns else max_step_ns
        if elapsed_ns > MAX_ELAPSED_NS:
            elapsed_ns = MAX_ELAPSED_NS
        previous_ns, times_ns[index] = timestamp_ns, elapsed_ns
    state.timestamp_ns, state.elapsed_ns = previous_ns, elapsed_ns
