import torch

from monarch.actor import Actor, endpoint, this_host
from monarch.rdma import RDMABuffer


class Server(Actor):
    @endpoint
    async def share(self):
        self.weights = torch.arange(4.0)
        return RDMABuffer(self.weights.view(torch.uint8))

    @endpoint
    async def show(self):
        return self.weights


class Client(Actor):
    @endpoint
    async def double(self, buffer):
        mine = torch.zeros(4)
        await buffer.read_into(mine.view(torch.uint8))
        await buffer.write_from((mine * 2).view(torch.uint8))
        return buffer.size(), mine


server, client = (this_host().spawn_procs().spawn(kind.__name__.lower(), kind) for kind in (Server, Client))
print(client.double.call_one(server.share.call_one().get()).get())
print(server.show.call_one().get())
