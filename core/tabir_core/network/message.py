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
    envelope: Envelope
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        """Tensors that wait on disk know their layout without being read."""
        return getattr(self.tensors, "layout", None) or layout_of(self.tensors)

    @property
    def size(self) -> int:
        if isinstance(self.tensors, dict):
            return len(self.envelope.body) + sum(tensor.nbytes for tensor in self.tensors.values())
        return len(self.envelope.body) + layout_bytes(self.layout)


def parse(kind: type[Proto], data: bytes) -> Proto:
    try:
        return kind.FromString(data)
    except protobuf.DecodeError as error:
        raise ProtocolError(f"the message is not a well-formed {kind.__name__}") from error
