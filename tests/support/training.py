"""What the examples must arrive at: one plain process, with no actors and no DDP, on the same batches."""

import subprocess
import sys

from shell import EXAMPLES


def assert_trained(steps, *weight_files):
    # In a process of its own, since loading torch would change how later tests' procs start.
    done = subprocess.run([sys.executable, __file__, str(steps), *weight_files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _compare(steps, weight_files):
    sys.path.append(str(EXAMPLES))
    import torch
    from train_ddp import BATCH, CONTEXT, WARM_UP, Transformer, read_text

    torch.set_num_threads(1)
    text = torch.frombuffer(bytearray(read_text(None)), dtype=torch.uint8)
    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-5)
    for step in range(steps):
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step))
        rows = text[starts + torch.arange(CONTEXT + 1)].long()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(rows[:, :-1]).transpose(1, 2), rows[:, 1:]).backward()
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, (step + 1) / WARM_UP)
        optimizer.step()
    for path in weight_files:  # One step more or less moves weights by about 5e-3.
        torch.testing.assert_close(torch.load(path), model.state_dict(), atol=2e-4, rtol=0)


if __name__ == "__main__":
    _compare(int(sys.argv[1]), sys.argv[2:])
