"""Subclasses that add our overrides to a class and keep its name."""

from typing import SupportsIndex

from torch import nn

_DERIVED: dict[tuple[type, ...], type] = {}  # By bases.


def derive(stock: type, *bases: type) -> type:
    """The class with these `bases`, among which is `stock`. Checkpoints, PEFT and exports know it by `stock`'s name."""

    def reduce(module: nn.Module, protocol: SupportsIndex) -> object:
        """Pickle would look the class up by name, and find `stock`."""
        if type(module) is not _DERIVED[bases]:
            return object.__reduce_ex__(module, protocol)
        return _empty_instance, (stock, *bases), module.__getstate__()

    if bases not in _DERIVED:
        namespace = {"__module__": stock.__module__, "__doc__": stock.__doc__, "__reduce_ex__": reduce}
        _DERIVED[bases] = type(stock.__name__, bases, namespace | {"stock_class": stock})
    return _DERIVED[bases]


def _empty_instance(*classes: type) -> nn.Module:
    return object.__new__(derive(*classes))


def stock_type(module: nn.Module) -> type[nn.Module]:
    """The class of `module` without our overrides."""
    return vars(type(module)).get("stock_class", type(module))


def set_override(module: nn.Module, override: type[nn.Module], wanted: bool = True) -> None:
    """Give `module` the methods of `override`, or take them away again."""
    stock = stock_type(module)
    if not issubclass(stock, override):  # FSDP subclasses a module's class, override and all.
        module.__class__ = derive(stock, override, stock) if wanted else stock
