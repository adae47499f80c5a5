"""Where the training scripts beside this file meet the faults that a test has put in the folder `faults`."""

import os
import signal
import time
from pathlib import Path

STEPS, SAVE_EVERY = 24, 4


def begin(step):
    if os.environ["RANK"] == "0":
        print(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']} begins at step {step}")


def before_step(step, is_warned=lambda: False):
    """The file for a step names its fault, which the last rank meets once."""
    path = Path("faults", str(step))
    if int(os.environ["RANK"]) + 1 < int(os.environ["WORLD_SIZE"]) or not path.exists():
        return
    fault = path.read_text().strip()
    path.unlink()
    print(f"{fault} at step {step} on {os.uname().nodename}")
    if fault in ("kill", "freeze"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    while fault == "stuck" or not is_warned():
        time.sleep(0.1)


def finish(loss):
    if os.environ["RANK"] == "0":
        print(f"final loss {float(loss):.8f}")
