"""pdb for actors on any node.

A breakpoint starts a `session` in its proc, which calls the one actor of `controller` for each line of input. That
actor keeps them in a `session_table`, and its `server` gives a `prompt` to whoever has the token, such as `client`.
"""

from monarch_hpc.debugger.commands import Attach, Cast, Continue, Help, ListCommand, Quit, parse_command

__all__ = ["Attach", "Cast", "Continue", "Help", "ListCommand", "Quit", "parse_command"]
