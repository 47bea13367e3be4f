"""Validates the arguments of the Python API, with errors that name the argument."""

import functools
import inspect
import operator
import os
import typing
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from pathlib import Path
from types import NoneType
from typing import Any, Literal

import msgspec

from charrnn import config
from charrnn.errors import SettingError, convert_os_errors, format_option_name

_PLAIN_DATA = {Any, Literal, NoneType, bool, float, int, str}
_MAX_FILE_NAME_LENGTH = 255


def validate_arguments[F: Callable[..., Any]](
    options: type[msgspec.Struct] | None = None, *, without: Sequence[str] = ()
) -> Callable[[F], F]:
    """Validates a function's arguments against their annotations, and converts each `OSError`.

    The fields of `options`, apart from those in `without`, replace `**` in the signature.
    """

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        parameters = signature.parameters

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise SettingError(f"{function.__name__}(): {error}") from None
            for name, value in bound.arguments.items():
                bound.arguments[name] = _validate(name, value, parameters[name].annotation)
            with convert_os_errors():
                result = function(*bound.args, **bound.kwargs)
            return _convert_errors_lazily(result) if inspect.isgenerator(result) else result

        if options:
            explicit = list(parameters.values())[:-1]
            implicit = _build_parameters(options, excluded={*parameters, *without})
            wrapper.__signature__ = signature.replace(parameters=[*explicit, *implicit])  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _build_parameters(options: type[msgspec.Struct], excluded: set[str]) -> Iterator[Parameter]:
    for field in msgspec.structs.fields(options):
        types, default = config.get_union_members(field.type), field.default
        if options is config.Config:  # an unset setting comes from the preset or is derived
            types += [str, None] if field.name in config.SHORT_FORMS else [None]
            default = None
        if field.name not in excluded:
            hint = functools.reduce(operator.or_, types)
            yield Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=hint)


def _validate(name: str, value: Any, hint: Any) -> Any:
    """msgspec validates plain data. It cannot convert paths, models, callbacks or iterators."""
    option = format_option_name(name)
    types = {typing.get_origin(type_) or type_: type_ for type_ in config.get_union_members(hint)}
    if types.keys() <= _PLAIN_DATA:
        return config.convert(option, value, hint)
    if Path in types and isinstance(value, os.PathLike):
        return Path(value)
    if isinstance(value, bytes) or not isinstance(value, tuple(types)):
        expected = " or ".join(member.__name__ for member in types if member is not NoneType)
        raise SettingError(f"bad {option}: expected {expected}, got {type(value).__name__}")
    if Path in types and str in types and isinstance(value, Sequence):
        if not isinstance(value, str):
            return [_validate(name, item, *typing.get_args(types[Sequence])) for item in value]
        if not _is_path(value):
            raise SettingError(
                f"bad {option}: expected a path, got text that starts {value[:30]!r}"
            )
    return value


def _is_path(value: str) -> bool:
    """Distinguishes a path or a URL from a file's content."""
    file_name = value.rpartition("/")[2].partition("?")[0]
    is_prose = len(file_name) > _MAX_FILE_NAME_LENGTH and " " in value
    return not (is_prose or "\0" in value or ("\n" in value and not os.path.lexists(value)))


def _convert_errors_lazily[T](results: Iterator[T]) -> Iterator[T]:
    with convert_os_errors():
        yield from results
