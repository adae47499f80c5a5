from monarch.actor import Actor, current_rank, endpoint, this_host


class Counter(Actor):
    def __init__(self, start):
        self.count = start + current_rank().rank

    @endpoint
    def add(self, amount=1):
        self.count += amount
        return self.count


counters = this_host().spawn_procs(per_host={"gpus": 3}).spawn("counters", Counter, start=10)
counters.add.broadcast(amount=100)
for point, value in counters.add.call().get().items():
    print(point, value)
print(counters.slice(gpus=2).add.call_one(5).get())
print(sorted(future.get() for future in counters.add.stream(0)))
print(counters.slice(gpus=slice(0, 1)).add.choose(0).get())
try:
    counters.add.call_one()
except ValueError:
    print("call_one needs one actor")
