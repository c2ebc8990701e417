"""Makes the environment that `--env` names."""

import inspect
from typing import TYPE_CHECKING, Any

from evoscene_schemas.errors import EvoSceneError
from evoscene_schemas.utils.importing import import_location
from evoscene_trainer.rollout.extra import missing_extra

if TYPE_CHECKING:
    import gymnasium

META_WORLD = "metaworld/"


def make_environment(name: str) -> "gymnasium.Env":
    """Makes `metaworld/TASK`, or calls `module:function` or `path/to/file.py:function`."""
    if ":" in name:
        return _make_own(name)
    if not name.startswith(META_WORLD):
        raise EvoSceneError(
            f"--env {name} is neither metaworld/TASK nor module:function. "
            "For a Gymnasium id, write a function that returns gymnasium.make(ID), and name that."
        )
    try:
        from evoscene_trainer.rollout.meta_world import MetaWorld
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
    return MetaWorld(name.removeprefix(META_WORLD))


def _make_own(reference: str) -> "gymnasium.Env":
    try:
        import gymnasium
    except ModuleNotFoundError:
        raise EvoSceneError("Gymnasium is not installed. Run `pip install gymnasium`.") from None

    env = _import_function(reference)()
    if not isinstance(env, gymnasium.Env):
        raise EvoSceneError(
            f"{reference} returned a {type(env).__name__}. Return one gymnasium.Env, and not a vector of them."
        )
    space = env.action_space
    if not isinstance(space, gymnasium.spaces.Box) or len(space.shape) != 1 or space.dtype.kind != "f":
        raise EvoSceneError(
            f"The environment's action space is {space}, and a policy gives a flat Box of floats. "
            "Convert it with a gymnasium.ActionWrapper."
        )
    return env


def _import_function(reference: str) -> Any:
    location, _, name = reference.rpartition(":")
    module = import_location(reference, "environment")
    function = getattr(module, name, None)
    if not callable(function):
        raise EvoSceneError(f"{location} has no function called {name!r}. Check the name after the colon.")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise EvoSceneError(f"{reference} cannot be called: {error}. Give every parameter a default.") from None
    return function
