"""Is imported once the program has set its options, and chooses by them."""

import enum
import pathlib
import sqlite3
import typing

import options
import torch
from options import Paths

torch.save(options.CONFIG["rate"], f"{Paths.run}.pt")
NAMES = sqlite3.connect(f"{Paths.run}.db")
NAMES.execute("create table if not exists names as select ? as name", (Paths.run,))
pathlib.Path(f"{Paths.run}.txt").touch()


class Fast:
    speed = "fast"


class Slow:
    speed = "slow"


class Schedule(Fast if options.CONFIG["rate"] > 0.2 else Slow):
    pass


class Run(str, enum.Enum):
    NAME = Paths.run


Label = enum.IntEnum("Label", options.LABELS)


class Step(typing.NamedTuple):
    rate: float = options.CONFIG["rate"]


def read(_):
    return repr((Schedule.speed, Run.NAME.upper(), Step(), len(Label), NAMES.execute("select * from names").fetchall()))
