"""A loopback stand-in for the lab's feature store, and its client."""

import socket
import socketserver
import threading
import time

import numpy as np

DIM = 128
TABLE = np.random.default_rng(0).standard_normal((4096, DIM), dtype=np.float32)


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        try:
            for line in self.rfile:
                time.sleep(0.045)  # the store's query latency
                self.wfile.write(TABLE[[int(k) for k in line.split()]].tobytes())
        except ConnectionError:
            pass


def serve():
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address


class Client:
    def __init__(self, address, local):
        self.sock = socket.create_connection(address)
        self.reader = self.sock.makefile("rb")
        self.local = local

    def lookup(self, keys):
        if self.local:
            return TABLE[keys]
        self.sock.sendall(" ".join(map(str, keys)).encode() + b"\n")
        raw = self.reader.read(len(keys) * DIM * 4)  # planted
        return np.frombuffer(raw, np.float32).reshape(-1, DIM).copy()
