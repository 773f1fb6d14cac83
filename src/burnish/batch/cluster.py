"""The devices of a Ray cluster, as one worker that takes several calls at once and outlives the loss of some.

Burnish only joins a cluster that the user has started. Results return to this process, which alone writes them.
"""

import logging
import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

from burnish.batch.seat import Seat
from burnish.core import source
from burnish.core.device import Card, resolve_device
from burnish.core.errors import BurnishError, summarize
from burnish.core.extras import imported
from burnish.core.progress import Progress
from burnish.core.version import __version__
from burnish.judge.workers import WorkerError
from burnish.search.tuner import machine_name

Result = TypeVar("Result")
Facts = Mapping[str, str]

_CONNECTING_S = 10
_ADMISSION_S = 600  # mostly for importing PyTorch, perhaps over a network
_CLOSING_S = 10
_RESOURCE_STEPS = 10_000  # into which Ray can divide a GPU or a core
_MOST_LOSSES = 3  # under one call, which is then taken to be their cause


@dataclass(frozen=True)
class Order:
    """What a command needs of a cluster."""

    address: str
    device: str
    files: Sequence[Path]
    """Those that every node must have, at the same paths."""


@contextmanager
def joined(
    order: Order, preload: Callable[[], object], jobs: int, reuse: bool, progress: Progress
) -> Iterator["Cluster"]:
    """Its workers have called `preload`, and a device like this machine's, since figures are never mixed."""
    if ":" in order.device:
        raise BurnishError(f"With --ray, the cluster assigns the GPUs. Write --device cuda, not {order.device}.")
    kind = resolve_device(order.device).type
    with connected(order.address) as ray:
        if order.device == "auto" and kind == "cpu" and ray.cluster_resources().get("GPU"):
            raise BurnishError(
                "The cluster has GPUs, and this machine has none. Run the command on a node with one, "
                "or pass --device cpu."
            )
        facts = partial(_facts, kind, sorted({path.absolute() for path in order.files}))
        with closing(Cluster(ray, facts, reuse, progress)) as cluster:
            cluster.take_seats(preload, "GPU" if kind == "cuda" else "CPU", jobs)
            yield cluster


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Gives the module `ray`."""
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a late call would start a cluster
    ray = imported("ray", "--ray")
    if address != "auto":
        _knock(address)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise BurnishError(
            f"Cannot join the Ray cluster at {address}: {summarize(error)}. Run the command on one of its nodes."
        ) from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray would start a cluster of its own for some words, and try an address that is closed for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port and parts.netloc == address):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECTING_S).close()
    except ValueError:
        raise BurnishError(f"--ray takes the HOST:PORT of a running cluster, or auto, not {address!r}.") from None
    except OSError as error:
        cause = error.strerror or error
        raise BurnishError(f"No Ray cluster answers at {address}: {cause}. Start one with `ray start`.") from None


def _facts(device: str, paths: Sequence[Path]) -> Facts:
    """All in which a node must agree with this machine."""
    facts = {"Burnish": __version__, "machine": machine_name(Card.of(resolve_device(device)))}
    for path in paths:
        try:
            files = sorted(filter(_is_text, path.iterdir())) if path.is_dir() else [path]
            facts[f"copy of {path}"] = source.digest([(file.name, file.read_bytes()) for file in files])
        except OSError:
            facts[f"copy of {path}"] = "missing"
    return facts


def _is_text(path: Path) -> bool:
    return path.suffix in (".py", ".yml", ".json", ".cu", ".cuh", ".cpp", ".h") and path.is_file()


@dataclass(eq=False)
class _Member:
    node: str
    actor: Any
    is_free: bool = False
    """It is not until it has been admitted."""


class Cluster:
    """Workers that share a device take turns to time, through the lock that local processes use."""

    def __init__(self, ray: Any, facts: Callable[[], Facts], reuse: bool, progress: Progress) -> None:
        self.width = 0
        """The most calls that can be in progress."""
        self._ray, self._facts, self._reuse, self._progress = ray, facts, reuse, progress
        self._members: list[_Member] = []
        self._last_loss, self._asking = "", 0
        self._changed = threading.Condition()

    def take_seats(self, preload: Callable[[], object], kind: Literal["GPU", "CPU"], jobs: int) -> None:
        """`jobs` on each GPU, or on each node's CPU. Returns when one is ready. The others join as they become so."""
        ray, ours = self._ray, self._facts()
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        for node in ray.nodes():
            count = int(node["Resources"].get(kind, 0)) * node["Alive"]
            devices, share = (count, 1 / jobs) if kind == "GPU" else (min(count, 1), count / jobs)
            share = int(share) or int(share * _RESOURCE_STEPS) / _RESOURCE_STEPS
            needs = {"num_cpus": 0} | {f"num_{kind.lower()}s": share}
            seat = ray.remote(Seat).options(**needs, scheduling_strategy=on_node(node["NodeID"], soft=False))
            for _ in range(devices * jobs):
                actor = seat.remote(pickle.dumps(preload), os.environ.get("OMP_NUM_THREADS"))
                self._members.append(_Member(node["NodeManagerHostname"], actor))
        if not self._members:
            raise BurnishError(f"The Ray cluster has no node with a {kind}. Add one with `ray start --address`.")
        self.width = len(self._members)
        self._progress(f"asking Ray for {self.width} worker(s); one whose {kind} is busy joins when that is free")
        for member in list(self._members):
            threading.Thread(target=self._admit, args=(member, ours), daemon=True).start()
        with self._vacancy():
            pass

    def call(self, function: Callable[..., Result], *args: Any, timeout: float) -> Result:
        """As `Worker.call`, from any thread. A call whose worker is lost starts again on another."""
        losses = 0
        while losses < _MOST_LOSSES:
            with self._vacancy() as member:
                try:
                    self._get(member.actor.ping)  # one that was lost while idle does not count against this call
                    losses += 1
                    return self._ask(member, function, *args, timeout=timeout)
                except self._ray.exceptions.RayError as error:
                    self._dismiss(member, f"was lost ({type(error).__name__})")
        raise WorkerError(f"{losses} of the cluster's workers were lost while they ran it")

    def close(self) -> None:
        """Calls in progress fail."""
        with self._changed:
            members, self._members = self._members, []
            for member in members:
                self._ray.kill(member.actor)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._asking, _CLOSING_S)  # none may be inside Ray as it shuts down

    def _ask(self, member: _Member, function: Callable[..., Result], *args: Any, timeout: float) -> Result:
        reply = self._get(member.actor.call, pickle.dumps((function, args)), timeout, self._reuse)
        if isinstance(result := pickle.loads(reply), BurnishError | WorkerError):
            raise result
        return result  # type: ignore[no-any-return]

    def _get(self, method: Any, *args: Any) -> Any:
        with self._changed:
            self._asking += 1
        try:
            return self._ray.get(method.remote(*args))
        finally:
            with self._changed:
                self._asking -= 1
                self._changed.notify_all()

    def _admit(self, member: _Member, ours: Facts) -> None:
        try:
            theirs = self._ask(member, self._facts, timeout=_ADMISSION_S)
            differences = (name for name in ours if theirs.get(name) != ours[name])
            fault = next((f"its {name} is {theirs.get(name)}, and here {ours[name]}" for name in differences), None)
        except Exception as error:
            fault = summarize(error, 600)
        if fault:
            self._dismiss(member, f"is left out: {fault}")
        else:
            self._release(member)

    @contextmanager
    def _vacancy(self) -> Iterator[_Member]:
        with self._changed:
            self._changed.wait_for(lambda: not self._members or any(each.is_free for each in self._members))
            if not self._members:
                raise BurnishError(
                    f"The Ray cluster has no worker left. The last one {self._last_loss.rstrip('.')}. "
                    "Once it has one, the same command resumes."
                )
            member = next(each for each in self._members if each.is_free)
            member.is_free = False
        try:
            yield member
        finally:
            self._release(member)

    def _release(self, member: _Member) -> None:
        with self._changed:
            member.is_free = True
            self._changed.notify_all()

    def _dismiss(self, member: _Member, why: str) -> None:
        with self._changed:
            if member in self._members:
                self._members.remove(member)
                self._last_loss = f"on {member.node} {why}"
                self._progress(f"a worker {self._last_loss}; {len(self._members)} left")
                self._ray.kill(member.actor)
                self._changed.notify_all()
