"""What the tests of the task pool share."""

import csv
import os
import signal
import socket
import sys
import textwrap
import time
from pathlib import Path

import cloudpickle

# The start of most scripts.
PRELUDE = """
import json, os, signal, socket, sys, time
from pathlib import Path
from monarch_hpc.pool import Pool, TaskCrashed

def note(name, *words):
    with open(name, "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

def notes(name):
    return [line.split() for line in Path(name).read_text().splitlines()] if os.path.exists(name) else []

def until(condition):
    while not condition():
        time.sleep(0.02)

def wait_for(name):
    until(lambda: os.path.exists(name))
"""


def script(shell, body, name="script.py"):
    shell.write(name, PRELUDE + textwrap.dedent(body))
    return name


def note(path, *words):
    with open(path, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def notes(path):
    return [line.split() for line in Path(path).read_text().splitlines()] if os.path.exists(path) else []


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    return socket.gethostname()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


cloudpickle.register_pickle_by_value(sys.modules[__name__])
