"""Stage one, on CPUs: decodes a shard's episodes into its `frames` tar."""

import platform
from collections.abc import Iterator

from evoscene_pipeline.sources.episode import OpenEpisode, content_digest, open_episode
from evoscene_pipeline.sources.recording import BadInput
from evoscene_pipeline.stages.job import Advance, BuildJob, ShardResult
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, Piece, Shard
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.shards import Frame, PieceData, write_frames

REPORT_EVERY = 64


class FramesStage:
    def __init__(self, job: BuildJob, advance: Advance) -> None:
        self.job, self.advance = job, advance

    def __call__(self, shard: Shard) -> ShardResult:
        if FRAMES in shard.tars:
            return ShardResult(shard)
        started: list[Piece] = []
        folder = Folder(self.job.store)

        def pieces() -> Iterator[PieceData]:
            started.clear()
            for piece in shard.pieces:
                started.append(piece)
                yield self._data(piece)

        try:
            tar = folder.retrying(shard.path(FRAMES), lambda: write_frames(folder, self.job.plan, shard, pieces()))
        except BadInput as problem:
            return ShardResult(
                shard, {started[-1].episode: str(problem), **self._problems(shard.pieces[len(started) :])}
            )
        return ShardResult(shard.replace(tars={**shard.tars, FRAMES: tar}))

    def _data(self, piece: Piece) -> PieceData:
        try:
            episode = open_episode(self.job.entries[piece.episode], self.job.choices, self.job.plan.settings)
        except BadInput as problem:  # It passed these checks a moment ago, so the episode is not to blame.
            raise EvoSceneError(
                f"On {platform.node()}, {problem}. Keep the sources unchanged during a build, and at the same path on "
                "every node; for archives that path is --scratch, and for Hub datasets HF_HOME."
            ) from None
        if episode.fingerprint() not in self.job.plan.episode_by_name[piece.episode].fingerprints:
            raise EvoSceneError(f"{episode.recording.file} changed during the build. Run the command again.")
        return PieceData(episode.recording.rows, self._frames(episode, piece), content_digest(episode.files))

    def _frames(self, episode: OpenEpisode, piece: Piece) -> Iterator[Frame]:
        rows = self.job.plan.frames_of(piece)
        for count, frame in enumerate(episode.frames(rows), start=1):
            yield frame
            if count % REPORT_EVERY == 0:
                self.advance(FRAMES, REPORT_EVERY)
        self.advance(FRAMES, len(rows) % REPORT_EVERY)

    def _problems(self, pieces: tuple[Piece, ...]) -> dict[str, str]:
        """Decodes the rest of a shard that has failed, so that one run names every bad episode."""
        problems = {}
        for piece in pieces:
            try:
                for _ in self._data(piece).frames:
                    pass
            except BadInput as problem:
                problems[piece.episode] = str(problem)
        return problems
