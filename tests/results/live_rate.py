"""Finds the highest rate at which the agent reads every packet that tcpreplay sends over veth."""

import re
import shutil
import subprocess

from attrs import frozen

from tests.results.sources import MissingInputError
from tests.runtime.agent.test_live import create_namespace

# The default ring holds about 230,000 small packets, so a shorter trial would hide a slow agent.
TRIAL_SECONDS = 10
MAX_TRIAL_COUNT, TOLERANCE = 8, 0.05


@frozen
class Trial:
    packets_per_second: float  # as tcpreplay measured it
    megabits_per_second: float
    lost_count: int  # of packets that were sent, and that the agent did not count as read
    is_top_speed: bool  # tcpreplay could send no faster, so the agent's limit may be higher


def find_lossless_rate(edge_command, capture, *options, trial_seconds=TRIAL_SECONDS):
    """Return the fastest trial with no loss, by bisection, or None if every trial lost packets.

    `edge_command` is the command up to its input, such as `["sh", build / "run.sh", "edge"]`.
    `capture` has Ethernet frames. It is loaded into memory and repeated with changed addresses.
    """
    if not shutil.which("tcpreplay"):
        raise MissingInputError("the live rate needs tcpreplay")
    with create_namespace(has_user_namespace=True) as prefix:
        command = [*prefix, *edge_command, "near", *map(str, options)]
        best_trial, low_rate, high_rate = None, 0, None
        for _ in range(MAX_TRIAL_COUNT):
            rate = high_rate and (low_rate + high_rate) / 2
            trial = _run_trial(command, prefix, capture, rate, trial_seconds)
            if trial.lost_count:
                high_rate = rate or trial.packets_per_second
            else:
                best_trial, low_rate = trial, rate
            if high_rate is None or low_rate > (1 - TOLERANCE) * high_rate:
                break
    return best_trial


def _run_trial(agent_command, prefix, capture, packets_per_second, seconds):
    """Replay `capture` at `packets_per_second`, or at top speed if that is None."""
    speed = f"--pps={packets_per_second:.0f}" if packets_per_second else "--topspeed"
    options = "--preload-pcap", "--unique-ip", "--loop=0", f"--duration={seconds}", speed
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(agent_command, **pipes) as agent:
        try:
            assert any("capturing on" in line for line in agent.stderr), "the agent did not start"
            command = [*prefix, "tcpreplay", "--intf1=far", *options, capture]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        finally:
            agent.terminate()
        summary = agent.stderr.readlines()[-1]
    sent_count = int(re.search(r"Successful packets:\s+(\d+)", report)[1])
    read_count = int(re.search(r"\. ([\d,]+) packets", summary)[1].replace(",", ""))
    megabits, rate = map(float, re.search(r"([\d.]+) Mbps, ([\d.]+) pps", report).groups())
    return Trial(rate, megabits, sent_count - read_count, packets_per_second is None)
