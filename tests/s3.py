"""A real S3 server on loopback, behind a wire that can be cut."""

import contextlib
import os
import signal
import socket
import sys
import threading
import urllib.request

from tests import jobs

#: Keeps a client from looking for credentials anywhere, and from every host but this one.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class Server:
    """moto keeps its objects in memory, so an outage is played by a relay in front of it.

    Attributes:
        environment: What a process needs to find the server by itself.
    """

    def __init__(self, command, port, front_port):
        self._command, self._port, self._front_port = command, port, front_port
        self._listener, self._links = None, []
        self.environment = {**ENVIRONMENT, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{front_port}"}

    def make_bucket(self, name):
        request = urllib.request.Request(f"http://127.0.0.1:{self._port}/{name}", method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=60
        ).close()
        return f"s3://{name}"

    def connect(self):
        self._listener = socket.create_server(("127.0.0.1", self._front_port))
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def disconnect(self):
        for each in (self._listener, *self._links):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self._links.clear()

    @contextlib.contextmanager
    def down(self):
        self.disconnect()
        try:
            yield
        finally:
            self.connect()

    @contextlib.contextmanager
    def frozen(self):
        self._command.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._command.process.send_signal(signal.SIGCONT)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                pair = (client, socket.create_connection(("127.0.0.1", self._port)))
                self._links[:] = [*(each for each in self._links if each.fileno() != -1), *pair]
                for ends in (pair, pair[::-1]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_relay, args=ends, daemon=True).start()


def _relay(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
    source.close()


@contextlib.contextmanager
def server(checks_credentials=False):
    env = {**ENVIRONMENT, **({"INITIAL_NO_AUTH_ACTION_COUNT": 0} if checks_credentials else {})}
    with jobs.reserved_port() as port, jobs.reserved_port() as front_port:
        words = (sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port)
        with jobs.Command(*words, env=env) as command:
            command.wait_for("Running on")
            running = Server(command, port, front_port)
            running.connect()
            try:
                yield running
            finally:
                running.disconnect()
