"""In each rank of a launched test, record the world size and the weights after every step."""

import os

if "RANK" in os.environ:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def record(optimizer, *_):
        weights = [
            p.detach().flatten() for group in optimizer.param_groups for p in group["params"]
        ]
        seen = {"world": torch.distributed.get_world_size(), "weights": torch.cat(weights)}
        torch.save(seen, f"rank-{torch.distributed.get_rank()}.pt")

    register_optimizer_step_post_hook(record)
