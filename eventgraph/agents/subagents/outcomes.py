"""How a call on an agent ends: values to `match` on."""

from typing import Generic, Literal, TypeAlias, TypeVar

from msgspec import Struct

from eventgraph.core.events import Usage
from eventgraph.core.showing import bounded
from eventgraph.log.views import Child, Interrupt

R = TypeVar("R")


@bounded
class Failed(Struct, frozen=True):
    """Something raised. The child's log has the traceback."""

    message: str
    type: str = ""
    """The name of the exception's class."""

    def __str__(self) -> str:
        return f"it failed with {self.type}: {self.message}"


@bounded
class OutputInvalid(Struct, frozen=True):
    """The answer was cut off or did not fit its type, and its correction, `text`, failed too."""

    problems: list[str]
    text: str

    def __str__(self) -> str:
        return f"its report was invalid: {'; '.join(self.problems)}"


@bounded
class StepLimitReached(Struct, frozen=True):
    """The agent took all the steps of its own limit, or all that its parent had left."""

    steps: int
    """How many it has taken."""

    def __str__(self) -> str:
        return f"it reached its step limit after {self.steps} steps"


@bounded
class TokenLimitReached(Struct, frozen=True):
    """The agent spent its own token budget, or its parent's."""

    tokens: int | None
    """How many it has used."""

    def __str__(self) -> str:
        return f"it reached its token limit after {self.tokens} tokens"


@bounded
class Blocked(Struct, frozen=True):
    """A guardrail objected."""

    message: str
    stage: Literal["input", "output"]

    def __str__(self) -> str:
        return f"a guardrail blocked its {self.stage}: {self.message}"


Reason: TypeAlias = Failed | OutputInvalid | StepLimitReached | TokenLimitReached | Blocked


@bounded
class Reported(Struct, Generic[R], frozen=True):
    """The agent finished, and its report passed every check."""

    report: R
    child: Child
    usage: Usage = Usage()
    """As in every outcome: of the child's whole run, its own children included."""


@bounded
class Suspended(Struct, frozen=True):
    """The agent waits for answers or, with no `interrupts`, at a safe point."""

    child: Child
    interrupts: list[Interrupt]
    usage: Usage = Usage()


@bounded
class Refused(Struct, frozen=True):
    """The agent ran, and gave no report."""

    child: Child
    reason: Reason
    usage: Usage = Usage()


@bounded
class NotStarted(Struct, frozen=True):
    """No child came to exist."""

    reason: Reason
    usage: Usage = Usage()


Outcome: TypeAlias = Reported[R] | Suspended | Refused | NotStarted
