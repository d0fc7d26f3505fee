"""LSTMs and GRUs unrolled into linear layers, since torch's fused ones neither run under vmap nor show their steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

State = tuple[Tensor, ...]


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    i, f, g, o = (from_input + from_hidden).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (r_x, z_x, n_x), (r_h, z_h, n_h) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    r, z = (r_x + r_h).sigmoid(), (z_x + z_h).sigmoid()
    return ((1 - z) * (n_x + r * n_h).tanh() + z * state[0],)


def _unrolled(
    cell: Callable[[Tensor, Tensor, State], State],
    inputs: Tensor,
    initial: Tensor | State,
    parameters: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    """Runs a recurrent layer step by step, with the arguments of `torch.lstm` or `torch.gru`.

    Packed sequences are not supported.
    """
    directions, count = 1 + bidirectional, 2 + 2 * has_bias
    if len(parameters) != layers * directions * count:
        raise NotImplementedError("a projection, or packed sequences")
    initial = (initial,) if isinstance(initial, Tensor) else initial
    time, finals = int(batch_first), []
    for layer in range(layers):
        inputs, outputs = functional.dropout(inputs, dropout, training and layer > 0), []
        for index in range(layer * directions, (layer + 1) * directions):
            w_x, w_h, *biases = parameters[index * count : (index + 1) * count]
            b_x, b_h = biases or (None, None)
            order = -1 if index % directions else 1
            state, hidden = tuple(part[index] for part in initial), []
            for step in functional.linear(inputs, w_x, b_x).unbind(time)[::order]:
                state = cell(step, functional.linear(state[0], w_h, b_h), state)
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[::order], time))
            finals.append(state)
        inputs = torch.cat(outputs, -1)
    return inputs, *(torch.stack(parts) for parts in zip(*finals, strict=True))


UNROLLED: dict[Any, Callable[..., State]] = {
    torch.lstm: partial(_unrolled, _lstm_cell),
    torch.gru: partial(_unrolled, _gru_cell),
}
