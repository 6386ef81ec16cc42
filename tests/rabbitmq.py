"""A private RabbitMQ server for the tests, which listens only on loopback.

TCC_RABBITMQ sets the directory of `rabbitmq-server`, if it is not Debian's.
"""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pika
import pytest

USER, PASSWORD = "sensor", "hunter2-secret"
PERMISSIONS = r"^tcc(\..*)?$"  # what docs/offloading.md grants
DEBIAN_BIN_DIRECTORY = "/usr/lib/rabbitmq/bin"
TIMEOUT_SECONDS = 120

# RabbitMQ 4.3's default, in a form that 3.10 ignores.
ADVANCED_CONFIG = (
    "[{rabbit, [{permit_deprecated_features, #{transient_nonexcl_queues => false}}]}]."
)


def find_free_port():
    """Return a port below the ephemeral range, so that it stays free while a broker restarts."""
    while True:
        port = 20_000 + int.from_bytes(os.urandom(2)) % 12_000
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)
    return result


def create_certificate(directory, name, *, issuer=None):
    """Write NAME.pem and NAME.key for a CA, or with `issuer`, for a localhost certificate."""
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
    command += ["-newkey", "rsa:2048", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
    if issuer:
        command += ["-CA", f"{issuer}.pem", "-CAkey", f"{issuer}.key"]
        command += ["-addext", "subjectAltName=DNS:localhost"]
        command += ["-addext", "basicConstraints=critical,CA:FALSE"]
    else:
        command += ["-addext", "keyUsage=critical,keyCertSign"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory / f"{name}.pem"


class Broker:
    def __init__(self, directory):
        self.directory, self.bin_directory = (
            directory,
            Path(os.environ.get("TCC_RABBITMQ", DEBIAN_BIN_DIRECTORY)),
        )
        if not (self.bin_directory / "rabbitmq-server").exists():
            reason = "needs RabbitMQ: install rabbitmq-server, or set TCC_RABBITMQ"
            pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
        self.port, self.tls_port = find_free_port(), find_free_port()
        self.url = self.format_url(self.port)
        self.authority = create_certificate(directory, "authority")
        create_certificate(directory, "server", issuer="authority")
        (directory / "plugins").write_text("[].")
        (directory / "rabbitmq.conf").write_text(self._format_config())
        (directory / "advanced.config").write_text(ADVANCED_CONFIG)
        self._environment = {
            "PATH": f"{self.bin_directory}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(find_free_port()),
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": "tests@localhost",
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(directory / "absent"),
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory / "logs"),
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
            "RUNNING_UNDER_SYSTEMD": "true",  # the script then execs the server
        }

    def __enter__(self):
        self._epmd = self._spawn_process("epmd")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self._epmd.kill()
        self._epmd.wait()

    def format_url(self, port, login=f"{USER}:{PASSWORD}"):
        return f"amqp://{login}@127.0.0.1:{port}"

    def start(self):
        self._server = self._spawn_process("rabbitmq-server")
        wait_until(self._is_listening)

    def kill(self):
        """Stop the server with SIGKILL, to simulate a power failure."""
        self._server.kill()
        self._server.wait()

    def restart(self):
        """Stop the server gracefully with SIGTERM, and start it again."""
        self._server.terminate()
        self._server.wait()
        self.start()

    @contextmanager
    def trigger_disk_alarm(self):
        self.run_rabbitmqctl("set_disk_free_limit", str(1 << 60))
        try:
            yield
        finally:
            self.run_rabbitmqctl("set_disk_free_limit", "1000000")

    @contextmanager
    def open_channel(self):
        """Yield a channel on a new pika connection."""
        with pika.BlockingConnection(pika.URLParameters(self.url)) as connection:
            yield connection.channel()

    def get_queue_counts(self, name):
        """Return the queue's ready message count and its consumer count."""
        with suppress(pika.exceptions.ChannelClosedByBroker), self.open_channel() as channel:
            reply = channel.queue_declare(name, passive=True).method
            return reply.message_count, reply.consumer_count
        return 0, 0

    def run_rabbitmqctl(self, *arguments):
        assert self._spawn_process("rabbitmqctl", *arguments).wait() == 0, self._read_output()

    def _spawn_process(self, *command):
        with (self.directory / "output").open("ab") as output:
            return subprocess.Popen(
                command,
                env=self._environment,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def _is_listening(self):
        assert self._server.poll() is None, self._read_output()
        with socket.socket() as tcp_socket, socket.socket() as tls_socket:
            probes = (tcp_socket, self.port), (tls_socket, self.tls_port)
            return not any(probe.connect_ex(("127.0.0.1", port)) for probe, port in probes)

    def _read_output(self):
        return (self.directory / "output").read_text()

    def _format_config(self):
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{self.port}",
            "listeners.ssl.1": f"127.0.0.1:{self.tls_port}",
            "ssl_options.cacertfile": self.authority,
            "ssl_options.certfile": self.directory / "server.pem",
            "ssl_options.keyfile": self.directory / "server.key",
            "ssl_options.verify": "verify_peer",
            "ssl_options.fail_if_no_peer_cert": "false",
            "distribution.listener.interface": "127.0.0.1",
            "default_user": USER,
            "default_pass": PASSWORD,
        }
        for permission in ("configure", "write", "read"):
            settings[f"default_permissions.{permission}"] = PERMISSIONS
        return "".join(f"{name} = {value}\n" for name, value in settings.items())
