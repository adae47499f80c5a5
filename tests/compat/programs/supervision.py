import time

from monarch.actor import Actor, endpoint, this_host


class Child(Actor):
    @endpoint
    def crash(self):
        raise RuntimeError("out of cheese")


class Parent(Actor):
    def __init__(self):
        self.seen = []
        self.child = this_host().spawn_procs().spawn("child", Child)

    @endpoint
    def provoke(self):
        self.child.crash.broadcast()

    @endpoint
    def failures(self):
        return self.seen[:1]

    def __supervise__(self, failure):
        self.seen.append(("out of cheese" in failure.report(), "all its descendants have failed" in failure.report()))
        return True


parent = this_host().spawn_procs().spawn("parent", Parent)
parent.provoke.call_one().get()
while not (seen := parent.failures.call_one().get()):
    time.sleep(0.05)
print(seen)
