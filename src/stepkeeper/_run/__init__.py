"""`Run`, and one attempt at it: the parts wired together, with limits and progress."""

from stepkeeper._run._progress import Progress, format_rate, format_value
from stepkeeper._run._run import Run
