import asyncio

from monarch.actor import Actor, concurrent_endpoint, endpoint, this_host


class Player(Actor):
    def __init__(self, name):
        self.name = name

    @concurrent_endpoint
    async def hit(self, other, me, left):
        return [self.name, *(await other.hit.call_one(me, other, left - 1) if left else [])]

    @endpoint
    async def whisper(self):
        await asyncio.sleep(0.01)
        return self.name


async def main():
    ping, pong = (this_host().spawn_procs().spawn(name, Player, name) for name in ("ping", "pong"))
    print(await ping.hit.call_one(pong, ping, 4))
    print([await future for future in [ping.whisper.call_one(), pong.whisper.call_one()]])


asyncio.run(main())
