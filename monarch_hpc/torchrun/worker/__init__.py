"""What runs inside a rank's Python, before and beside its script. It needs only the standard library.

That Python is started with torchrun's own command line, and our `sitecustomize`. It may first be a `preloader`, which
imports the script's libraries and forks for each rank. Either way Python itself then reads and runs the script.
"""
