from monarch_hpc.runtime.daemon.forkserver import main

if __name__ == "__main__":
    main()
