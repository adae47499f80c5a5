"""A daemon meets one of the wire's first version, which a socket plays with the frames that it would send."""

import contextlib
import re

import msgspec
import pytest
import zmq
from kit import TRUST, curve
from shell import eventually

from monarch_hpc.actor import attach_to_workers
from monarch_hpc.runtime.base import keys

pytestmark = [pytest.mark.quick, pytest.mark.leak_check]

OLD_HELLO = msgspec.msgpack.encode(["Hello", 1, ["controller"], True, [10.0, 60.0, 30.0]])
OLD_BYE = msgspec.msgpack.encode(["Bye", "runs another version of monarch-hpc", False])
ADVICE = r"runs another version of monarch-hpc\. Start the workers again .* `monarch kill`"


@contextlib.contextmanager
def old_daemon(kind):
    options = curve(keys.read_key(keys.user_key()))
    if kind == zmq.ROUTER:
        options = {"curve_secretkey": options["curve_secretkey"], "curve_server": True}
    with zmq.Context() as context, context.socket(kind) as socket:
        for option, value in {"linger": 0, "rcvtimeo": 60_000, **options}.items():
            setattr(socket, option, value)
        yield socket


def test_a_controller_says_what_to_do_about_an_old_worker():
    with old_daemon(zmq.ROUTER) as worker:
        port = worker.bind_to_random_port("tcp://127.0.0.1")
        hosts = attach_to_workers(workers=[f"tcp://127.0.0.1:{port}"], ca=TRUST)
        initialized = hosts.initialized

        def is_turned_down():
            # Like a real one, it answers every greeting. A daemon dials again if a watch comes after the first refusal.
            while worker.poll(0):
                controller, hello = worker.recv_multipart()
                tag, version, *_ = msgspec.msgpack.decode(hello)
                if tag != "Bye":
                    assert tag == "Hello" and version > 1
                    worker.send_multipart([controller, OLD_BYE])
            return initialized.done()

        eventually(is_turned_down)
        with pytest.raises(RuntimeError, match=ADVICE):
            initialized.get()


def test_a_worker_tells_an_old_controller_what_to_do_and_serves_on(workers):
    url = workers.start()
    with old_daemon(zmq.DEALER) as controller:
        controller.connect(url)
        controller.send(OLD_HELLO)
        tag, reason, orderly = msgspec.msgpack.decode(controller.recv())
    assert (tag, orderly) == ("Bye", False)
    assert re.match(ADVICE, reason)
    assert attach_to_workers(workers=[url], ca=TRUST).get().size() == 1
