"""Every interpreter that a test starts runs this first."""

import gc

gc.set_threshold(20_000)  # at Python's own, collections take a fifth of the time that imports do
