"""The secure aggregation hook: a site half that protects a contribution, and a coordinator half that recovers the sum.

The halves hold a conversation. The site speaks first, in answer to the round's broadcast; after that the coordinator
asks and the site answers, for as many phases as the method needs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from torch import Tensor

from tabir_core.network.identity import Identity
from tabir_core.tensors import Layout, Tensors, layout_bytes


class AttemptError(Exception):
    """This attempt yields no sum. The coordinator may try the round again."""


@dataclass(frozen=True)
class Payload:
    body: bytes = b""
    tensors: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Attempt:
    """One try at a round, as one party sees it."""

    cohort: tuple[str, ...]
    cohort_weight: int
    quorum: int
    # Of a contribution.
    layout: Layout
    identity: Identity
    # A hash of the job, run, round, attempt, cohort and broadcast: equal only among parties that were shown the same.
    binding: Callable[[], bytes]
    # Whether a contribution is multiplied by its site's weight. It is not with shared noise, which only masking has.
    weighted: bool = True


@dataclass(frozen=True)
class Sum:
    # The sum over `sites`, divided by `weight`.
    mean: Tensors
    weight: int
    sites: tuple[str, ...]
    # Each site's weight and contribution, where the task asked for them and the method can reveal them.
    singles: Mapping[str, tuple[int, Tensors]] = field(default_factory=dict)


# Takes a site's answer. If it raises ProtocolError, the site is told why and counts as dropped.
Receiver = Callable[[str, Payload], None]


class Conversation(Protocol):
    """The coordinator's line to the cohort. Each phase returns who answered, or raises AttemptError below quorum."""

    @property
    def weights(self) -> Mapping[str, int]: ...

    @property
    def keep_singles(self) -> bool: ...

    def open(self, receive: Receiver, expect: Layout | None = None) -> list[str]:
        """Sends the broadcast. `expect` is the tensors that an answer must hold; by default none."""

    def ask(
        self, requests: Mapping[str, Payload], receive: Receiver, expect: Layout | None = None, least: int | None = None
    ) -> list[str]:
        """`least` takes the quorum's place, for a phase that needs only some of the sites."""


class Aggregation(ABC):
    reveals_single_updates: ClassVar[bool] = False
    # A job with a lower quorum is refused.
    least_quorum: ClassVar[int] = 1
    # Whether a site may take part only with `attempt.identity.shared_key`.
    needs_shared_key: ClassVar[bool] = False

    @abstractmethod
    def protect(self, attempt: Attempt, contribution: Tensors, weight: int) -> Generator[Payload, Payload, None]:
        """Yields each answer and receives the next request. Raising ProtocolError leaves the attempt."""

    @abstractmethod
    def recover(self, attempt: Attempt, sites: Conversation) -> Sum: ...

    def largest_request(self, layout: Layout) -> int:
        """The most bytes of tensors that `recover` sends to a site at once."""
        return layout_bytes(layout)

    def check_site(self) -> None:  # noqa: B027 (it is optional)
        """Raises InputError at start-up if this machine lacks something that `protect` needs."""

    def describe(self, layout: Layout) -> str:
        """What `tabir check` should tell a site's operator about this method, if anything."""
        return ""
