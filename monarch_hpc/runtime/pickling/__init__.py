"""Pickling, with the script's classes, functions and globals. `pickler.py` explains the whole."""
