"""Recognises a model that is only a sequence of torch's own layers, about which more can be taken for granted."""

from torch import nn

_POINTWISE = (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d)
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.GroupNorm, nn.LayerNorm)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_stock_chain(module: nn.Module) -> bool:
    """Returns whether the model consists only of known torch layers in sequence, with no hooks.

    Such a model runs no code of the user's, keeps no state, and treats each row of a batch by itself.
    """
    has_global_hooks = any(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS)
    return not has_global_hooks and all(map(_is_stock, module.modules()))


def _is_stock(layer: nn.Module) -> bool:
    if any(getattr(layer, kind) for kind in _HOOKS) or any(map(callable, vars(layer).values())):
        return False
    if type(layer) is nn.Flatten:
        return layer.start_dim > 0
    if type(layer) is nn.Unflatten:
        return isinstance(layer.dim, int) and layer.dim > 0
    return type(layer) in (nn.Sequential, nn.Dropout, *_POINTWISE, *_POOLS, *_WEIGHTED)
