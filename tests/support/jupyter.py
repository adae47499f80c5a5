"""A real Jupyter kernel, as a notebook drives it."""

import sys
import textwrap
from dataclasses import dataclass

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec


@dataclass
class Cell:
    stdout: str = ""
    stderr: str = ""
    value: str = ""
    html: str = ""
    error: str = ""


class Kernel:
    def __init__(self, shell):
        self._manager = KernelManager(transport="ipc", connection_file=str(shell.folder / "k.json"))
        self._manager.ip = str(shell.folder / "k")
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self._manager._kernel_spec = KernelSpec(argv=argv, language="python")
        self._manager.start_kernel(cwd=shell.folder, env={**shell.env, "IPYTHONDIR": str(shell.folder / "ipython")})
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(100)

    def run(self, code, fails=False, on_output=lambda cell: None):
        """Run a cell, and return only the output that Jupyter would put under it."""
        id, cell = self._client.execute(textwrap.dedent(code), stop_on_error=False), Cell()
        while True:
            message = self._client.get_iopub_msg(timeout=100)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != id:
                continue
            if kind == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
                on_output(cell)
            elif kind == "execute_result":
                cell.value, cell.html = content["data"]["text/plain"], content["data"].get("text/html", "")
            elif kind == "error":
                cell.error = f"{content['ename']}: {content['evalue']}"
            elif kind == "status" and content["execution_state"] == "idle":
                assert bool(cell.error) == fails, cell
                return cell

    def interrupt(self):
        self._manager.interrupt_kernel()

    def restart(self, now):
        self._manager.restart_kernel(now=now)
        self._client.wait_for_ready(100)

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel()
