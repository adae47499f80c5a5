"""The folder in which a pool keeps results, so that another run does only what is missing."""
