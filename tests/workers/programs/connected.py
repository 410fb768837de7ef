"""Datasets that ask a server, or a child process, through a connection that is a global."""

import os
import socket
import subprocess
import sys

ADDRESS = "127.0.0.1", int(os.environ["PORT"])
CLIENT = socket.create_connection(ADDRESS)
LATER = None
DOUBLER = subprocess.Popen(
    [sys.executable, "-uc", "import sys\nfor line in sys.stdin: print(2 * int(line))"],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
    bufsize=0,
)


class AtImport:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        CLIENT.sendall(b"%d\n" % index)
        return int(CLIENT.recv(100))


class OnFirstUse(AtImport):
    def __getitem__(self, index):
        global LATER
        LATER = LATER or socket.create_connection(ADDRESS)
        LATER.sendall(b"%d\n" % index)
        return int(LATER.recv(100))


class ThroughPipes(AtImport):
    def __getitem__(self, index):
        DOUBLER.stdin.write(b"%d\n" % index)
        return int(DOUBLER.stdout.readline())


DATASETS = {"at import": AtImport, "on first use": OnFirstUse, "pipe": ThroughPipes}
