"""`evoscene-train`. Under torchrun: `torchrun --nproc-per-node 8 -m evoscene_trainer ...`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from evoscene_schemas.commands import StrictCommand
from evoscene_schemas.errors import plain_errors
from evoscene_trainer.config.presets import DEFAULT_PRESET, PRESETS

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(cls=StrictCommand, no_args_is_help=True)
def main(
    stores: Annotated[list[str], typer.Argument(metavar="STORE...", help="What `evoscene-pipeline` built.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The run's folder: a new one, or one to continue.")],
    preset: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"{', '.join(PRESETS)}. Default: {DEFAULT_PRESET}, or the settings that RUN has."
        ),
    ] = None,
    config: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="YAML or JSON that changes the preset. Later files win.")
    ] = None,
    steps: Annotated[str | None, typer.Option(metavar="N", help="The step to stop at.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Decides new weights, order and noise.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting; see docs/training.md.")
    ] = None,
) -> None:
    """Train EvoScene-VLA from stored teacher features. Run the same command again to continue."""
    # Read when torch is imported. Threads that spin while they wait make small steps crawl on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    from evoscene_trainer.config import overrides
    from evoscene_trainer.runs.folder import RunFolder

    with plain_errors():
        flags = {key: value for key, value in {"steps": steps, "seed": seed}.items() if value is not None}
        files = map(overrides.read_file, config or [])
        changes = overrides.merged([*files, overrides.parse_assignments(assignments or []), flags])
        folder = RunFolder(out)
        saved = folder.read()
        reached = max(folder.saved_steps(), default=0)
        base = saved.config if saved and not preset else overrides.preset(preset or DEFAULT_PRESET)
        if saved and reached:
            base = overrides.override(base, overrides.kept_from_run(saved.config, base, reached, saved.recipe))
        settings = overrides.override(base, changes)

        from evoscene_trainer.train import train  # Only now, so that a mistyped setting does not wait for torch.

        train(stores, out, settings, typed=changes.keys())
