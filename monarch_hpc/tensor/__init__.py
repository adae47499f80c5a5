"""The tensor engine: ordinary PyTorch code on a whole mesh.

The controller sees each op (`activation`, `dispatch`), predicts its result (`plans`), hands out a data-free `Tensor`
(`tensor`), and queues a command (`commands`, `client`). Batches of commands go to one actor per proc (`connection`,
`worker`), whose streams run them (`executor`), or to the simulator.

Torch's state follows the commands (`flags`, `generators`), as does memory that a tensor shares (`mirrors`). What cannot
work op by op is rewritten (`idioms`, `derivatives`, `loading`, `saving`, `dataloader`, `without_gpu`), through
`patches` that end with the mesh or the engine. Only `private` touches the private parts of torch.
"""

from monarch_hpc import torch_internals  # noqa: F401  (it checks torch's version before anything can fail on that)
