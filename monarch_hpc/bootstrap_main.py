"""`python -m monarch_hpc.bootstrap_main` is the program from which a daemon starts its procs."""

from monarch_hpc.runtime.daemon.forkserver import main

if __name__ == "__main__":
    main()
