"""The `evoscene-pipeline` command line: it reads the flags, and hands them to the code that does the work.

Each command imports what it needs when it runs, which keeps `--help` quick. A command's docstring is its help text.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from evoscene_schemas.commands import StrictCommand
from evoscene_schemas.errors import EvoSceneError, plain_errors
from evoscene_schemas.format.packing import Codec
from evoscene_teachers.builtin import BUILT_IN

MAX_SHARD_MEGABYTES = 4000
MAX_NAME_BYTES = 64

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


_BUILT_IN_TEACHERS = ", ".join(BUILT_IN)
TeachersOption = Annotated[
    list[str] | None,
    _option("NAME", f"{_BUILT_IN_TEACHERS} or module:Class. Default: the store's, or pi3 and lingbot-depth."),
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
    codec: Annotated[Codec | None, typer.Option(help="For the features. Default: int8.")] = None,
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

        _check_resource_flags(shard_size, gpus, no_ray)
        config = BuildConfig(
            sources=tuple(sources),
            out=out,
            teachers=tuple(teacher or ()),
            weights=_parse_weights(weights),
            codec=codec,
            stride=stride,
            key_frames=_parse_key_frames(key_frames),
            image_size=image_size,
            resize=resize,
            sensor_depth=True if sensor_depth else None,  # None keeps the store's setting.
            selection=Selection.parse(episodes),
            read_options=ReadOptions(
                cameras=tuple(_parse_pairs("--camera VIEW=KEY", camera)),
                state=_parse_keys(state),
                action=_parse_keys(action),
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
            from evoscene_pipeline.dry_run import dry_run as describe_build

            print(describe_build(config))
        else:
            from evoscene_pipeline.build import build

            build(config)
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
        from evoscene_pipeline.doctor.report import examine_machine
        from evoscene_pipeline.plan.teachers import DEFAULT_TEACHERS

        config = BuildConfig(
            sources=(),
            out="",
            teachers=tuple(teacher or DEFAULT_TEACHERS),
            weights=_parse_weights(weights),
            compile=not no_compile,
        )
        if not examine_machine(config, stride, frames_from):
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
        if as_json:
            print(json.dumps(summary.as_json(folder, manifest), indent=2))
        else:
            print(summary.as_text(folder, manifest))
        if html:
            from evoscene_pipeline.output.copy_store import read_available_manifest
            from evoscene_pipeline.tools.html_report import write_page
            from evoscene_schemas.reader.store import open_store

            columns = list(read_available_manifest(folder).columns)
            write_page(open_store(folder.address, columns), html)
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

        if repair:
            print(checks.repair(store, column or ()))
        else:
            print(checks.verify(store, column or ()))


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


def _check_resource_flags(shard_size: float, gpus: int | None, no_ray: bool) -> None:
    if not 0 < shard_size <= MAX_SHARD_MEGABYTES:
        raise EvoSceneError(f"--shard-size must be above 0 and at most {MAX_SHARD_MEGABYTES} MB.")
    if gpus is not None and gpus < 0:
        raise EvoSceneError("--gpus must be 0 or more.")
    if gpus is not None and no_ray:
        raise EvoSceneError("--gpus needs Ray. Leave out --no-ray, or choose its device with CUDA_VISIBLE_DEVICES.")


def _parse_pairs(usage: str, texts: list[str] | None) -> list[tuple[str, str]]:
    """Reads texts of the form NAME=VALUE. A text that is given twice counts once."""
    pairs = []
    for text in dict.fromkeys(texts or ()):
        match = re.fullmatch(r"(\w[\w-]*)=(.+)", text)
        if not match or len(match[1].encode()) > MAX_NAME_BYTES:
            raise EvoSceneError(f"Cannot read {text!r}. Write {usage}, with a short name of letters, digits, _ and -.")
        pairs.append((match[1], match[2]))
    return pairs


def _parse_weights(texts: list[str] | None) -> dict[str, str]:
    pairs = _parse_pairs("--weights NETWORK=WHERE", texts)
    weights = dict(pairs)
    if len(weights) < len(pairs):
        raise EvoSceneError("--weights names one network twice. Give each only once.")
    return weights


def _parse_keys(text: str | None) -> tuple[str, ...]:
    if not text:
        return ()
    return tuple(key.strip() for key in text.split(","))


def _parse_key_frames(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", text):
        raise EvoSceneError(f"--key-frames cannot read {text!r}. Give whole numbers, as in 15,35,50.")
    return tuple(int(number) for number in text.split(","))
