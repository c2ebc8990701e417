"""Meta-World's tasks as Gymnasium environments, with cameras, seeded layouts and a scripted expert."""

import difflib
import os
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from evoscene_schemas.errors import EvoSceneError, first_line
from evoscene_trainer.rollout.contract import Picture
from evoscene_trainer.rollout.extra import missing_extra

CAMERAS = {"behind": "behindGripper", "wrist": "gripperPOV"}  # MuJoCo's camera for each view.
IMAGE_SIZE = 112
HIDDEN_GOAL = "push-v3-hidden-goal"
# The hand's position and the gripper's opening. The rest of Meta-World's observation gives the
# objects and the goal away.
STATE_WIDTH = 4
RENDERER_REMEDY = (
    "On Debian or Ubuntu, run `apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libopengl0`, "
    "and leave MUJOCO_GL and PYOPENGL_PLATFORM unset."
)

Action = Float[np.ndarray, "4"]
Step = tuple[dict[str, Any], float, bool, bool, dict[str, Any]]


class MetaWorld(gymnasium.Env):
    """One of Meta-World's tasks. In `push-v3-hidden-goal`, only the first `goal_frames` observations show the goal."""

    def __init__(
        self, task: str, cameras: Mapping[str, str] = CAMERAS, image_size: int = IMAGE_SIZE, goal_frames: int = 1
    ) -> None:
        environment_classes, expert_classes = _import_tasks()
        self._hides_goal = task == HIDDEN_GOAL
        self._goal_frames = goal_frames
        name = "push-v3" if self._hides_goal else task
        if name not in environment_classes:
            raise _unknown_task(task, [*environment_classes, HIDDEN_GOAL])
        self._expert = expert_classes[name]()
        self._simulator = _make_simulator(environment_classes[name])
        self._cameras = dict(cameras)
        self._renderer = _make_renderer(self._simulator.model, image_size) if cameras else None
        self._full_state = np.empty(0)

        self.task_description = name.removesuffix("-v3").replace("-", " ")
        self.metadata = {"render_modes": [], "render_fps": round(1 / self._simulator.dt)}
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)
        image_space = spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)
        pixel_space = spaces.Dict(dict.fromkeys(cameras, image_space))
        state_space = spaces.Box(-np.inf, np.inf, (STATE_WIDTH,), np.float32)
        self.observation_space = spaces.Dict({"pixels": pixel_space, "agent_pos": state_space})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Starts the layout that the seed decides."""
        super().reset(seed=seed)
        simulator = self._simulator
        simulator.np_random = self.np_random  # Meta-World's own reset ignores its seed.
        simulator.reset()
        # Until the first step, the goal's marker is drawn where it was in an earlier layout.
        self._full_state, *_ = simulator.step(np.zeros(4, np.float32))
        simulator.curr_path_length = 0
        return self.observe(), {}

    def observe(self) -> dict[str, Any]:
        """Returns what the robot senses now."""
        return {"pixels": self._render(), "agent_pos": self._state()}

    def step(self, action: Action) -> Step:
        """Moves the hand by up to 1 cm along each axis, and opens or closes the gripper."""
        observation, reward, terminated, truncated, info = self.step_without_images(action)
        return {"pixels": self._render(), **observation}, reward, terminated, truncated, info

    def step_without_images(self, action: Action) -> Step:
        """Does what `step` does, and leaves out the images, which take most of its time."""
        self._full_state, reward, terminated, truncated, info = self._simulator.step(np.clip(action, -1, 1))
        is_success = bool(info["success"])
        return {"agent_pos": self._state()}, float(reward), terminated, truncated, {"is_success": is_success}

    def expert_action(self) -> Action:
        """Returns what Meta-World's scripted expert would do now. It knows the goal, even a hidden one."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constant.* may be too high")  # It relies on the clipping below.
            action = self._expert.get_action(self._full_state.copy())  # Some experts write to their input.
        return np.clip(action, -1, 1).astype(np.float32)

    def move_object(self, shift: Float[np.ndarray, "2"]) -> bool:
        """Slides the task's loose object along the table. Returns False for a task that has none."""
        import mujoco

        simulator = self._simulator
        loose_joints = np.flatnonzero(simulator.model.jnt_type == mujoco.mjtJoint.mjJNT_FREE)
        if not len(loose_joints):
            return False
        address = simulator.model.jnt_qposadr[loose_joints[0]]
        simulator.data.qpos[address : address + 2] += shift
        mujoco.mj_forward(simulator.model, simulator.data)
        self._full_state = simulator._get_obs()
        return True

    def close(self) -> None:
        """Frees the renderer."""
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None
        self._simulator.close()

    def _state(self) -> Float[np.ndarray, " state"]:
        return self._full_state[:STATE_WIDTH].astype(np.float32)

    def _render(self) -> dict[str, Picture]:
        simulator = self._simulator
        if self._hides_goal:
            simulator.model.site("goal").rgba[3] = float(simulator.curr_path_length < self._goal_frames)
        images = {}
        if self._renderer is not None:
            for view, camera in self._cameras.items():
                self._renderer.update_scene(simulator.data, camera)
                _drop_unseen_meshes(self._renderer.scene, simulator.model, simulator.data, camera)
                images[view] = self._renderer.render()
        return images


def _import_tasks() -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Returns the class of each task's environment, and that of its expert."""
    # MuJoCo chooses its renderer when it is imported, and its default needs a display.
    os.environ.setdefault("MUJOCO_GL", "egl")
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's threads would compete with the other environments.
    try:
        import mujoco  # noqa: F401
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
    except Exception as error:  # PyOpenGL fails in many ways when a library is missing.
        raise _no_renderer(error) from None
    try:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS
        from metaworld.policies import ENV_POLICY_MAP
    except ModuleNotFoundError as error:
        raise missing_extra(error) from None
    return ALL_V3_ENVIRONMENTS, ENV_POLICY_MAP


def _make_simulator(environment_class: Any) -> Any:
    simulator = environment_class()
    # Meta-World's public way offers only a fixed list of 50 layouts. These draw a new one at each reset.
    simulator._set_task_called = True
    simulator._freeze_rand_vec = False
    simulator.seeded_rand_vec = True
    # The expert needs the goal, which the cached observation space would clip to zero.
    simulator._partially_observable = False
    del simulator.sawyer_observation_space
    return simulator


def _make_renderer(model: Any, size: int) -> Any:
    """Leaves out shadows, reflections and multisampling, which on a CPU cost far more than all the rest."""
    import mujoco

    model.vis.quality.offsamples = 0
    model.vis.global_.offwidth = size
    model.vis.global_.offheight = size
    try:
        renderer = mujoco.Renderer(model, size, size)
    except Exception as error:
        raise _no_renderer(error) from None
    renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
    renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
    return renderer


def _drop_unseen_meshes(scene: Any, model: Any, data: Any, camera: str) -> None:
    """Takes the meshes that lie wholly outside the picture out of the scene. No pixel changes.

    A software renderer spends most of its time on the corners of the arm's triangles, seen or not.
    """
    import mujoco

    pose = data.camera(camera)
    centres = (data.geom_xpos - pose.xpos) @ pose.xmat.reshape(3, 3)  # The camera looks along its -z.
    half_angle = np.radians(model.camera(camera).fovy[0] / 2)
    sideways = np.abs(centres[:, :2]).max(axis=1)
    distance_outside = sideways * np.cos(half_angle) + centres[:, 2] * np.sin(half_angle)
    is_unseen = distance_outside > model.geom_rbound
    for geom in scene.geoms[: scene.ngeom]:
        if geom.type == mujoco.mjtGeom.mjGEOM_MESH and is_unseen[geom.objid]:
            geom.type = mujoco.mjtGeom.mjGEOM_NONE


def _no_renderer(error: Exception) -> EvoSceneError:
    return EvoSceneError(f"MuJoCo cannot render off screen on this machine ({first_line(error)}). {RENDERER_REMEDY}")


def _unknown_task(task: str, known: list[str]) -> EvoSceneError:
    choices = difflib.get_close_matches(task, known) or sorted(known)
    return EvoSceneError(f"Meta-World has no task {task!r}. Give one such as {', '.join(choices)}.")
