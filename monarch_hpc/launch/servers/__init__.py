"""Checking and starting a server, with its copy of the code, and ending it."""
