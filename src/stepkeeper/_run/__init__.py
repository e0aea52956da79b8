"""`Run`, and one attempt at it: the parts wired together, with limits and progress."""

from ._launcher import (
    LAUNCHER_VARIABLE,
    STEP_BYTES,
    Entered,
    Hello,
    Left,
    Sharing,
    Welcome,
    digest_of_environment,
)
from ._probe import PLAN_VARIABLE, ProbeNote, ProbePlan
from ._progress import Progress, format_metrics, format_rate, format_step, format_value
from ._run import Run
from ._trainer_run import TrainerRun
