from monarch_hpc.cli import get_parser, main

__all__ = ["get_parser", "main"]
