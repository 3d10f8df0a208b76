"""What a forward gets in place of its tensors, its module, and all else that could change.

Python code can pass a stand-in to an operation. Whatever would let it look inside, and so take
another branch on another day, is refused.
"""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, nn

if TYPE_CHECKING:
    from .closed_world import ClosedWorld


class StandIn:
    """Stands for something that cannot be looked at, such as a dtype. The others build on it."""

    __slots__ = ("cn_value", "cn_what", "cn_world")
    cn_world: "ClosedWorld"
    cn_value: Any
    cn_what: str  # words for a refusal

    def __init__(self, world: "ClosedWorld", value: Any, what: str) -> None:
        object.__setattr__(self, "cn_world", world)
        object.__setattr__(self, "cn_value", value)
        object.__setattr__(self, "cn_what", what)

    def cn_refuse(self, *_: Any) -> Any:
        self.cn_world.refuse(f"its Python code depends on {self.cn_what}")

    __bool__ = __int__ = __float__ = __index__ = __hash__ = __str__ = __format__ = cn_refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __mod__ = cn_refuse
    __len__ = __iter__ = __getattr__ = cn_refuse

    def __setattr__(self, name: str, value: Any) -> None:
        self.cn_world.refuse(f"it writes to {name}")


def real(value: Any) -> Any:
    """Take the stand-ins off a value, or off those in a tuple or list."""
    if type(value) in (tuple, list):
        return type(value)(map(real, value))
    return value.cn_value if issubclass(type(value), StandIn) else value


class NumberStandIn(StandIn):
    """A free size, a live setting, a tensor's `item()`, or the result of arithmetic on those."""

    def __eq__(self, other: object) -> Any:
        # Each free size has one stand-in, so this holds for an axis and itself at every size.
        return self is other or self.cn_refuse()

    def __floordiv__(self, other: Any) -> Any:
        """Allow the exact division of a size, as in `x.numel() // channels`."""
        quotient, rest = divmod(self.cn_value, real(other))
        if rest or not self.cn_world.is_size(self):
            self.cn_refuse()
        return self.cn_world.size(quotient)


class TensorStandIn(StandIn):
    """It shows its number of axes, whether it is complex, and the sizes that are not free."""

    def __getattr__(self, name: str) -> Any:
        world, x = self.cn_world, self.cn_value
        if name in ("ndim", "dim", "ndimension", "is_complex"):
            return getattr(x, name)
        if name in ("shape", "size"):
            shape = tuple(map(world.size, x.shape))
            return (
                shape if name == "shape" else lambda dim=None: shape if dim is None else shape[dim]
            )
        if name in ("numel", "nelement"):
            return lambda: world.size(x.numel())
        if name == "item":
            return lambda: NumberStandIn(world, x.item(), "a tensor's values")
        if name in ("dtype", "device"):
            return StandIn(world, getattr(x, name), f"a {name}")
        if not hasattr(Tensor, name):
            world.refuse(f"it looks for the attribute {name} on a tensor")
        if callable(method := getattr(Tensor, name)):
            return partial(world.operate, name, method, self)
        return world.operate(name, operator.attrgetter(name), self)

    def __iter__(self) -> Iterator[Any]:
        yield from self.unbind(0)

    def __getitem__(self, index: Any) -> Any:
        return self.cn_world.operate("index", operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.cn_world.operate("index", operator.setitem, self, index, value)


def _operator(name: str, function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: StandIn, *other: Any) -> Any:
        operands = (*other, self) if is_reflected else (self, *other)
        return self.cn_world.operate(name, function, *operands)

    return method


for _kind in (NumberStandIn, TensorStandIn):
    for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
        setattr(_kind, f"__{_name}__", _operator(_name, getattr(operator, _name)))
        setattr(_kind, f"__r{_name}__", _operator(_name, getattr(operator, _name), True))
        setattr(_kind, f"__i{_name}__", _operator(_name, getattr(operator, f"i{_name}")))
    setattr(_kind, "__neg__", _operator("neg", operator.neg))  # noqa: B010
for _name in ("abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(TensorStandIn, f"__{_name}__", _operator(_name, getattr(operator, _name)))


class FunctionStandIn(StandIn):
    """A function or a builtin. `cn_call` runs in its place."""

    cn_call: Callable[..., Any]

    def __init__(self, world: "ClosedWorld", value: Any, call: Callable[..., Any]) -> None:
        super().__init__(world, value, "a function as an object")
        object.__setattr__(self, "cn_call", call)

    def __bool__(self) -> bool:
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.cn_call(*args, **kwargs)


class NamespaceStandIn(StandIn):
    """A Python module, a class or an object with settings. It can only be read."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("cn_"):
            return object.__getattribute__(self, name)
        return self.cn_world.read_attribute(self.cn_value, name)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.cn_world.refuse(f"it calls {self.cn_what}")

    def __eq__(self, other: object) -> Any:
        """Compare two classes. Which class of tensor a value has is not guarded."""
        kinds = real([self, other])
        if not all(isinstance(kind, type) for kind in kinds) or all(
            issubclass(k, Tensor) for k in kinds
        ):
            self.cn_refuse()
        return kinds[0] is kinds[1]

    __hash__ = StandIn.__hash__


class ModuleStandIn(NamespaceStandIn):
    """The module, or one inside it."""

    cn_path: tuple[str, ...]

    def __init__(self, world: "ClosedWorld", module: nn.Module, path: tuple[str, ...]) -> None:
        super().__init__(world, module, "a module as an object")
        object.__setattr__(self, "cn_path", path)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("cn_"):
            return object.__getattribute__(self, name)
        return self.cn_world.read_member(self, name)

    def __bool__(self) -> bool:
        kind = type(self.cn_value)
        return not (hasattr(kind, "__len__") or hasattr(kind, "__bool__")) or self.cn_refuse()

    def __setattr__(self, name: str, value: Any) -> None:
        buffers = self.cn_value._buffers
        if buffers.get(name) is None or type(value) is not TensorStandIn:
            self.cn_world.refuse(f"it writes to self.{name}, which is no buffer")
        self.cn_world.guard.note(self.cn_value, self.cn_path, name)
        buffers[name] = real(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.cn_world.guard.members[self.cn_path].is_called = True
        return self.forward(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        if type(self.cn_value) not in (nn.ModuleList, nn.Sequential):
            self.cn_refuse()
        names = self.cn_world.guard.members[self.cn_path].children = list(self.cn_value._modules)
        return iter([getattr(self, name) for name in names])

    def __getitem__(self, key: Any) -> Any:
        is_dict = type(self.cn_value) is nn.ModuleDict
        return getattr(self, key) if is_dict else [*iter(self)][key]
