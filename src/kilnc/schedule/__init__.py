"""Schedules: the steps, the sketches that propose them, and lowering to loops.

Read `nest.py` for the state that `steps/` act on, then `lowering.py`. `chooser.py` fills in the
open choices of the rules in `sketches/`.
"""

from kilnc.schedule import steps
from kilnc.schedule.chooser import choose_schedule
from kilnc.schedule.definition import Definition, define
from kilnc.schedule.lanes import lane_bytes
from kilnc.schedule.plans import Schedule, ScheduleLike, Variant, lower

__all__ = [
    "Definition",
    "Schedule",
    "ScheduleLike",
    "Variant",
    "choose_schedule",
    "define",
    "lane_bytes",
    "lower",
    "steps",
]
