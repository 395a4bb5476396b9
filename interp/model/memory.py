"""How much memory is free, and the refusal of a request that needs more."""

from pathlib import Path

import psutil
import torch

from interp.errors import InterpError

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory(device: torch.device | str = "cpu") -> int:
    """Bytes that can still be allocated on `device`, within a container's limit where there is one."""
    if torch.device(device).type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = int(psutil.virtual_memory().available)
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        return min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def check_memory(needed: float, what: str, advice: str, device: torch.device | str = "cpu") -> None:
    if needed > (free := free_memory(device)):
        raise InterpError(f"{what} would need {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free: {advice}.")
