"""Subclasses that add our overrides to a class and keep its name."""

from collections.abc import Hashable
from functools import cache
from typing import Any, SupportsIndex, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def derive(stock: type[Module], *bases: type[nn.Module]) -> type[Module]:
    """The class with these `bases`, among which is `stock`. Checkpoints, PEFT and exports know it by `stock`'s name."""
    return _derive(stock, bases)


@cache
def _derive(stock: Any, bases: tuple[type, ...]) -> Any:
    def reduce(module: nn.Module, protocol: SupportsIndex) -> Any:
        """Pickle would look the class up by name, and find `stock`."""
        if type(module) is not derived:
            return object.__reduce_ex__(module, protocol)
        return _empty_instance, (stock, bases), module.__getstate__()

    namespace = {"__module__": stock.__module__, "__doc__": stock.__doc__, "__reduce_ex__": reduce}
    derived = type(stock.__name__, bases, namespace | {"stock_class": stock})
    return derived


def _empty_instance(stock: Hashable, bases: tuple[type, ...]) -> nn.Module:
    return object.__new__(_derive(stock, bases))


def stock_type(module: nn.Module) -> type[nn.Module]:
    """The class of `module` without our overrides."""
    return vars(type(module)).get("stock_class", type(module))


def set_override(module: nn.Module, override: type[nn.Module], wanted: bool = True) -> None:
    """Give `module` the methods of `override`, or take them away again."""
    stock = stock_type(module)
    module.__class__ = derive(stock, override, stock) if wanted else stock
