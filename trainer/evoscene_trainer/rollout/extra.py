"""The message for a missing part of the optional `metaworld` extra."""

from evoscene_schemas.errors import EvoSceneError


def missing_extra(error: ModuleNotFoundError) -> EvoSceneError:
    """Makes the error for a simulator's package that is not installed."""
    return EvoSceneError(
        f"Meta-World is optional, and {error.name} is not installed. "
        "In EvoScene's folder, run `make install-metaworld`, "
        "or `pip install --constraint constraints.txt '.[metaworld]'`."
    )
