"""The tensor engine: ordinary PyTorch code on a whole mesh.

The controller sees each op and predicts its result (`dispatch`), hands out a data-free `Tensor` (`values`), and queues
a command (`engine`, `commands`). Batches of commands go to one actor per proc (`worker`), or to the simulator.

What cannot work op by op is replaced (`rewrites`, `serialization`, `without_gpu`). Modules only list their changes to
torch, and `wiring` installs them when `starting` starts the first engine. `actors` passes tensors to endpoints.

Stored histories name `commands` and `payload`, so those stay where they are. See also `simulator.stored_names`.
"""

from monarch_hpc import torch_internals  # noqa: F401  (it checks torch's version before anything can fail on that)
