"""Starts one real server per class on its standard port, with freshly generated keys."""

import shutil
import socket
import subprocess
import time
from pathlib import Path

PORTS = {"http": 80, "mqtt": 1883, "postgresql": 5432, "redis": 6379, "ssh": 22, "tls": 443}
_WORD_LIST = """archive billing camera climate door energy garden inventory kitchen lamp meter
orders pump reports sensor shop storage valve weather window"""
WORDS = _WORD_LIST.split()
PAGES = {"html": "<p>{}</p>\n", "json": '{{"name": "{}"}}\n', "css": ".{} {{}}\n", "txt": "{}\n"}
DATABASE_PASSWORD = "demonstration"
DATABASE_USERS = WORDS[:8]


def start_servers() -> None:
    """Start the servers. They use the working directory, and exit with the PID namespace."""
    _start_nginx()
    _start_sshd()
    _start_postgresql()
    subprocess.Popen(["mosquitto"], stderr=subprocess.DEVNULL)
    redis_options = ["--bind", "127.0.0.1", "--save", "", "--logfile", "redis.log"]
    subprocess.Popen(["redis-server", *redis_options])
    for port in PORTS.values():
        _wait_for_port(port)


def _start_nginx() -> None:
    Path("www").mkdir()
    for line_count, word in enumerate(["index", *WORDS], 1):
        for suffix, line in PAGES.items():
            Path(f"www/{word}.{suffix}").write_text(line.format(word) * line_count)
    shutil.copy(Path(__file__).with_name("nginx.conf"), ".")
    _run_command(
        "openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:P-256 "
        "-subj /CN=example.org -keyout tls.key -out tls.crt"
    )
    subprocess.Popen(["nginx", "-p", Path.cwd(), "-c", "nginx.conf", "-e", "stderr"])


def _start_sshd() -> None:
    """Start sshd with logins denied: the recorded part of a session precedes authentication."""
    Path("/run/sshd").mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "ssh.key"], check=True)
    settings = ["-oListenAddress=127.0.0.1", "-oDenyUsers=*", "-oLogLevel=QUIET"]
    key_path = Path("ssh.key").resolve()
    subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", key_path, *settings])


def _start_postgresql() -> None:
    bin_directory = max(Path("/usr/lib/postgresql").glob("*/bin"))
    Path("database").mkdir()
    shutil.chown("database", "postgres")
    initdb, server = f"{bin_directory}/initdb", f"{bin_directory}/postgres"
    _run_command(f"{initdb} --no-sync --auth-host=scram-sha-256 database", user="postgres")
    setup = "".join(
        f"CREATE USER {name} PASSWORD '{DATABASE_PASSWORD}';\nCREATE DATABASE {name};\n"
        for name in DATABASE_USERS
    )
    _run_command(f"{server} --single -F -D database postgres", user="postgres", stdin_text=setup)
    command = [server, "-D", "database", "-h", "127.0.0.1", "-k", ""]
    subprocess.Popen(command, user="postgres", stderr=subprocess.DEVNULL)


def _run_command(command: str, user: str | None = None, stdin_text: str = "") -> None:
    stdin = stdin_text.encode()
    subprocess.run(command.split(), user=user, input=stdin, capture_output=True, check=True)


def _wait_for_port(port: int) -> None:
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"no server is listening on port {port} after 30 s")
