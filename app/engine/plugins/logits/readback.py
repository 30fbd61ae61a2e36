"""A copy from the device to the host, for which nobody waits."""

import torch


class Readback:
    def __init__(self, tensor: torch.Tensor) -> None:
        # PyTorch pins the memory of such a copy, and queues it behind the work that makes the tensor.
        self._copy = tensor.to("cpu", non_blocking=True)
        self._copied = None
        if tensor.device.type != "cpu":
            # The copy is on the current stream of the tensor's device, which need not be the current device.
            self._copied = torch.Event(tensor.device)
            self._copied.record(torch.accelerator.current_stream(tensor.device))

    def has_arrived(self) -> bool:
        return self._copied is None or self._copied.query()

    def values(self) -> list[list[int]]:
        """Only once the copy has arrived."""
        return self._copy.tolist()
