"""The benchmark's two tasks: one that the current view solves, and one that needs memory."""

import numpy as np

from evoscene_demo.world.arm import Point
from evoscene_demo.world.tabletop import (
    BLOCK_SIDE,
    BLOCK_SIZE,
    GRASP_RANGE,
    SPACING,
    SceneObject,
    Waypoint,
    World,
)

UP = np.array([0, 0, 1.0])


class GoAround(World):
    """The hand must pass a post on either side, and grip the block behind it.

    The mean of the two routes hits the post, so a policy has to choose one.
    """

    instruction = "go around"
    step_limit = 5 * SPACING
    disturbed_steps = (SPACING,)
    POST_SIZE = (0.05, 0.05, 0.12)
    POST_COLOUR = (60, 70, 90)
    CLEARANCE = 0.05  # The hand must stay this far from the post's axis, at any height.
    DETOUR = 0.12  # The expert passes this far to the side of the post.

    def __init__(self, seed: int) -> None:
        super().__init__(seed, home=np.array([0.12, 0.0, 0.08]), gripper=1)
        post_x = 0.12 + self.random.uniform(-0.015, 0.015)
        post_centre = np.array([post_x, 0.11, self.POST_SIZE[2] / 2])
        self.post = SceneObject(post_centre, self.POST_SIZE, self.POST_COLOUR)

        block_x = 0.12 + self.random.uniform(-0.12, 0.12)
        block_y = self.random.uniform(0.25, 0.31)
        block_centre = np.array([block_x, block_y, BLOCK_SIDE / 2])
        self.block = SceneObject(block_centre, BLOCK_SIZE, self.block_colour)

        self.side = self.random.choice([-1, 1])  # The expert's route. Nothing in the scene tells it.

    def objects(self) -> list[SceneObject]:
        """Lists the block and the post."""
        return [self.block, self.post]

    def plan(self) -> list[Waypoint]:
        """Passes the post on the chosen side, grips the block and lifts it."""
        beside_post = self.post.centre + np.array([self.side * self.DETOUR, 0, 0.02])
        past_post = beside_post + np.array([0, 0.06, 0])
        block = self.block.centre
        return [
            Waypoint(3, beside_post, roll=0, gripper=1),
            Waypoint(1, past_post, roll=0, gripper=1),
            Waypoint(4, block, roll=0, gripper=1),
            Waypoint(2, block, roll=0, gripper=0),
            Waypoint(2, block + 0.05 * UP, roll=0, gripper=0),
        ]

    def disturb(self, step: int) -> None:
        """Pushes the block to the left or to the right."""
        self.block.centre = self.block.centre + self._random_push() * [1, 0, 0]

    def _judge(self, start: Point, tip: Point, released: SceneObject | None) -> bool | None:
        path = np.linspace(start, tip, 16)
        offsets_from_post = (path - self.post.centre)[:, :2]
        if np.linalg.norm(offsets_from_post, axis=1).min() < self.CLEARANCE:
            return False
        if self.held is self.block:
            return True
        return None


class HideAndSeek(World):
    """The hand must cover the block with its cup, withdraw, and then grip that cup again.

    Three other cups look the same. A cup that is let go near the free place seats itself exactly,
    and the expert waits at home for a whole chunk. So wherever a chain starts, one of its chunks
    begins with nothing in the state or in any view that tells the place.
    """

    instruction = "hide, seek"
    step_limit = 8 * SPACING
    disturbed_steps = (SPACING, SPACING, 2 * SPACING, 3 * SPACING)  # Most can go wrong while the block is bare.
    MOVED_SHARE = 0.3  # Of the disturbances while the block is bare. The others are pushes.
    PLACES = np.array([(-0.01, 0.08), (0.14, 0.08), (-0.01, 0.23), (0.14, 0.23)])
    CUP_SIZE = (0.07, 0.07, 0.06)
    CUP_COLOUR = (44, 104, 210)
    HOME_RANGE = 0.06  # A hand that comes this near to home has withdrawn.
    RETURN_ROLL = 0.8

    def __init__(self, seed: int, place: int | None = None) -> None:
        super().__init__(seed, home=np.array([0.32, 0.15, 0.12]), gripper=0)
        places = self.PLACES + self.random.uniform(-0.02, 0.02, size=2)
        heights = np.full(len(places), self.CUP_SIZE[2] / 2)
        self.seats = np.column_stack([places, heights])  # The centre of a cup that stands at each place.
        self.cups = [SceneObject(seat, self.CUP_SIZE, self.CUP_COLOUR) for seat in self.seats]

        if place is None:
            place = int(self.random.integers(len(places)))
        self.place = place  # Where the block lies. The cup of that place starts in the hand.
        self.held = self.cups[place]
        self.held.centre = self.home
        self.covered = False
        self.withdrawn = False

    def objects(self) -> list[SceneObject]:
        """Lists the cups, and the block unless it is covered."""
        if self.covered:
            return self.cups
        x, y, _ = self.seats[self.place]
        block = SceneObject(np.array([x, y, BLOCK_SIDE / 2]), BLOCK_SIZE, self.block_colour)
        return [*self.cups, block]

    def plan(self) -> list[Waypoint]:
        """Covers the block, waits at home, and fetches the cup again.

        The plan ends as it began, so it can be repeated. The wrist's roll tells the way back to the
        cup from the way out.
        """
        seat = self.seats[self.place]
        return [
            Waypoint(SPACING, seat + 0.08 * UP, roll=0, gripper=0),
            Waypoint(1, seat, roll=0, gripper=0.3),
            Waypoint(1, seat, roll=0, gripper=0.8),
            Waypoint(4, self.home, roll=0, gripper=1),
            Waypoint(SPACING, self.home, roll=self.RETURN_ROLL, gripper=1),
            Waypoint(4, seat, roll=self.RETURN_ROLL, gripper=1),
            Waypoint(2, seat, roll=self.RETURN_ROLL, gripper=0.2),
            Waypoint(3, self.home, roll=self.RETURN_ROLL / 2, gripper=0),
            Waypoint(1, self.home, roll=0, gripper=0),
        ]

    def disturb(self, step: int) -> None:
        """Pushes everything aside, or puts the bare block in another place."""
        if not self.covered and self.random.random() < self.MOVED_SHARE:
            places_further = int(self.random.integers(1, len(self.seats)))
            self.move_block((self.place + places_further) % len(self.seats))
        else:
            self.push_aside(self._random_push())

    def move_block(self, place: int) -> None:
        """Exchanges the block with the cup at another place, while the robot holds its own cup."""
        self.cups[place].centre = self.seats[self.place]
        self.cups[place], self.cups[self.place] = self.cups[self.place], self.cups[place]
        self.place = place

    def push_aside(self, shift: Point) -> None:
        """Shifts all that stands on the table, as if someone had pushed it."""
        self.seats = self.seats + shift
        for cup in self.cups:
            if cup is not self.held:
                cup.centre = cup.centre + shift

    def _judge(self, start: Point, tip: Point, released: SceneObject | None) -> bool | None:
        if released is not None:
            self._put_down(released, tip)
            return None if self.covered else False

        if np.linalg.norm(tip - self.home) < self.HOME_RANGE:
            self.withdrawn = True
        if not self.covered or self.held is None:
            return None

        # A cup was picked up after the block was covered, which decides the task.
        if self.held is not self.cups[self.place]:
            return False
        self.covered = False
        return self.withdrawn

    def _put_down(self, cup: SceneObject, tip: Point) -> None:
        """Seats the cup over the block if the hand is near enough, and otherwise drops it where it is."""
        seat = self.seats[self.place]
        self.covered = bool(np.linalg.norm((tip - seat)[:2]) < GRASP_RANGE)
        self.withdrawn = False
        if self.covered:
            cup.centre = seat
        else:
            cup.centre = np.array([tip[0], tip[1], seat[2]])


TASKS: dict[str, type[GoAround | HideAndSeek]] = {"visible": GoAround, "memory": HideAndSeek}
