"""The command `python -m evoscene_demo.closed_loop`."""

from pathlib import Path
from typing import Annotated

import typer

from evoscene_demo.closed_loop.recipe import LAYOUTS, VARIANTS, Sizes, plan_trials
from evoscene_schemas.errors import plain_errors

RESULTS = Path("benchmarks/results/closed-loop.json")
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def main(
    seeds: Annotated[str, typer.Option(help="Default: 0,1,2,3.")] = "",
    tasks: Annotated[str, typer.Option(help="memory, visible or metaworld/TASK. Default: the manual's.")] = "",
    variants: Annotated[str, typer.Option(help=f"{', '.join(VARIANTS)}. Default: the manual's.")] = "",
    out: Annotated[Path, typer.Option(help="The results.")] = RESULTS,
    work: Annotated[
        Path | None, typer.Option(help="For stores and runs. Default: beside --out, named after the code.")
    ] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="To train on. Default: the task's.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Of each run. Default: the preset's.")] = None,
    layouts: Annotated[int, typer.Option(min=2, help="Unseen ones, for every figure.")] = LAYOUTS,
) -> None:
    """Train small policies through the real commands, and measure them in closed loop. Run it again to continue."""
    with plain_errors():
        trials = plan_trials(seeds, tasks, variants)

        from evoscene_demo.closed_loop.benchmark import run_benchmark  # Imported late to keep --help quick.

        run_benchmark(trials, Sizes(episodes, steps, layouts), out, work)


if __name__ == "__main__":
    app()
