"""Transfers between the ranks of a group, which run while the caller computes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

Arrival = Callable[[], list[torch.Tensor]]
"""Waits for a transfer, and returns what came. With NCCL only the current stream waits."""


class Ring:
    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        # Gloo sends only from host memory.
        self.wire = torch.device("cpu") if backends.get(device.type, "gloo") == "gloo" else device

    def pass_on(self, tensors: Sequence[torch.Tensor], tag: int = 0) -> Arrival:
        """To the next rank, and from the one before. Transfers that are under way together need two tags."""
        return self._start(tensors, (self.rank + 1) % self.size, (self.rank - 1) % self.size, tag)

    def swap(self, tensors: Sequence[torch.Tensor], other: int) -> list[torch.Tensor]:
        if self.size % 2:  # one rank then has no partner, but NCCL needs all in a group's first operation
            dist.all_reduce(torch.zeros(1, device=self.wire), group=self.group)
        return list(tensors) if other == self.rank else self._start(tensors, other, other, 0)()

    def gather(self, numbers: Sequence[float]) -> list[list[float]]:
        """Every rank's numbers. It waits for the device."""
        own = torch.tensor(numbers, dtype=torch.float64, device=self.wire)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own, self.group)
        return [tensor.tolist() for tensor in gathered]

    def _start(self, tensors: Sequence[torch.Tensor], to: int, source: int, tag: int) -> Arrival:
        sent = [tensor.to(self.wire).contiguous() for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        transfers = [
            dist.P2POp(function, tensor, group=self.group, tag=tag, group_peer=peer)
            for function, peer, buffers in ((dist.isend, to, sent), (dist.irecv, source, received))
            for tensor in buffers
            if tensor.numel()
        ]
        requests = dist.batch_isend_irecv(transfers) if transfers else []

        def arrive() -> list[torch.Tensor]:
            for request in requests:
                request.wait()
            sent.clear()  # kept until now, while the transfer read them
            return [tensor.to(self.device) for tensor in received]

        return arrive
