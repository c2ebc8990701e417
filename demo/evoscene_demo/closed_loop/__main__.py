"""The command `python -m evoscene_demo.closed_loop`."""

from pathlib import Path
from typing import Annotated

import typer

from evoscene_demo.closed_loop.recipe import EPISODES, LAYOUTS, STEPS, VARIANTS, Sizes, plan_trials
from evoscene_schemas.errors import plain_errors

RESULTS = Path("benchmarks/results/closed-loop.json")
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def main(
    seeds: Annotated[str, typer.Option(help="Default: 0,1,2 for the memory task's main rows, and 0 elsewhere.")] = "",
    tasks: Annotated[str, typer.Option(help="Default: memory,visible.")] = "",
    variants: Annotated[str, typer.Option(help=f"Default: {','.join(VARIANTS)}.")] = "",
    out: Annotated[Path, typer.Option(help="The results.")] = RESULTS,
    work: Annotated[
        Path | None, typer.Option(help="For stores and runs. Default: beside --out, named after the code.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, help="To train on, per task.")] = EPISODES,
    steps: Annotated[int, typer.Option(min=1, help="Of each training run.")] = STEPS,
    layouts: Annotated[int, typer.Option(min=2, help="Unseen ones, for every figure.")] = LAYOUTS,
) -> None:
    """Train small policies through the real commands, and measure them in closed loop. Run it again to continue."""
    with plain_errors():
        trials = plan_trials(seeds, tasks, variants)

        from evoscene_demo.closed_loop.benchmark import run_benchmark  # Imported late to keep --help quick.

        run_benchmark(trials, Sizes(episodes, steps, layouts), out, work)


if __name__ == "__main__":
    app()
