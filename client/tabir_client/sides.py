"""Which records a site trains on and which it holds out, so that it can tell whether any may have changed sides."""

from typing import NamedTuple, Self

from tabir_core.data.comparing import checksum_of
from tabir_core.data.records import Records


class Sides(NamedTuple):
    """The hashes of two sets that were found to share no record. They never leave the site."""

    training: str
    held_out: str

    @classmethod
    def of(cls, training: Records, held_out: Records | None) -> Self:
        return cls(checksum_of(training), checksum_of(held_out) if held_out else "")

    def agrees_with(self, other: "Sides") -> bool:
        """A set that stayed the same was checked against both versions of the other, so no record has crossed."""
        return self.training == other.training or self.held_out == other.held_out
