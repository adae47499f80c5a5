import re
import sys

from shell import REPO

PROGRAM = """
from monarch_hpc.actor import Actor, Port, concurrent_endpoint, endpoint, this_host

class Plain(Actor):
    @endpoint
    def scale(self, value: int, by: float = 2) -> float:
        return value * by

    @endpoint(explicit_response_port=True)
    def later(self, port: Port[bytes], name: str) -> None: ...

class Awaiting(Actor):
    @concurrent_endpoint
    async def name(self) -> str:
        return "name"

procs = this_host().spawn_procs({"gpus": 2})
plain, awaiting = procs.spawn("plain", Plain), procs.spawn("awaiting", Awaiting)
reveal_type(plain.scale.call(1, by=3).get())
reveal_type(plain.slice(gpus=0).scale.call_one(1).get())
reveal_type(plain.later.choose("name").get())
reveal_type(awaiting.name.call().get().item(gpus=0))
plain.scale.call("one")
plain.scale.broadcast(1, wrong=2)
plain.missing.call()
"""


def test_mypy_knows_the_arguments_and_results_of_endpoints(sh):
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", sh.write("program.py", PROGRAM).name]
    output = sh.run(*command, status=1, MYPYPATH=REPO).stdout
    revealed = [re.sub(r"\w+\.", "", name) for name in re.findall(r'Revealed type is "(.*)"', output)]
    assert revealed == ["ValueMesh[float]", "float", "bytes", "str"]
    assert re.findall(r"error: .*\[(.*)\]", output) == ["arg-type", "call-arg", "attr-defined"]
