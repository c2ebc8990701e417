"""The teachers that come with EvoScene.

To add one, write a subclass of `base.BuiltInTeacher` in a new module here, and add one line to
`BUILT_IN`. `pi3.py` is a short example. The commands read this file for `--help`, so it must not
import torch.
"""

# The name after --teacher, and the class of that name as "module:Class".
BUILT_IN = {
    "pi3": "evoscene_teachers.builtin.pi3:Pi3Teacher",
    "pi3x": "evoscene_teachers.builtin.pi3x:Pi3XTeacher",
    "lingbot-depth": "evoscene_teachers.builtin.lingbot_depth:LingBotDepthTeacher",
    "dinov2": "evoscene_teachers.builtin.dinov2:Dinov2Teacher",
}
