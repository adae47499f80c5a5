from monarch_hpc.runtime.host.forkserver import main

if __name__ == "__main__":
    main()
