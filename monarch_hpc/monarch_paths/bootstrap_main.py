from monarch_hpc.runtime.forkserver import main

if __name__ == "__main__":
    main()
