"""What all of EvoScene's commands do with their arguments. The reader does not import this, or need typer."""

from collections import Counter
from pathlib import Path
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

from evoscene_schemas.errors import EvoSceneError, plain_errors


class StrictCommand(TyperCommand):
    """Refuses what would otherwise be dropped or misread without a word."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        texts, _, given = self.make_parser(ctx).parse_args(list(args))
        rest = super().parse_args(ctx, list(args))
        with plain_errors():
            for text in args:
                if any("\ud800" <= character <= "\udfff" for character in text):
                    raise EvoSceneError(f"{text!a} is not UTF-8. Rename it, or give it through a link.")
            for option, count in Counter(given).items():
                if count > 1 and not option.multiple:
                    raise EvoSceneError(
                        f"{option.opts[0]} is given {count} times. Give it once; a list is written with commas."
                    )
            for parameter in given:
                text = str(texts[parameter.name])
                if (
                    "://" in text
                    and isinstance(parameter, TyperOption | TyperArgument)
                    and parameter.type_descriptor.is_path
                ):
                    raise EvoSceneError(
                        f"{text} is an address, and only a local path will do here. Give one, and copy it later."
                    )
        for name, value in ctx.params.items():
            if isinstance(value, Path):
                ctx.params[name] = value.expanduser()  # The shell leaves the tilde of --out=~/run as it is.
        return rest
