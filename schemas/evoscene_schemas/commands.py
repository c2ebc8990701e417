"""The checks that all of EvoScene's commands make on their arguments.

The reader does not import this module, and so does not need typer.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

from evoscene_schemas.errors import EvoSceneError, plain_errors


class StrictCommand(TyperCommand):
    """Refuses arguments that typer would drop or misread without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parses the arguments as typer does, checks them, and expands the tilde in paths."""
        # Only the raw parser tells what was typed, and how often.
        raw_values, _, given_parameters = self.make_parser(ctx).parse_args(list(args))
        remaining_args = super().parse_args(ctx, list(args))
        with plain_errors():
            _check_utf8(args)
            _check_no_repeats(given_parameters)
            _check_paths_are_local(given_parameters, raw_values)
        for name, value in ctx.params.items():
            if isinstance(value, Path):
                # The shell leaves the tilde of --out=~/run as it is.
                ctx.params[name] = value.expanduser()
        return remaining_args


def _check_utf8(args: Sequence[str]) -> None:
    for text in args:
        # Python turns each byte that is not UTF-8 into a character of this range.
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise EvoSceneError(f"{text!a} is not UTF-8. Rename it, or give it through a link.")


def _check_no_repeats(given_parameters: Sequence[Any]) -> None:
    for option, count in Counter(given_parameters).items():
        if count > 1 and not option.multiple:
            raise EvoSceneError(
                f"{option.opts[0]} is given {count} times. Give it once; a list is written with commas."
            )


def _check_paths_are_local(given_parameters: Sequence[Any], raw_values: Mapping[Any, Any]) -> None:
    for parameter in given_parameters:
        text = str(raw_values[parameter.name])
        if "://" not in text:
            continue
        if isinstance(parameter, TyperOption | TyperArgument) and parameter.type_descriptor.is_path:
            raise EvoSceneError(
                f"{text} is an address, and only a local path will do here. Give one, and copy it later."
            )
