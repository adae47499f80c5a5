from monarch_hpc.actor import *  # noqa: F403
