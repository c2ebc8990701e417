"""The `evoscene-demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from evoscene_schemas.errors import plain_errors

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="A new folder, or one that the demo made.")] = Path("evoscene-demo"),
    episodes: Annotated[int, typer.Option(min=1, help="Episodes to record.")] = 80,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 400,
    seed: Annotated[int, typer.Option(min=0, help="Decides the table layouts.")] = 0,
) -> None:
    """Record a small tabletop task, build a store of teacher features from it, train a tiny policy and try it.

    Needs no GPU. The first run downloads facebook/dinov2-small (88 MB).
    """
    from evoscene_demo.tour.steps import run_tour  # Imported late to keep --help quick.

    with plain_errors():
        run_tour(out, episodes, steps, seed)
