"""The launcher's side of PMI-1, by which the ranks of MPICH and its relatives exchange addresses."""

from __future__ import annotations

import itertools
import os
from asyncio import StreamReader, StreamWriter


def _mapping(hostnames: list[str]) -> str:
    """Say which ranks share memory, as blocks of the first node, the number of nodes, and the ranks on each."""
    nodes: dict[str, int] = {}
    blocks: list[tuple[int, int, int]] = []
    for name, ranks in itertools.groupby(hostnames):
        node, count = nodes.setdefault(name, len(nodes)), len(list(ranks))
        if blocks and (sum(blocks[-1][:2]), blocks[-1][2]) == (node, count):
            blocks[-1] = (blocks[-1][0], blocks[-1][1] + 1, count)
        else:
            blocks.append((node, 1, count))
    return f"(vector,{','.join(map(str, blocks))})".replace(" ", "")


class PmiServer:
    """Serves the ranks of one MPI world."""

    def __init__(self, hostnames: list[str]) -> None:
        """`hostnames` has an entry for each rank."""
        self._size, self._is_broken = len(hostnames), False
        self._values = {"PMI_process_mapping": _mapping(hostnames)}
        self._at_barrier: list[StreamWriter] = []
        self._answers = {
            "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
            "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024 rc=0",
            "get_appnum": "appnum appnum=0 rc=0",
            "get_my_kvsname": f"my_kvsname kvsname={os.urandom(8).hex()} rc=0",  # It names the shared memory.
            "get_universe_size": f"universe_size size={self._size} rc=0",
            "finalize": "finalize_ack rc=0",
        }

    async def serve(self, first: bytes, reader: StreamReader, writer: StreamWriter, process: str) -> None:
        """Hang up on `abort`, and on what cannot be done, such as `spawn`. MPI then reports an error."""
        try:
            while line := (first + await reader.readline()).decode():
                first, words = b"", dict(word.partition("=")[::2] for word in line.split())
                if words.get("cmd") == "barrier_in":
                    self._at_barrier.append(writer)
                    self._release()
                elif answer := self._answer(words):
                    writer.write(f"cmd={answer}\n".encode())
                else:
                    return
        finally:
            self._is_broken = True
            self._release()

    def _answer(self, words: dict[str, str]) -> str | None:
        command = words.get("cmd", "")
        if command == "put":
            self._values[words["key"]] = words["value"]
            return "put_result rc=0"
        if command == "get":
            value = self._values.get(words["key"])
            return "get_result rc=-1 msg=not_found" if value is None else f"get_result rc=0 value={value}"
        return self._answers.get(command)

    def _release(self) -> None:
        """End a barrier that is full, or that never can be because a rank has gone."""
        if self._is_broken or len(self._at_barrier) == self._size:
            while self._at_barrier:
                writer = self._at_barrier.pop()
                if self._is_broken:
                    writer.close()
                else:
                    writer.write(b"cmd=barrier_out rc=0\n")
