from monarch.actor import Actor, context, endpoint, get_or_spawn_controller, this_host


class Tickets(Actor):
    def __init__(self, first):
        self.next = first

    @endpoint
    def take(self):
        self.next += 1
        return self.next - 1


class Customer(Actor):
    @endpoint
    async def queue(self):
        tickets = await get_or_spawn_controller("tickets", Tickets, 100)
        return await tickets.take.call_one()

    @endpoint
    async def introduce(self):
        me = context().actor_instance
        return me.name, me.creator.name, str(me)


customers = this_host().spawn_procs(per_host={"gpus": 3}).spawn("customers", Customer)
print(sorted(customers.queue.call().get().values()))
print(customers.introduce.call().get().item(gpus=1))
