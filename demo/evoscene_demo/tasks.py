"""The benchmark's two tasks: one that the current view solves, and one that needs memory."""

import numpy as np

from evoscene_demo.arm import Point
from evoscene_demo.world import BLOCK, GRASP_RANGE, SPACING, Thing, Waypoint, World

UP = np.array([0, 0, 1.0])


class GoAround(World):
    """Pass a post on either side, and grip the block behind it. The mean of the two routes hits the post."""

    instruction = "go around"
    step_limit = 5 * SPACING
    POST = (0.05, 0.05, 0.12)
    KEEP_CLEAR = 0.05  # Of the post's axis, at any height.
    DETOUR = 0.12

    def __init__(self, seed: int) -> None:
        super().__init__(seed, home=np.array([0.12, 0.0, 0.08]), gripper=1)
        uniform = self.random.uniform
        self.post = Thing(np.array([0.12 + uniform(-0.015, 0.015), 0.11, self.POST[2] / 2]), self.POST, (60, 70, 90))
        place = np.array([0.12 + uniform(-0.12, 0.12), uniform(0.25, 0.31), BLOCK / 2])
        self.block = Thing(place, (BLOCK, BLOCK, BLOCK), self.block_colour)
        self.side = self.random.choice([-1, 1])  # The expert's whim. Nothing in the scene tells it.

    def things(self) -> list[Thing]:
        return [self.block, self.post]

    def plan(self) -> list[Waypoint]:
        beside, block = self.post.centre + np.array([self.side * self.DETOUR, 0, 0.02]), self.block.centre
        return [
            Waypoint(3, beside, 0, 1),
            Waypoint(1, beside + np.array([0, 0.06, 0]), 0, 1),
            Waypoint(4, block, 0, 1),
            Waypoint(2, block, 0, 0),
            Waypoint(2, block + 0.05 * UP, 0, 0),
        ]

    def _judge(self, start: Point, tip: Point, released: Thing | None) -> bool | None:
        path = np.linspace(start, tip, 16)
        if np.linalg.norm((path - self.post.centre)[:, :2], axis=1).min() < self.KEEP_CLEAR:
            return False
        return True if self.held is self.block else None


class HideAndSeek(World):
    """Cover the block with the cup in hand, withdraw, then come back and grip that cup and none of the other three.

    A cup that is let go near the free place seats itself exactly, and the expert waits at home for a whole chunk. So
    wherever a chain starts, one of its chunks begins with nothing in the state or in any view that tells the place.
    """

    instruction = "hide, seek"
    step_limit = 8 * SPACING
    PLACES = np.array([(-0.01, 0.08), (0.14, 0.08), (-0.01, 0.23), (0.14, 0.23)])
    CUP = (0.07, 0.07, 0.06)
    CUP_COLOUR = (44, 104, 210)
    HOME_RANGE = 0.06

    def __init__(self, seed: int, place: int | None = None) -> None:
        super().__init__(seed, home=np.array([0.32, 0.15, 0.12]), gripper=0)
        places = self.PLACES + self.random.uniform(-0.02, 0.02, size=2)
        self.seats = np.column_stack([places, np.full(len(places), self.CUP[2] / 2)])
        self.cups = [Thing(seat, self.CUP, self.CUP_COLOUR) for seat in self.seats]
        self.place = int(self.random.integers(len(places))) if place is None else place
        self.held = self.cups[self.place]
        self.held.centre = self.home
        self.covered = self.withdrawn = False

    def things(self) -> list[Thing]:
        block = Thing(np.array([*self.seats[self.place, :2], BLOCK / 2]), (BLOCK, BLOCK, BLOCK), self.block_colour)
        return self.cups if self.covered else [*self.cups, block]

    def plan(self) -> list[Waypoint]:
        """It ends as it began, so it can be repeated. The wrist's roll tells the way back from the way out."""
        seat, turned = self.seats[self.place], 0.8
        return [
            Waypoint(SPACING, seat + 0.08 * UP, 0, 0),
            Waypoint(1, seat, 0, 0.3),
            Waypoint(1, seat, 0, 0.8),
            Waypoint(4, self.home, 0, 1),
            Waypoint(SPACING, self.home, turned, 1),
            Waypoint(4, seat, turned, 1),
            Waypoint(2, seat, turned, 0.2),
            Waypoint(3, self.home, turned / 2, 0),
            Waypoint(1, self.home, 0, 0),
        ]

    def move_block(self, place: int) -> None:
        """Someone exchanges the block with the cup at another place, while the robot's own cup is in its hand."""
        self.cups[place].centre = self.seats[self.place]
        self.cups[place], self.cups[self.place] = self.cups[self.place], self.cups[place]
        self.place = place

    def push_aside(self, shift: Point) -> None:
        """Someone pushes all that stands on the table."""
        self.seats = self.seats + shift
        for cup in self.cups:
            if cup is not self.held:
                cup.centre = cup.centre + shift

    def _judge(self, start: Point, tip: Point, released: Thing | None) -> bool | None:
        own, seat = self.cups[self.place], self.seats[self.place]
        if released:
            self.covered, self.withdrawn = bool(np.linalg.norm((tip - seat)[:2]) < GRASP_RANGE), False
            released.centre = seat if self.covered else np.array([*tip[:2], seat[2]])
            return None if self.covered else False
        self.withdrawn |= bool(np.linalg.norm(tip - self.home) < self.HOME_RANGE)
        if self.covered and self.held:
            self.covered = self.held is not own
            return self.withdrawn and self.held is own
        return None


TASKS: dict[str, type[GoAround | HideAndSeek]] = {"visible": GoAround, "memory": HideAndSeek}
