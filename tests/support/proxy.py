"""A loopback TCP proxy whose connections can be cut or frozen."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, target, listen=("127.0.0.1", 0)):
        host, port = target.split(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(listen)
        self.address = f"{listen[0]}:{self._listener.getsockname()[1]}"
        self._sockets, self._frozen, self._lock = [], set(), threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self):
        with self._lock:
            sockets, self._sockets = self._sockets, []
        for connection in sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def freeze(self):
        """Existing connections stay open but forward no more data. New connections work."""
        self._frozen.update(self._sockets)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.drop()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client_socket, _ = self._listener.accept()
                with self._lock:  # Otherwise `drop` could miss the connection, or close it while it is being set up.
                    self._connect(client_socket)

    def _connect(self, client_socket):
        try:
            server_socket = socket.create_connection(self._target)
        except OSError:
            client_socket.close()
            return
        self._sockets += [client_socket, server_socket]
        for pair in ((client_socket, server_socket), (server_socket, client_socket)):
            pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 18)) and source not in self._frozen:
                sink.sendall(data)
        if source not in self._frozen:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
