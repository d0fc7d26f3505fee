"""A message between a coordinator and a site, whatever carries it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from google.protobuf import message as protobuf
from torch import Tensor

from tabir_core.errors import ProtocolError
from tabir_core.tensors import Layout, layout_bytes, layout_of
from tabir_protos.federation_pb2 import Envelope

Proto = TypeVar("Proto", bound=protobuf.Message)


@dataclass(frozen=True)
class Message:
    """A protobuf envelope, and the named tensors that are sent with it."""

    envelope: Envelope
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        """The tensors' shapes and dtypes. Tensors that are spooled on disk are not read for this."""
        return getattr(self.tensors, "layout", None) or layout_of(self.tensors)

    @property
    def size(self) -> int:
        """The size in bytes of the envelope's body and the tensors."""
        if isinstance(self.tensors, dict):
            return len(self.envelope.body) + sum(tensor.nbytes for tensor in self.tensors.values())
        return len(self.envelope.body) + layout_bytes(self.layout)


def parse(kind: type[Proto], data: bytes) -> Proto:
    """Parses a protobuf message of this kind. Raises ProtocolError if it is malformed."""
    try:
        return kind.FromString(data)
    except protobuf.DecodeError as error:
        raise ProtocolError(f"the message is not a well-formed {kind.__name__}") from error
