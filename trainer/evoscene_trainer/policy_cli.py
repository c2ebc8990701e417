"""The `evoscene-policy` command. Each subcommand imports its work late, to keep --help quick."""

from pathlib import Path
from typing import Annotated

import typer

from evoscene_schemas.commands import StrictCommand
from evoscene_schemas.errors import EvoSceneError, plain_errors

app = typer.Typer(
    help="Export, serve, evaluate and roll out a trained policy.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

PolicyArgument = Annotated[str, typer.Argument(metavar="POLICY", help="An exported folder, a Hub id, or a run.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. Default: the GPU, if there is one.")]
Compile = Annotated[bool, typer.Option(help="On a GPU: a slower start, and faster chunks.")]
Step = Annotated[str | None, typer.Option(metavar="N|best", help="Which checkpoint of a run. Default: the newest.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32, metavar="N", help="Decides the sampler's noise.")]


@app.command(cls=StrictCommand, no_args_is_help=True)
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The --out of `evoscene-train`.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Also upload it to the Hub.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let everyone see it there. Default: private.")] = False,
    step: Step = None,
    store: Annotated[
        list[str] | None,
        typer.Option(
            "--store", metavar="STORE", help="Calibrate on these episodes. Repeatable. Default: the run's stores."
        ),
    ] = None,
    calibration_chunks: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The most to replay; 0 skips calibration. Default: 2048.")
    ] = None,
    device: Device = None,
) -> None:
    """Write a checkpoint's policy and calibrate its scene_surprise, to serve it, share it or train it further."""
    from evoscene_trainer.serving.export import export_run, push_to_hub
    from evoscene_trainer.serving.export_calibration import CalibrationOptions

    with plain_errors():
        if public and not push:
            raise EvoSceneError("--public is for an upload. Add --push OWNER/NAME, or leave it out.")
        exported = export_run(run, out, step, CalibrationOptions(store or (), calibration_chunks, device))
        print(f"Exported step {exported.step} of {run} to {out}.")
        planned = exported.planned_steps
        if planned is not None and exported.step < planned:
            print(f"That is short of the {planned:,} steps that the run was planned for.")
        if exported.calibration:
            print(f"Its scene_surprise is calibrated on {exported.calibration}.")
        if exported.why_uncalibrated:
            print(f"The policy works, but gives no scene_surprise. {exported.why_uncalibrated}")
            print("To add the signal later, export to the same folder again.")
        if push:
            address = push_to_hub(out, push, public)
            print(f"Pushed to {address}.")


@app.command(cls=StrictCommand, no_args_is_help=True)
def serve(
    policy: PolicyArgument,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines connect.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8006,
    api_key: Annotated[str | None, typer.Option(envvar="EVOSCENE_API_KEY", help="Clients must give it.")] = None,
    max_message: Annotated[int, typer.Option(min=1, metavar="MB", help="The largest request.")] = 64,
    instruction: Annotated[str | None, typer.Option(help="For requests that bring none.")] = None,
    camera: Annotated[
        list[str] | None, typer.Option(metavar="VIEW=KEY", help="The key under which clients send a view. Repeatable.")
    ] = None,
    whole_chunks: Annotated[
        bool,
        typer.Option(
            "--whole-chunks",
            help="Carry the prior for clients that send no episode_step. You vouch that they execute every action of "
            "a reply, and connect anew for each episode.",
        ),
    ] = False,
    reset_prior: Annotated[
        bool, typer.Option("--reset-prior", help="Start every chunk fresh: any client will do, and there is no memory.")
    ] = False,
    device: Device = None,
    compile: Compile = True,
    seed: Seed = 0,
) -> None:
    """Serve a policy to the websocket clients of EvoScene, LingBot-VLA and openpi."""
    from evoscene_trainer.serving.loading import open_policy
    from evoscene_trainer.serving.options import MEGABYTE, ServerOptions, parse_cameras
    from evoscene_trainer.serving.server import Server

    with plain_errors():
        options = ServerOptions(
            api_key=api_key,
            max_bytes=max_message * MEGABYTE,
            instruction=instruction,
            seed=seed,
            cameras=parse_cameras(camera or ()),
            whole_chunks=whole_chunks,
            reset_prior=reset_prior,
        )
        server = Server(open_policy(policy, device, compile), options)
        server.run(host, port)


@app.command(cls=StrictCommand, no_args_is_help=True)
def evaluate(
    policy: PolicyArgument,
    store: Annotated[str, typer.Argument(metavar="STORE", help="What `evoscene-pipeline` built.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For the report and its plots.")] = Path("evaluation"),
    episodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="At most this many. Default: all.")] = None,
    trained_too: Annotated[bool, typer.Option("--trained-too", help="Also replay training episodes.")] = False,
    step: Step = None,
    device: Device = None,
    compile: Compile = True,
    seed: Seed = 0,
) -> None:
    """Replay held-out episodes with the prior carried. Given a run, also judge its predictions of features."""
    from evoscene_trainer.evaluation.evaluate import evaluate_policy

    with plain_errors():
        summary = evaluate_policy(
            policy,
            store,
            out,
            max_episodes=episodes,
            trained_too=trained_too,
            step=step,
            device=device,
            compile=compile,
            seed=seed,
        )
        print(summary)


@app.command(cls=StrictCommand, no_args_is_help=True)
def rollout(
    policy: PolicyArgument,
    env: Annotated[
        str, typer.Option(metavar="NAME", help="metaworld/TASK, or the module:function that makes an environment.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For the report and the videos.")] = Path("rollout"),
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many layouts to try.")] = 50,
    seed: Annotated[
        int, typer.Option(min=0, max=2**31, metavar="N", help="The first episode's seed. The others count up from it.")
    ] = 10_000,
    reset_prior: Annotated[
        bool, typer.Option("--reset-prior", help="Start every chunk fresh, so that there is no memory.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Environments at once. Default: one for each core, up to 4.")
    ] = None,
    videos: Annotated[int, typer.Option(min=0, metavar="N", help="Film N successes and N failures.")] = 3,
    max_steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="End episodes here. Default: the environment's own limit.")
    ] = None,
    instruction: Annotated[str | None, typer.Option(help="In place of the environment's own.")] = None,
    camera: Annotated[
        list[str] | None, typer.Option(metavar="VIEW=KEY", help="The environment's camera for a view. Repeatable.")
    ] = None,
    fps: Annotated[
        float | None, typer.Option(metavar="N", help="The environment's steps per second. Default: its render_fps.")
    ] = None,
    step: Step = None,
    device: Device = None,
    compile: Compile = True,
) -> None:
    """Measure the success rate in Meta-World, or in any Gymnasium environment."""
    from evoscene_trainer.rollout.options import RolloutOptions
    from evoscene_trainer.rollout.rollout import roll_out_policy
    from evoscene_trainer.serving.options import parse_cameras

    with plain_errors():
        options = RolloutOptions(
            environment=env,
            episodes=episodes,
            seed=seed,
            reset_prior=reset_prior,
            workers=workers,
            videos=videos,
            max_steps=max_steps,
            instruction=instruction,
            cameras=parse_cameras(camera or ()),
            fps=fps,
        )
        print(roll_out_policy(policy, out, options, step=step, device=device, compile=compile))
