"""Stage one, on CPUs: decodes a shard's episodes into its `frames` tar."""

import platform
from collections.abc import Iterator, Sequence

from evoscene_pipeline.sources.episode import OpenEpisode, content_digest, open_episode
from evoscene_pipeline.sources.recording import BadInput
from evoscene_pipeline.stages.job import BuildJob, ProgressCallback, ShardResult
from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.format.manifest import FRAMES, Piece, Shard, Tar
from evoscene_schemas.storage.folder import Folder
from evoscene_schemas.writer.shards import Frame, PieceData, write_frames

FRAMES_PER_REPORT = 64


class FramesStage:
    """Writes the `frames` tar of each shard that it is called with."""

    def __init__(self, job: BuildJob, on_progress: ProgressCallback) -> None:
        self.job = job
        self.on_progress = on_progress

    def __call__(self, shard: Shard) -> ShardResult:
        if FRAMES in shard.tars:
            return ShardResult(shard)
        folder = Folder(self.job.store)
        position = 0  # Of the piece that is being written, and so is to blame for any bad input.

        def open_pieces() -> Iterator[PieceData]:
            nonlocal position
            for position in range(len(shard.pieces)):
                yield self._open_piece(shard.pieces[position])

        def write() -> Tar:
            return write_frames(folder, self.job.plan, shard, open_pieces())

        try:
            tar = folder.retrying(shard.path(FRAMES), write)
        except BadInput as problem:
            bad_episodes = {shard.pieces[position].episode: str(problem)}
            bad_episodes.update(self._find_bad_episodes(shard.pieces[position + 1 :]))
            return ShardResult(shard, bad_episodes)
        return ShardResult(shard.replace(tars={**shard.tars, FRAMES: tar}))

    def _open_piece(self, piece: Piece) -> PieceData:
        """Opens the piece's episode. Its frames are decoded later, one by one, as they are written."""
        plan = self.job.plan
        try:
            episode = open_episode(self.job.episode_refs[piece.episode], self.job.options, plan.settings)
        except BadInput as problem:  # It passed these checks a moment ago, so the episode is not to blame.
            raise EvoSceneError(
                f"On {platform.node()}, {problem}. Keep the sources unchanged during a build, and at the same path on "
                "every node; for archives that path is --scratch, and for Hub datasets HF_HOME."
            ) from None
        if episode.fingerprint() not in plan.episode_by_name[piece.episode].fingerprints:
            raise EvoSceneError(f"{episode.recording.file} changed during the build. Run the command again.")
        return PieceData(episode.recording.rows, self._decode_frames(episode, piece), content_digest(episode.files))

    def _decode_frames(self, episode: OpenEpisode, piece: Piece) -> Iterator[Frame]:
        rows = self.job.plan.frames_of(piece)
        for count, frame in enumerate(episode.frames(rows), start=1):
            yield frame
            if count % FRAMES_PER_REPORT == 0:
                self.on_progress(FRAMES, FRAMES_PER_REPORT)
        self.on_progress(FRAMES, len(rows) % FRAMES_PER_REPORT)

    def _find_bad_episodes(self, pieces: Sequence[Piece]) -> dict[str, str]:
        """Decodes the rest of a shard that has failed, so that one run names every bad episode."""
        causes = {}
        for piece in pieces:
            try:
                for _ in self._open_piece(piece).frames:
                    pass
            except BadInput as problem:
                causes[piece.episode] = str(problem)
        return causes
