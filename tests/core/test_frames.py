import pytest
import torch
from torch.testing import assert_close

from tabir_core.errors import ProtocolError
from tabir_core.network.frames import FRAME_DATA, MAX_FRAME, Assembler, MemorySink, to_frames
from tabir_core.network.message import Message
from tabir_protos import federation_pb2 as wire
from tabir_server.spool import Spool, SpoolFiles

TENSORS = {
    "odd": torch.arange(3, dtype=torch.uint8),
    "large": torch.arange(700_001, dtype=torch.float32),
    "empty": torch.zeros(0, 3),
    "scalar": torch.tensor(2**60 + 1),
    "transposed": torch.arange(6.0, dtype=torch.float64).view(2, 3).T,
    "last": torch.zeros(0),
}


def assemble(frames, sink=MemorySink):
    assembler = Assembler(lambda envelope, layout: sink(layout))
    return [assembler.feed(frame) for frame in frames][-1]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("body", [0, FRAME_DATA - 9, FRAME_DATA - 8, FRAME_DATA - 7, 3 * FRAME_DATA])
@pytest.mark.parametrize("tensors", [{}, TENSORS])
def test_a_message_comes_through_whole_in_frames_within_the_cap(tmp_path, tensors, body, on_disk):
    envelope = wire.Envelope(id="id", body=b"x" * body)
    frames = list(to_frames(Message(envelope, tensors)))
    received = assemble(frames, (lambda layout: Spool(layout, SpoolFiles(tmp_path))) if on_disk else MemorySink)

    assert max(map(len, frames)) <= MAX_FRAME
    assert received.envelope == envelope
    assert_close(dict(received.tensors), tensors, atol=0, rtol=0)


def flipped(frame):
    return frame[:-1] + bytes([frame[-1] ^ 1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a, b, c: [a, flipped(b), c], "checksum"),
        (lambda a, b, c: [a, c], "shorter"),
        (lambda a, b, c: [a, b, b, c], "longer"),
        (lambda a, b, c: [b, a, c], "an envelope must have"),
        (lambda a, b, c: [a, b"", b, c], "not full"),
    ],
)
def test_frames_that_are_altered_lost_repeated_or_reordered(spoil, message):
    with pytest.raises(ProtocolError, match=message):
        assemble(spoil(*to_frames(Message(wire.Envelope(id="id"), TENSORS))))
