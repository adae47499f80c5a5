import operator

from monarch.actor import Accumulator, Actor, Channel, current_rank, endpoint, send, this_host


class Source(Actor):
    @endpoint
    def count(self, port, end):
        for number in range(end):
            port.send(number)

    @endpoint
    def square(self):
        return current_rank().rank ** 2

    @endpoint(explicit_response_port=True)
    def ask(self, port):
        self.port = port

    @endpoint
    def answer(self, value):
        self.port.send(value)


sources = this_host().spawn_procs(per_host={"gpus": 3}).spawn("sources", Source)
port, receiver = Channel.open()
sources.slice(gpus=0).count.broadcast(port, 4)
print([receiver.recv().get() for _ in range(4)])
send(sources.square, (), {}, port)
print(sorted(receiver.recv().get() for _ in range(3)))
print(Accumulator(sources.square, 100, operator.add).accumulate().get())
later = sources.ask.call()
sources.answer.broadcast("late")
print(list(later.get().values()))
