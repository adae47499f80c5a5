import os

from monarch.actor import Actor, Channel, endpoint, this_host


def prepare():
    os.environ["GREETING"] = "prepared"


class Waiter(Actor):
    def __init__(self, port):
        self.port = port

    @endpoint
    def greet(self):
        return os.environ["GREETING"]

    def __cleanup__(self, exc):
        self.port.send(f"cleaned up after {exc}")


port, receiver = Channel.open()
procs = this_host().spawn_procs(bootstrap=prepare)
print(procs.initialized.get())
guest = procs.spawn("guest", Waiter, port)
print(guest.greet.call_one().get())
guest.stop().get()
print(receiver.recv().get())
print(procs.stop().get())
