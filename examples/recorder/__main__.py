"""Records the sample captures from real clients and servers: `python -m tcc.examples.recorder DIR`.

It needs root, and Debian's curl, iproute2, mosquitto, mosquitto-clients, nginx-light,
openssh-server, openssl, postgresql, redis-server and tcpdump. It runs in private namespaces, so it
has no network access, records no real host name, and leaves no process running.
"""

import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random

from tcc.examples.recorder import servers
from tcc.examples.recorder.clients import CLIENTS
from tcc.runtime.traffic.capture import Capture
from tcc.runtime.traffic.frames import ETHERNET
from tcc.runtime.traffic.headers import SERVICE
from tcc.runtime.traffic.packets import dissect_frames

FILES_PER_CLASS = 6
SESSIONS_PER_FILE = 40
MAX_PAYLOAD_BYTES = 784  # per connection: the input length of the published network
_UNSHARE_COMMAND = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child"]
_ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/run",
    "TZ": "UTC",
    "PGPASSWORD": servers.DATABASE_PASSWORD,
}


def main(output_directory: Path) -> None:
    if "RECORDER_ISOLATED" not in os.environ:
        command = [sys.executable, "-m", "tcc.examples.recorder", str(output_directory)]
        os.execvpe("unshare", _UNSHARE_COMMAND + command, _ENVIRONMENT | {"RECORDER_ISOLATED": "1"})
    socket.sethostname("demo")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "scratch", "/run"], check=True)
    os.chdir("/run")
    servers.start_servers()
    # Interleave the classes, so that timestamps do not identify a class.
    for number in range(1, FILES_PER_CLASS + 1):
        for name in CLIENTS:
            path = output_directory / name / f"{name}-{number}.pcap"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_truncate_capture(_record_capture(name, Random(path.name))))
            print(path, file=sys.stderr)


def _record_capture(class_name: str, rng: Random) -> Path:
    path = Path("untruncated.pcap")
    command = f"tcpdump -i lo -Z root -B 65536 -w {path} tcp port {servers.PORTS[class_name]}"
    with subprocess.Popen(command.split(), stderr=subprocess.PIPE) as tcpdump:
        assert tcpdump.stderr is not None
        tcpdump.stderr.readline()  # blocks until tcpdump is listening
        for _ in range(SESSIONS_PER_FILE):
            subprocess.run(CLIENTS[class_name](rng), input=b"", capture_output=True, timeout=60)
        time.sleep(1.5)  # the kernel flushes its packet buffer once per second
        tcpdump.send_signal(signal.SIGTERM)
        tcpdump.communicate()
    return path


def _truncate_capture(path: Path) -> bytes:
    """Return a pcap with only the first `MAX_PAYLOAD_BYTES` of each connection's payload."""
    pcap = bytearray(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 262144, ETHERNET))
    kept_bytes: Counter[int] = Counter()
    for frames in Capture(path):
        packets = dissect_frames(frames, decapsulate=False)
        rows = zip(frames.records, packets.records, packets.endpoints, strict=True)
        for frame, packet, endpoints in rows:
            client_port = int(endpoints[:, SERVICE].max())
            available_bytes = MAX_PAYLOAD_BYTES - kept_bytes[client_port]
            payload_bytes = min(int(packet["payload_bytes"]), available_bytes)
            if payload_bytes > 0:
                kept_bytes[client_port] += payload_bytes
                data = frames.data[frame["start"] : packet["payload"] + payload_bytes]
                timestamp = divmod(frame["time_ns"] // 1000, 1_000_000)
                pcap += struct.pack("<IIII", *timestamp, len(data), frame["wire_bytes"]) + data
    return bytes(pcap)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
