"""Monarch's import paths for servers and the command line."""
