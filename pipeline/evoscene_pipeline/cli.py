"""`evoscene-pipeline`. Each command imports what it needs when it runs, which keeps `--help` quick."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from evoscene_schemas.commands import StrictCommand
from evoscene_schemas.errors import EvoSceneError, plain_errors

app = typer.Typer(
    help="Runs frozen teachers over robot episodes once, and keeps their features in a store.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="A folder, s3://... or hf://datasets/OWNER/NAME.")]
ColumnsOption = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these columns. Default: all.")]


def _option(metavar: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def _flag(name: str, text: str) -> typer.models.OptionInfo:
    return typer.Option(name, help=text)


TeachersOption = Annotated[
    list[str] | None,
    _option(
        "NAME", "pi3, pi3x, lingbot-depth, dinov2 or module:Class. Default: the store's, or pi3 and lingbot-depth."
    ),
]
WeightsOption = Annotated[
    list[str] | None, _option("NETWORK=WHERE", "A Hub id or a path, for a teacher or moge. Default: the official.")
]
NoCompileOption = Annotated[bool, _flag("--no-compile", "Run the teachers uncompiled on a GPU, which is slower.")]


@app.command(cls=StrictCommand)
def build_teachers(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Folders, archives, globs, Hub datasets, or a store.")
    ],
    out: Annotated[str, _option("STORE", "A new or empty folder, or a store to continue or add to.")],
    teacher: TeachersOption = None,
    weights: WeightsOption = None,
    stride: Annotated[int | None, _option("N", "Run the teachers on every Nth frame and the last. Default: 1.")] = None,
    key_frames: Annotated[
        str | None, _option("15,35,50", "Offsets of the future targets. The last is the horizon.")
    ] = None,
    codec: Annotated[
        Literal["int8", "int4", "bf16", "fp32"] | None, typer.Option(help="For the features. Default: int8.")
    ] = None,
    episodes: Annotated[str | None, _option("0-9,12", "Only these episode numbers, of each source.")] = None,
    image_size: Annotated[int | None, _option("N", "The side of the stored images. Default: 224.")] = None,
    resize: Annotated[Literal["stretch", "pad"] | None, typer.Option(help="Default: stretch.")] = None,
    camera: Annotated[list[str] | None, _option("VIEW=KEY", "Use exactly these cameras, under these names.")] = None,
    state: Annotated[str | None, _option("KEY,KEY", "The columns of the default state.")] = None,
    action: Annotated[str | None, _option("KEY,KEY", "The columns of the default action.")] = None,
    kind: Annotated[
        list[str] | None,
        _option("0-5=KIND", "Action dimensions, by number or name: position, velocity, gripper, unknown or auto."),
    ] = None,
    velocities: Annotated[
        str | None, _option("0-5", "Action dimensions that are velocities or deltas, or none.")
    ] = None,
    names: Annotated[list[str] | None, _option("action=A,B", "Names for the state, the action or a column.")] = None,
    fps: Annotated[str | None, _option("N", "The sources' true frame rate, whatever they state, or auto.")] = None,
    mix: Annotated[
        list[str] | None, _option("WHAT", "Let the sources differ in their rates, units or names; or none.")
    ] = None,
    removed_episodes: Annotated[
        Literal["keep", "drop"] | None,
        typer.Option(help="For episodes that were struck from a source's list, or deleted from its folder."),
    ] = None,
    instruction: Annotated[str | None, _option("KEY", "The default text column, such as task or subtask.")] = None,
    robot: Annotated[str | None, _option("NAME", "The robot's name, where the sources spell it differently.")] = None,
    arms_only: Annotated[bool, _flag("--arms-only", "Galaxea: leave out the torso and the chassis.")] = False,
    keep_unqualified: Annotated[bool, _flag("--keep-unqualified", "Galaxea: train on unqualified frames.")] = False,
    red_blue: Annotated[
        Literal["keep", "swap"] | None, typer.Option(help="For Mobile ALOHA's JPEGs, which do not say which is right.")
    ] = None,
    sensor_depth: Annotated[bool, _flag("--sensor-depth", "Feed LingBot-Depth the recorded depth.")] = False,
    skip_bad_episodes: Annotated[bool, _flag("--skip-bad-episodes", "Build the rest, and record each skip.")] = False,
    dry_run: Annotated[bool, _flag("--dry-run", "Show what would be built, and its size.")] = False,
    shard_size: Annotated[float, _option("MB", "The size of a shard's largest tar. Default: 1000.")] = 1000,
    scratch: Annotated[
        Path | None, _option("FOLDER", "Where archives are unpacked. Default: inside the store.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", envvar="RAY_ADDRESS", help="An existing Ray cluster.")
    ] = None,
    gpus: Annotated[
        int | None, _option("N", "Use N GPUs, and wait for a cluster to add them; 0 for CPUs. Default: all there are.")
    ] = None,
    no_ray: Annotated[bool, _flag("--no-ray", "Work in this one process, on one device.")] = False,
    no_compile: NoCompileOption = False,
) -> None:
    """Builds a store from episodes. Run it again to continue, to add episodes or a teacher, or to correct it."""
    # Teachers on a CPU share its cores with the decoding, which threads that spin while they wait would starve.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with plain_errors():
        from evoscene_pipeline.config.build import BuildConfig
        from evoscene_pipeline.config.corrections import Corrections
        from evoscene_pipeline.config.reading import ReadOptions
        from evoscene_pipeline.utils.selection import Selection

        if not 0 < shard_size <= 4000:
            raise EvoSceneError("--shard-size must be above 0 and at most 4000 MB.")
        if gpus is not None and gpus < 0:
            raise EvoSceneError("--gpus must be 0 or more.")
        if gpus is not None and no_ray:
            raise EvoSceneError("--gpus needs Ray. Leave out --no-ray, or choose its device with CUDA_VISIBLE_DEVICES.")
        request = BuildConfig(
            sources=tuple(sources),
            out=out,
            teachers=tuple(teacher or ()),
            weights=_weights(weights),
            codec=codec,
            stride=stride,
            key_frames=None if key_frames is None else _numbers(key_frames),
            image_size=image_size,
            resize=resize,
            sensor_depth=sensor_depth or None,
            selection=Selection.parse(episodes),
            choices=ReadOptions(
                cameras=tuple(_pairs("--camera VIEW=KEY", camera)),
                state=_keys(state),
                action=_keys(action),
                instruction=instruction,
                arms_only=arms_only,
                keep_unqualified=keep_unqualified,
                red_blue=red_blue,
            ),
            corrections=Corrections.parse(kind or (), velocities, names or (), robot, fps, mix or (), removed_episodes),
            skip_bad_episodes=skip_bad_episodes,
            shard_megabytes=shard_size,
            scratch=scratch,
            compile=not no_compile,
            use_ray=not no_ray,
            ray_address=None if ray_address == "local" else ray_address,
            gpus=gpus,
        )
        if dry_run:
            from evoscene_pipeline.dry_run import dry_run as preview

            print(preview(request))
        else:
            from evoscene_pipeline.build import build

            build(request)
            inspect(out)


@app.command(cls=StrictCommand)
def doctor(
    teacher: TeachersOption = None,
    weights: WeightsOption = None,
    stride: Annotated[int, typer.Option(min=1, metavar="N", help="The stride that you will build with.")] = 1,
    frames_from: Annotated[
        str | None, _option("STORE", "Try the teachers on this store's frames. Default: a drawn scene.")
    ] = None,
    no_compile: NoCompileOption = False,
) -> None:
    """Checks this machine for building and training, and says what to mend."""
    with plain_errors():
        from evoscene_pipeline.config.build import BuildConfig
        from evoscene_pipeline.doctor import examine_machine
        from evoscene_pipeline.plan.teachers import DEFAULT_TEACHERS

        request = BuildConfig(
            sources=(),
            out="",
            teachers=tuple(teacher or DEFAULT_TEACHERS),
            weights=_weights(weights),
            compile=not no_compile,
        )
        if not examine_machine(request, stride, frames_from):
            raise typer.Exit(1)


@app.command(cls=StrictCommand)
def inspect(
    store: StoreArgument,
    as_json: Annotated[bool, _flag("--json", "For programs.")] = False,
    html: Annotated[Path | None, _option("FILE", "Also write a page with pictures of samples.")] = None,
) -> None:
    """Shows what a store holds, its size and its codec error."""
    with plain_errors():
        from evoscene_pipeline.tools import summary
        from evoscene_schemas.reader.validate import read_manifest
        from evoscene_schemas.storage.folder import open_folder

        folder = open_folder(store)
        manifest = read_manifest(folder)
        print(json.dumps(summary.as_json(folder, manifest), indent=2) if as_json else summary.as_text(folder, manifest))
        if html:
            from evoscene_pipeline.output.copy_store import available
            from evoscene_pipeline.tools.html_report import write_page
            from evoscene_schemas.reader.store import open_store

            write_page(open_store(folder.address, list(available(folder).columns)), html)
            print(f"Wrote {html}", file=sys.stderr)


@app.command(cls=StrictCommand)
def verify(
    store: StoreArgument,
    repair: Annotated[bool, _flag("--repair", "Mark what is damaged, for the next build to redo.")] = False,
    column: ColumnsOption = None,
) -> None:
    """Checks every byte against the manifest and the index."""
    with plain_errors():
        from evoscene_pipeline.tools import verify as checks

        print((checks.repair if repair else checks.verify)(store, column or ()))


@app.command(cls=StrictCommand)
def export_zarr(
    store: StoreArgument,
    out: Annotated[Path, typer.Argument(metavar="OUT")],
    episodes: Annotated[str | None, _option("0-9,12", "Only these episode numbers.")] = None,
    column: ColumnsOption = None,
) -> None:
    """Writes episodes as dense arrays, for notebooks."""
    with plain_errors():
        from evoscene_pipeline.tools.export_zarr import export_zarr as export
        from evoscene_pipeline.utils.selection import Selection

        print(export(store, out, Selection.parse(episodes), column or ()))


@app.command(cls=StrictCommand)
def publish(
    store: StoreArgument,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="A Hub dataset, as OWNER/NAME.")],
    public: Annotated[bool, _flag("--public", "Let everyone see it. Default: private.")] = False,
    column: ColumnsOption = None,
    source_licence: Annotated[str | None, _option("TEXT", "For sources that came with no licence.")] = None,
) -> None:
    """Uploads a store to the Hugging Face Hub."""
    with plain_errors():
        from evoscene_pipeline.tools.publish import publish as upload

        print(upload(store, repo, public, column or (), source_licence))


def _pairs(form: str, texts: list[str] | None) -> list[tuple[str, str]]:
    matches = {text: re.fullmatch(r"(\w[\w-]*)=(.+)", text) for text in texts or ()}
    if wrong := [text for text, match in matches.items() if not match or len(match[1].encode()) > 64]:
        raise EvoSceneError(f"Cannot read {wrong[0]!r}. Write {form}, with a short name of letters, digits, _ and -.")
    return [(match[1], match[2]) for match in matches.values() if match]


def _weights(texts: list[str] | None) -> dict[str, str]:
    pairs = _pairs("--weights NETWORK=WHERE", texts)
    if len(dict(pairs)) < len(pairs):
        raise EvoSceneError("--weights names one network twice. Give each only once.")
    return dict(pairs)


def _keys(text: str | None) -> tuple[str, ...]:
    return tuple(key.strip() for key in text.split(",")) if text else ()


def _numbers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", text):
        raise EvoSceneError(f"--key-frames cannot read {text!r}. Give whole numbers, as in 15,35,50.")
    return tuple(map(int, text.split(",")))
