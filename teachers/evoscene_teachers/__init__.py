"""Frozen networks: pixels in, token features out."""

from evoscene_teachers.catalogue import Description, describe, load, outline
from evoscene_teachers.speed import Speed
from evoscene_teachers.teacher import Outline, Teacher

__all__ = ["Description", "Outline", "Speed", "Teacher", "describe", "load", "outline"]
