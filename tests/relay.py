"""A TCP relay on loopback that adds latency, stalls or drops connections, and counts bytes."""

import socket
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Event, Thread


class Relay:
    def __init__(self, port, round_trip_seconds=0.0):
        self.round_trip_seconds = round_trip_seconds
        self.forwarded_bytes = {"up": 0, "down": 0}
        self._target, self._sockets = ("127.0.0.1", port), []
        self._is_forwarding = Event()
        self._is_forwarding.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        Thread(target=self._accept_clients, daemon=True).start()
        return self

    def __exit__(self, *_):
        _close_sockets(self._listener)
        self.drop_connections()

    def pause_forwarding(self):
        """Stop forwarding data, without closing any connection."""
        self._is_forwarding.clear()

    def drop_connections(self):
        """Close every connection and discard its buffered data. New connections still work."""
        sockets, self._sockets = self._sockets, []
        _close_sockets(*sockets)
        self._is_forwarding.set()

    def _accept_clients(self):
        with suppress(OSError):
            while True:
                self._connect_client(self._listener.accept()[0])

    def _connect_client(self, client):
        try:
            server = socket.create_connection(self._target)
        except OSError:
            _close_sockets(client)
            return
        self._sockets += [client, server]
        for direction, source, sink in ("up", client, server), ("down", server, client):
            queue = SimpleQueue()
            Thread(target=self._receive_chunks, args=(source, queue), daemon=True).start()
            Thread(target=self._send_chunks, args=(queue, sink, direction), daemon=True).start()

    def _receive_chunks(self, source, queue):
        with suppress(OSError):
            while self._is_forwarding.wait() and (data := source.recv(1 << 20)):
                queue.put((time.monotonic() + self.round_trip_seconds / 2, data))
        queue.put(None)

    def _send_chunks(self, queue, sink, direction):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due_time, data in iter(queue.get, None):
                time.sleep(max(0, due_time - time.monotonic()))
                self._is_forwarding.wait()
                self.forwarded_bytes[direction] += len(data)
                sink.sendall(data)
        self._is_forwarding.wait()
        _close_sockets(sink)


def _close_sockets(*sockets):
    for connection in sockets:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        connection.close()
