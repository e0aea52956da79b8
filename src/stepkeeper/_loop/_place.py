"""The places at which the training thread crosses a boundary."""

from enum import Enum


class Place(Enum):
    """The value is for the error that tells of ranks at different places."""

    RESUME = "a resume"  # of a trainer that owns the loop
    STEPS_START = "the start of the steps"
    EPOCHS_START = "the start of the epochs"
    BATCHES_START = "the start of the batches"
    STEP_END = "the end of a step"
    BATCHES_END = "the end of the batches"
    BREAK = "a break"
    EPOCH_END = "the end of an epoch"
    STEPS_END = "the end of the steps"
    EPOCHS_END = "the end of the epochs"
    RUN_END = "the end of the run"


# Only here can a job be due by time. Elsewhere, as after the loop, the state may be put to other uses.
IN_TRAINING = (Place.STEP_END, Place.EPOCH_END)
# Here the state is saved, and the boundary returns only once that is durable.
FINAL = (Place.STEPS_END, Place.EPOCHS_END, Place.RUN_END)
