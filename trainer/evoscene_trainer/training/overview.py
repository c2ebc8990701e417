"""What a new run prints at its start: the choices that a user should check before spending a GPU on them."""

from itertools import zip_longest

from evoscene_schemas.text import listing
from evoscene_trainer.data.corpus import Corpus
from evoscene_trainer.data.split import marked_episodes
from evoscene_trainer.data.statistics import KeptScales
from evoscene_trainer.policy.spec import PolicySpec
from evoscene_trainer.runs.record import RunRecord
from evoscene_trainer.training.kept_statistics import kept_statistics
from evoscene_trainer.training.new_run import FEWEST_STEPS, MOST_STEPS, total_steps
from evoscene_trainer.weights.origin import Origin, OwnWeights

COMPARED_SIZES = {"image_size", "horizon", "key_frames", "spacing", "slots", "recurrent"}
COMPARED_FORMS = {"future_scenes", "memory_width", "time_shift"}


def describe_run(record: RunRecord, corpus: Corpus) -> list[str]:
    """Describes the data, the chunks and the teachers."""
    spec = record.policy
    arch = spec.architecture
    held_out = sum(len(pin.held_out) for pin in record.stores)
    lines = [
        f"Data: {corpus.chunks(held_out=False):,} chunks to train on; episodes held out for validation: {held_out}.",
        f"Views: {', '.join(spec.views)}. State: {', '.join(spec.state.signals)} ({len(spec.state.dimensions)}). "
        f"Action: {', '.join(spec.action.signals)} ({len(spec.action.dimensions)}).",
        f"Chunks: horizon {arch.horizon}, spacing {arch.spacing}, key frames {arch.key_frames}.",
    ]
    if not record.config.steps:
        lines.append(_describe_length(total_steps(record.config, corpus)))
    unknown = [dimension.name for dimension in spec.action.dimensions if dimension.kind == "unknown"]
    if unknown:
        lines.append(f"Of unknown kind, so never relative and with no loss past an episode's end: {listing(unknown)}.")
    if record.config.data.relative_actions:
        lines.append(_describe_relative_actions(spec))
    for role, teacher in record.teachers.items():
        relation = "is" if teacher.role == role else "stands in for"
        lines.append(f"{teacher.name} {relation} the {role} teacher.")
    spreads = zip(spec.action.dimensions, spec.action.spread, strict=True)
    constant = [dimension.name for dimension, spread in spreads if not spread]
    if constant:
        lines.append(f"These actions never vary, and the policy will hold them as they are: {', '.join(constant)}.")
    return lines


def describe_origin(record: RunRecord, corpus: Corpus, origin: Origin | None) -> list[str]:
    """Describes what the starting weights keep, and what they have to learn anew."""
    spec = record.policy
    lines = []
    if not origin:
        lines.append("Starting from nothing: init.weights is null, so all weights are random.")
    kept = kept_statistics(origin, corpus, record.config, spec.relative_to)
    if kept:
        lines.append(_describe_kept_scales(spec, kept))
    elif origin:
        lines.append("Normalisation: fitted anew to these data.")
    if isinstance(origin, OwnWeights):
        changes = _changes(origin.spec, spec)
        if changes:
            lines.append(f"Changed since {origin.where}: {'; '.join(changes)}.")
        leaked = _held_out_but_trained_on(corpus, origin)
        if leaked:
            lines.append(f"Validation will look too good: the starting weights were trained on {listing(leaked)}.")
    return lines


def _describe_length(steps: int) -> str:
    if steps not in (FEWEST_STEPS, MOST_STEPS):
        return f"The run takes {steps:,} steps."
    return (
        f"The run takes {steps:,} steps, since it is kept within {FEWEST_STEPS} to {MOST_STEPS:,}; give --steps for "
        "another length."
    )


def _describe_relative_actions(spec: PolicySpec) -> str:
    pairs = []
    for dimension, state_index in zip(spec.action.dimensions, spec.relative_to, strict=True):
        if state_index is not None:
            pairs.append(f"{dimension.name} - {spec.state.dimensions[state_index].name}")
    return f"Relative actions: {', '.join(pairs)}."


def _describe_kept_scales(spec: PolicySpec, kept: KeptScales) -> str:
    changed = []
    for what, vector, scales in (("state", spec.state, kept.state), ("action", spec.action, kept.action)):
        for dimension, centre, spread, scale in zip_longest(vector.dimensions, vector.centre, vector.spread, scales):
            if (centre, spread) != scale:
                changed.append(f"{what} {dimension.name}")
    exceptions = f", apart from what does not suit these data: {listing(changed)}" if changed else ""
    return f"Normalisation: that of the starting weights{exceptions}."


def _changes(old_spec: PolicySpec, new_spec: PolicySpec) -> list[str]:
    old = _compared_facts(old_spec)
    new = _compared_facts(new_spec)
    return [f"{key} from {old[key]} to {new[key]}" for key in new if old[key] != new[key]]


def _compared_facts(spec: PolicySpec) -> dict[str, object]:
    sizes = spec.architecture.model_dump(include=COMPARED_SIZES | COMPARED_FORMS)
    return {"robot": spec.robot, "views": spec.views, "layout": spec.layout, **sizes}


def _held_out_but_trained_on(corpus: Corpus, origin: OwnWeights) -> list[str]:
    names = []
    for source in corpus.sources:
        trained: set[str] = set()
        for trained_on in origin.ancestry.stores:
            trained |= marked_episodes(source.store, trained_on)
        names += sorted(trained.intersection(source.pin.held_out))
    return names
