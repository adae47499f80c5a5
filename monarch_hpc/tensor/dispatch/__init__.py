"""How torch's calls reach the engine while a mesh is active, and how each op becomes a command."""
