"""`Run`, and one attempt at it: the parts wired together, with limits and progress."""

from ._probe import PLAN_VARIABLE, ProbeNote, ProbePlan
from ._progress import Progress, format_metrics, format_rate
from ._run import Run
