"""A TCP proxy on loopback that cuts connections where a test says."""

import socket
import threading
from contextlib import suppress


class Proxy:
    """`watch(is_request, data)` sees all bytes first. If it gives a number, so many pass before a cut."""

    def __init__(self, target, watch):
        self.target, self.watch = ("127.0.0.1", int(target.rpartition(":")[2])), watch
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = "{}:{}".format(*self.listener.getsockname())
        self.acceptor = threading.Thread(target=self.accept, daemon=True)
        self.acceptor.start()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.acceptor.join()
        self.listener.close()

    def accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self.join, args=self.listener.accept()[:1], daemon=True).start()

    def join(self, client):
        with client, suppress(OSError), socket.create_connection(self.target) as server:
            replies = threading.Thread(target=self.pass_on, args=(server, client, False), daemon=True)
            replies.start()
            self.pass_on(client, server, True)
            replies.join()

    def pass_on(self, source, sink, is_request):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                most = self.watch(is_request, data)
                sink.sendall(data[:most])
                if most is not None:
                    break
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def asks(name, shard, is_request, data):
    """Whether these bytes hold that request of docs/internals/protocol.md."""
    return is_request and f'"{name}"'.encode() in data


class Trap:
    """A `watch` that runs `action` once, on the bytes that `is_due` first accepts after `set`."""

    def __init__(self):
        self.lock, self.armed, self.sprung = threading.Lock(), None, threading.Event()

    def set(self, is_due, action):
        self.sprung.clear()
        self.armed = is_due, action

    def disarm(self):
        """Says whether it has sprung."""
        with self.lock:
            self.armed = None
            return self.sprung.is_set()

    def __call__(self, *seen):
        with self.lock:
            if self.armed and self.armed[0](*seen):
                action, self.armed = self.armed[1], None
                most = action()
                self.sprung.set()
                return most
        return None
