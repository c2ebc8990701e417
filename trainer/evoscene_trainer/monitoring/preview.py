"""Draws predicted features beside the true ones, in one palette."""

import torch
from PIL import Image, ImageDraw

from evoscene_schemas.pca import Palette
from evoscene_trainer.objective.objective import FeaturePreview
from evoscene_trainer.runs.record import RunRecord

TILE = 112  # In pixels, like the next two.
GAP = 6
HEADING = 18


def draw_preview(preview: FeaturePreview, record: RunRecord) -> Image.Image:
    """Draws a row for each view, and a pair of columns for now and for each key frame."""
    palette = Palette.fit(preview.true)
    grid = record.teachers["3d"].grid
    moments = ["now", *(f"+{frame}" for frame in record.policy.architecture.key_frames)]
    columns = {"camera": preview.images.movedim(1, -1).to("cpu", torch.uint8)}
    # A run with no `pred` has no future features.
    for moment, true, predicted in zip(moments, preview.true, preview.predicted, strict=False):
        columns[f"{moment} true"] = palette.paint(true, grid)
        columns[f"{moment} predicted"] = palette.paint(predicted, grid)
    pitch = TILE + GAP
    picture = Image.new("RGB", (len(columns) * pitch, HEADING + len(preview.images) * pitch), "white")
    for column, (title, tiles) in enumerate(columns.items()):
        ImageDraw.Draw(picture).text((column * pitch, 3), title, fill="black")
        for row, tile in enumerate(tiles):
            enlarged = Image.fromarray(tile.numpy()).resize((TILE, TILE), Image.Resampling.NEAREST)
            picture.paste(enlarged, (column * pitch, HEADING + row * pitch))
    return picture
