"""Sentences for the operator, each with the weight that it should be shown with."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from citadel.durations import format_duration, format_time


@dataclass(frozen=True, slots=True)
class Line:
    """One sentence or a few. A warning says that something will break, or will not work as the operator may hope."""

    text: str
    tone: Literal["plain", "key", "warning"] = "plain"


def when(moment: datetime, now: datetime) -> str:
    """Returns the date, and how far off it is."""
    gap = abs(moment - now)
    if gap < timedelta(seconds=1):
        return f"{format_time(moment)} (now)"
    if gap >= timedelta(days=3):
        span = f"{gap.days} days"
    else:
        span = format_duration(gap if gap < timedelta(hours=1) else gap - timedelta(seconds=gap.seconds % 60))
    return f"{format_time(moment)} ({f'in {span}' if moment > now else f'{span} ago'})"
