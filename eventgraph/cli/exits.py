"""Exit statuses."""

from enum import IntEnum

from eventgraph import Status
from eventgraph.core.status import PAUSED


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    PAUSED = 3

    @classmethod
    def of_run(cls, status: Status) -> "Exit":
        if status is Status.COMPLETED:
            return cls.OK
        return cls.PAUSED if status in PAUSED else cls.FAILED
