"""Starting a process group under torchrun, mpirun, srun or ``mp.spawn``, or alone."""

import builtins
import contextlib
import functools
import multiprocessing
import os
import re
import socket
import sys
import time
from typing import Any

import torch
import torch.distributed

from pyutils._core.ranks import get_rank, get_world_size, is_enabled

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}.get(sys.platform, "")
# A rank, the world size, and the local rank if it is known.
_Place = tuple[int, int, int | None]


def find_free_port() -> int:
    """Find a TCP port for ranks to meet at.

    Returns:
        A port that is free now. Another process may take it before you do.

    Example:
        >>> pyutils.find_free_port() > 0
        True
    """
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def is_dist_avail_and_initialized() -> bool:
    """Ask torch about its default process group.

    Returns:
        Whether one is running.

    Example:
        >>> pyutils.is_dist_avail_and_initialized()
        False
    """
    return is_enabled()


def setup_for_distributed(is_master: bool) -> None:
    """Silence ``print`` on all ranks but one, unless it is given ``force=True``.

    Args:
        is_master: Whether this rank prints.

    Example:
        >>> pyutils.setup_for_distributed(pyutils.is_main_process())
    """
    original = getattr(builtins.print, "_pyutils_original", builtins.print)

    # numba and pickle look `print` up by its module and name, which `wraps` preserves.
    @functools.wraps(original)
    def rank_print(*args: Any, force: bool = False, **kwargs: Any) -> None:
        if force or is_master:
            original(*args, **kwargs)

    rank_print._pyutils_original = original  # type: ignore[attr-defined]
    builtins.print = rank_print


def init_distributed_mode(
    dist_backend: Any = "nccl", dist_url: str = "env://", *, quiet_ranks: bool = True
) -> tuple[int, int, int]:
    """Start the process group, unless one is running, and select this rank's GPU.

    Args:
        dist_backend: A backend's name, where ``"nccl"`` means gloo if there is no GPU. Or a config
            object, which is given the attributes ``gpu``, ``rank``, ``world_size`` and
            ``distributed``. The last is True under a launcher, and else False unless it was set.
            With no launcher, as after ``mp.spawn``, its own ``rank`` and ``world_size`` count.
        dist_url: Where the ranks meet, as in ``init_process_group``.
        quiet_ranks: Make ``print`` silent on ranks other than 0, unless given ``force=True``.

    Returns:
        ``(gpu, rank, world_size)``. A process that runs alone gets a group of one.

    Example:
        >>> pyutils.init_distributed_mode(quiet_ranks=False)
        (0, 0, 1)
        >>> pyutils.dist.destroy_process_group()
    """
    config = None
    if not isinstance(dist_backend, str):
        config = dist_backend
        if not hasattr(config, "__dict__"):
            raise TypeError(f"dist_backend must be a name or a config object, got {config!r}")
        dist_backend = getattr(config, "dist_backend", None) or "nccl"

    place = _read_environment()
    config_url = getattr(config, "dist_url", None) or "env://"
    if not is_enabled() and (own := _read_config(config, place, {dist_url, config_url})):
        place, dist_url = own, config_url if dist_url == "env://" else dist_url
    rank, world_size, gpu = place or (0, 1, _variable("LOCAL_RANK"))
    if is_enabled():
        rank, world_size = get_rank(), get_world_size()
    if gpu is None:
        gpu = rank
    if torch.cuda.is_available():
        gpu %= torch.cuda.device_count()  # A scheduler may show each task only its own GPU.
        torch.cuda.set_device(gpu)
    elif dist_backend.lower() == "nccl":
        dist_backend = "gloo"

    if not is_enabled():
        if dist_url == "env://" and world_size > 1 and "MASTER_ADDR" not in os.environ:
            dist_url = config_url
        _start_group(dist_backend, dist_url, rank, world_size, gpu)
    if quiet_ranks:
        setup_for_distributed(rank == 0)
    if config is not None:
        config.gpu, config.rank, config.world_size = gpu, rank, world_size
        launched = place is not None or world_size > 1
        if hasattr(config, "distributed"):
            if launched:
                config.distributed = True
        else:
            with contextlib.suppress(AttributeError, ValueError):  # Its fields may be fixed.
                config.distributed = launched
    return gpu, rank, world_size


def _read_config(config: Any, launched: _Place | None, urls: set[str]) -> _Place | None:
    """Return the place that a script which starts its own ranks has put in its config."""

    def number(name: str) -> int | None:  # Scripts use -1 and None for "not set".
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value >= 0 else None

    rank, world_size = number("rank"), number("world_size") or 1
    is_spawned = multiprocessing.parent_process() is not None
    # Spawned ranks inherit the variables of the one task that srun started on their node.
    if world_size <= (launched[1] if launched else 1) or (launched and not is_spawned):
        return None
    has_address = urls != {"env://"} or "MASTER_ADDR" in os.environ
    if not is_spawned and (rank is None or (rank == 0 and not has_address)):
        return None  # These are only the defaults of the script's options.
    if rank is None or rank >= world_size:
        raise ValueError(
            f"the config gives rank {rank} and world size {world_size}; "
            "set its rank in each process that you start"
        )
    # One GPU for all is again a default, so a local rank of 0 says nothing.
    return rank, world_size, number("gpu") or number("local_rank") or None


def _read_environment() -> _Place | None:
    """Return the place that a launcher gave this process, or None if there was no launcher."""
    if "OMPI_COMM_WORLD_RANK" in os.environ and None in map(_variable, ("RANK", "WORLD_SIZE")):
        # Libraries such as DeepSpeed look for torchrun's names.
        for name, suffix in ("RANK", "RANK"), ("WORLD_SIZE", "SIZE"), ("LOCAL_RANK", "LOCAL_RANK"):
            if (value := _variable(f"OMPI_COMM_WORLD_{suffix}")) is not None:
                os.environ[name] = str(value)
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    local_rank = _variable("LOCAL_RANK")
    if (rank is None or world_size is None) and _under_srun():
        rank = _variable("SLURM_PROCID")
        world_size = _variable("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
        local_rank = _variable("SLURM_LOCALID")
        if rank == 0 and world_size is None:
            world_size = 1
    if (rank, world_size) in ((None, None), (None, 1), (0, None)):
        return None
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise ValueError(
            f"the environment gives rank {rank} and world size {world_size}; "
            "set both RANK and WORLD_SIZE, or start the script with torchrun or srun"
        )
    return rank, world_size, local_rank


def _variable(*names: str) -> int | None:
    """Return the first of these environment variables that is set."""
    for name in names:
        if text := os.environ.get(name):
            try:
                return int(text)
            except ValueError:
                raise ValueError(f"the variable {name} must be an integer, got {text!r}") from None
    return None


def _under_srun() -> bool:
    # An sbatch script is itself "task 0 of N", but nothing starts the others until srun does.
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    # So is the shell of `srun --pty`. An srun typed into it passes the port on to its tasks, which
    # differ from the shell's own children in their rank or in being the task's process.
    in_shell = (
        "SLURM_PTY_PORT" in os.environ
        and not _variable("SLURM_PROCID")
        and _variable("SLURM_TASK_PID") != os.getpid()
    )
    return "SLURM_PROCID" in os.environ and not (in_script or in_shell)


def _start_group(backend: str, url: str, rank: int, world_size: int, gpu: int) -> None:
    store: Any = None
    interfaces: set[str] = set()
    if url == "env://" and world_size == 1:
        store = torch.distributed.HashStore()
        # gloo and NCCL listen for peers even when there are none. Keep that off the network.
        if _LOOPBACK:
            interfaces = {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys()
    elif url == "env://" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        timeout = torch.distributed.default_pg_timeout
        store, _, _ = next(torch.distributed.rendezvous(url, rank, world_size, timeout=timeout))
        store = torch.distributed.PrefixStore(_name_attempt(store, rank, world_size), store)
    elif url == "env://" and _under_srun():
        for name, value in _slurm_meeting_point().items():
            os.environ.setdefault(name, value)
    os.environ.update(dict.fromkeys(interfaces, _LOOPBACK))
    try:
        meeting = {"init_method": url} if store is None else {"store": store}
        torch.distributed.init_process_group(backend, rank=rank, world_size=world_size, **meeting)
        torch.distributed.barrier(device_ids=[gpu] if backend.lower() == "nccl" else None)
    finally:
        for variable in interfaces:
            os.environ.pop(variable, None)


def _name_attempt(store: Any, rank: int, world_size: int) -> str:
    """Agree on a new prefix, since torchrun's store still has the addresses of dead ranks.

    ``TORCHELASTIC_RESTART_COUNT`` would not do: each node counts only its own failures.
    """
    if rank:
        name = store.get(f"pyutils/answer/{store.add('pyutils/asked', 1)}").decode()
        store.add(name, 1)
        return name
    name, answered = f"pyutils/attempt/{store.add('pyutils/attempts', 1)}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (joined := 1 + store.add(name, 0)) < world_size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {joined} of {world_size} ranks came within {store.timeout}")
        asked = store.add("pyutils/asked", 0)
        for ticket in range(answered + 1, asked + 1):
            store.set(f"pyutils/answer/{ticket}", name)
        answered = asked
        time.sleep(0.01)
    return name


def _slurm_meeting_point() -> dict[str, str]:
    """Return an address and a port that every task works out alike."""
    # Below Linux's ephemeral ports, and different for steps and jobs that may share a node.
    job, step = _variable("SLURM_JOB_ID") or 0, _variable("SLURM_STEP_ID") or 0
    point = {"MASTER_PORT": str(20000 + (job + 997 * step) % 10000)}
    if nodes := os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST"):
        # Task 0 runs on the first node: "gpu[03-05,09],big1" gives "gpu03".
        point["MASTER_ADDR"] = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    return point
