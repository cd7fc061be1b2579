"""Turning each overload of a torch collective into its long form: lists of tensors, and options.

Ranks may use different overloads for one call. A short form takes a single tensor where the long
form takes a list, and the options' fields one by one.
"""

from typing import Any, TypeVar

from torch import Tensor
from torch._C import _distributed_c10d as c10d

T = TypeVar("T")
Tensors = Tensor | list[Tensor] | None

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
# The parameters that follow the tensors in a short form. The other collectives have only `timeout`.
_SHORT_FORMS: dict[type, tuple[str, ...]] = {
    c10d.AllreduceOptions: ("op", "timeout"),
    c10d.ReduceOptions: ("root", "op", "timeout"),
    c10d.BroadcastOptions: ("root", "timeout"),
    c10d.ReduceScatterOptions: ("op", "timeout"),
}


def options(kind: type[T], arguments: tuple[object, ...], named: dict[str, object]) -> T:
    """Return the options of a call, given the arguments that follow its tensors."""
    given = arguments[0] if arguments else named.get("opts")
    if isinstance(given, kind):
        return given
    made, parameters = kind(), _SHORT_FORMS.get(kind, ("timeout",))
    values = dict(zip(parameters, arguments, strict=False)) | named
    if len(arguments) > len(parameters) or values.keys() - {*parameters, "opts"}:
        raise TypeError(f"after its tensors, this call takes options, or {', '.join(parameters)}")
    for name in parameters:
        if values.get(name) is not None:
            setattr(made, _FIELDS[name], values[name])
    return made


def in_place(
    kind: type[T], tensors: Tensors = None, *rest: object, tensor: Tensors = None, **named: object
) -> tuple[list[Tensor], T]:
    """Return the long form of an allreduce, reduce or broadcast, whose options are of this kind."""
    return _as_list(tensors, tensor), options(kind, rest, named)


def allgather(
    output_tensors: Any, input_tensors: Tensors = None, *rest: object, **named: Any
) -> tuple[list[list[Tensor]], list[Tensor], c10d.AllgatherOptions]:
    is_short = input_tensors is None or isinstance(input_tensors, Tensor)
    outputs = [output_tensors] if is_short else output_tensors
    inputs = _as_list(input_tensors, named.pop("input_tensor", None))
    return outputs, inputs, options(c10d.AllgatherOptions, rest, named)


def reduce_scatter(
    output_tensors: Tensors = None, input_tensors: Any = None, *rest: object, **named: Any
) -> tuple[list[Tensor], list[list[Tensor]], c10d.ReduceScatterOptions]:
    is_short = output_tensors is None or isinstance(output_tensors, Tensor)
    outputs = _as_list(output_tensors, named.pop("output", None))
    inputs = [_as_list(input_tensors, named.pop("input", None))] if is_short else input_tensors
    return outputs, inputs, options(c10d.ReduceScatterOptions, rest, named)


def _as_list(tensors: Tensors, by_keyword: Tensors) -> list[Tensor]:
    given = by_keyword if tensors is None else tensors
    if given is None:
        raise TypeError("this call needs a tensor, or a list of tensors")
    return [given] if isinstance(given, Tensor) else [*given]
