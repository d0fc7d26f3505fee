"""Which of a model's tensors are trained, which are averaged, and which never travel."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tabir_core.errors import InputError
from tabir_core.tensors import as_type, layout_of, tensors_hash


def widen(tensor: Tensor) -> Tensor:
    """Half precision is for a model's own arithmetic. Whatever is summed or stepped is at least float32."""
    kind = tensor.dtype
    return as_type(
        tensor, (kind if kind is torch.float64 else torch.float32) if kind.is_floating_point else torch.int64
    )


@dataclass(frozen=True)
class Manifest:
    """Names in the model's state dict, by role. A tied tensor appears once, under its first name."""

    trainable: tuple[str, ...]
    buffers: tuple[str, ...]
    frozen: tuple[str, ...]

    @classmethod
    def of(cls, module: nn.Module, *, share_buffers: bool) -> "Manifest":
        """Buffers hold statistics that no noise protects, so under DP they are not shared."""
        trainable, buffers, frozen, seen = list[str](), list[str](), list[str](), set[int]()
        for name, tensor in module.state_dict(keep_vars=True).items():
            if nn.parameter.is_lazy(tensor):
                layer = type(module.get_submodule(name.rpartition(".")[0])).__name__
                raise InputError(
                    f"The model's {name} has no shape yet, since {layer} is lazy. Use a layer with its sizes given."
                )
            if not isinstance(tensor, Tensor) or tensor.is_complex():
                raise InputError(f"The model's {name} is complex or not a tensor. Use a real one.")
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            if isinstance(tensor, nn.Parameter):
                (trainable if tensor.requires_grad else frozen).append(name)
            else:
                is_mask = tensor.dtype == torch.bool or not tensor.isfinite().all()
                (buffers if share_buffers and not is_mask else frozen).append(name)
        if not trainable:
            raise InputError("The model has no trainable parameters. Unfreeze the layers that should learn.")
        return cls(tuple(trainable), tuple(buffers), tuple(frozen))

    def terms(self, module: nn.Module) -> dict[str, object]:
        state = module.state_dict()
        layout = layout_of(state)
        return {
            "the model's trainable tensors": {name: str(layout[name]) for name in self.trainable},
            "the model's buffers": {name: str(layout[name]) for name in self.buffers},
            "the model's frozen weights": tensors_hash({name: state[name] for name in self.frozen}),
        }
