"""An op that only the controller has imported."""

import torch


@torch.library.custom_op("monarch_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)
