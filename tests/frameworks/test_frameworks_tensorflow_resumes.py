"""TensorFlow's streams that cannot be saved, and a Keras optimizer's average that begins at a resume."""

import numpy as np
import pytest
from exact_support import assert_exact, warning_of

from stepkeeper import Checkpointer, Run


@pytest.fixture(autouse=True)
def tensorflow():
    """Not at the top of the file, where every worker would import it."""
    global tf
    tf = pytest.importorskip("tensorflow")


def adding(noise):
    def train(folder):
        tf.random.set_seed(0)
        total = tf.Variable(0.0)
        with Run(folder, {"total": total}) as run:
            for step in run.steps(4):
                total.assign_add(noise(step))
        return total.numpy()

    return train


def with_one_seed(step):
    return tf.random.normal((), seed=7)


def with_a_seed_for_each_step(step):
    return tf.random.normal((), seed=step) + tf.random.normal((), seed=step)


def seeded_anew(step):
    tf.random.set_seed(step)
    return tf.random.normal((), seed=7)


def test_an_eager_op_with_a_seed_of_its_own_is_named(tmp_path):
    said = warning_of(adding(with_one_seed), tmp_path)
    assert "with_one_seed at its definition: its random op with a seed= of its own" in said


@pytest.mark.parametrize("noise", [with_a_seed_for_each_step, seeded_anew])
def test_one_whose_stream_lasts_for_a_single_step_is_exact(tmp_path, noise):
    assert_exact(tmp_path, adding(noise), strides=[3])


def test_an_average_that_is_turned_on_at_a_resume_starts_from_the_weights(tmp_path):
    def build(**options):
        return tf.Variable([5.0]), tf.keras.optimizers.SGD(1.0, ema_momentum=0.5, **options)

    def train(total, **options):
        weight, optimizer = build(**options)
        with Run(tmp_path, {"optimizer": optimizer, "weight": weight}) as run:
            for _ in run.steps(total):
                optimizer.apply([tf.ones(1)], [weight])
        optimizer.finalize_variable_values([weight])
        return weight.numpy().item()

    assert train(2) == 3
    weight, optimizer = build(use_ema=True)
    Checkpointer(tmp_path / "checkpoints").restore({"weight": weight, "optimizer": optimizer})
    optimizer.finalize_variable_values([weight])
    assert weight.numpy().item() == 3
    assert train(3, use_ema=True) == np.mean([3, 2])
