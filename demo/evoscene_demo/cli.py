"""The `evoscene-demo` command."""

from pathlib import Path
from typing import Annotated

import typer

from evoscene_schemas.errors import EvoSceneError, plain_errors

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def demo(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="A new folder, or one that the demo made.")] = Path("evoscene-demo"),
    episodes: Annotated[int, typer.Option(min=1, help="Episodes to record.")] = 200,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 800,
    seed: Annotated[int, typer.Option(min=0, help="Decides the table layouts.")] = 0,
) -> None:
    """Record a small tabletop task, build a store of teacher features from it, train a small policy and try it.

    Needs no GPU. The first run downloads facebook/dinov2-small (88 MB).
    """
    if context.invoked_subcommand:
        _refuse_options_before(context)
        return
    from evoscene_demo.tour.steps import run_tour  # Imported late to keep --help quick.

    with plain_errors():
        run_tour(out, episodes, steps, seed)


@app.command(no_args_is_help=True)
def record(
    task: Annotated[str, typer.Argument(metavar="TASK", help="metaworld/TASK, memory or visible.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    episodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: 200 of Meta-World, or 800 of the others.")
    ] = None,
    recoveries: Annotated[bool, typer.Option(help="Disturb most episodes, so that the expert has to recover.")] = True,
) -> None:
    """Record a scripted expert. Meta-World's tasks become LeRobot datasets."""
    from evoscene_demo.datasets import record_task

    with plain_errors():
        record_task(task, out, episodes, recoveries)


def _refuse_options_before(context: typer.Context) -> None:
    """The tour's options have the names of the subcommand's, and would be ignored."""
    with plain_errors():
        for name in context.params:
            source = context.get_parameter_source(name)
            if source and source.name == "COMMANDLINE":
                raise EvoSceneError(f"--{name} comes before `{context.invoked_subcommand}`. Put options after it.")
