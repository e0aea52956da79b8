"""TensorFlow's variables and Keras's objects in the state."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from cli_support import rows_of
from crash_support import ENVIRONMENT
from exact_support import assert_exact, warning_of
from warm_support import KERAS, run_warm

from stepkeeper import Checkpointer, Run, SignatureMismatchError, UnstorableError


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras_custom_loops_resume_exactly_and_take_a_new_rate(tmp_path, backend):
    if not all(map(importlib.util.find_spec, ["keras", backend])):
        pytest.skip(f"needs keras and {backend}")
    result = run_warm(KERAS[backend], [Path(__file__).with_name("keras_loops.py"), tmp_path], env=ENVIRONMENT)
    assert (result.returncode, result.stdout) == (0, f"{backend}\n"), result.stderr


def test_so_they_do_on_tensorflow(tmp_path, tf):
    import keras_loops

    keras_loops.check(tmp_path)


def test_a_gradient_tape_loop_resumes_exactly(tmp_path, tf):
    class Linear(tf.Module):
        def __init__(self):
            self.w = tf.Variable(tf.random.normal((3, 1)))

    def train(folder):
        tf.random.set_seed(0)
        tf.random.set_global_generator(tf.random.Generator.from_seed(1))
        model, bias, noise = Linear(), tf.Variable(0.0), tf.random.Generator.from_seed(2)
        optimizer = tf.keras.optimizers.Adam(0.1)
        data = tf.data.Dataset.from_tensor_slices(np.eye(6, 3, dtype="float32")).shuffle(6, seed=0).batch(2)

        @tf.function
        def train_step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((x @ model.w + bias - noise.normal(())) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, [model.w, bias]), [model.w, bias], strict=True))
            return loss

        smoothed = tf.zeros(())
        with Run(folder, {"model": model, "bias": bias, "noise": noise, "optimizer": optimizer}) as run:
            for _ in run.epochs(2):
                for x in run.batches(data):
                    x += tf.random.normal(x.shape) + tf.random.get_global_generator().normal(x.shape)
                    smoothed = 0.9 * smoothed + train_step(x)
                    run.log(loss=smoothed, bias=bias)
        return model.w.numpy().tolist(), rows_of(folder)

    assert_exact(tmp_path, train, strides=[3])


def test_a_random_op_inside_a_tf_function_is_named(tmp_path, run_program):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs tensorflow")
    source = """
        import tensorflow as tf, stepkeeper
        w = tf.Variable(0.0)
        @tf.function
        def add_noise():
            w.assign_add(tf.random.normal(()))
        with stepkeeper.Run("run", {"w": w}) as run:
            for _ in run.steps(5):
                add_noise()
    """
    assert "add_noise at its definition: its RandomStandardNormal draws" in run_program(source).stderr


def test_an_optimizer_that_the_state_lacks_is_named(tmp_path, tf):
    def train(folder):
        w, optimizer = tf.Variable([1.0]), tf.keras.optimizers.Adam()
        with Run(folder, {"w": w}) as run:
            for _ in run.steps(5):
                optimizer.apply([w * 2], [w])

    assert '"optimizer": optimizer,' in warning_of(train, tmp_path)


def test_tensors_and_variables_come_back_as_what_they_were(tmp_path, tf):
    saved = {
        "tensor": tf.constant([1, 2], tf.bfloat16),
        "made": tf.Variable([3], trainable=False),
        "own": tf.Variable(4.0),
    }
    restored = {"tensor": None, "made": None, "own": (own := tf.Variable(0.0))}
    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, saved)
        checkpoints.restore(restored)
        with pytest.raises(SignatureMismatchError, match=r"float32\[\] in the checkpoint, float32\[2\]"):
            checkpoints.restore({"own": tf.Variable([0.0, 0.0])})
        with pytest.raises(UnstorableError, match="its dtype is string"):
            checkpoints.save(2, {"text": tf.constant("a")})
    assert restored["own"] is own
    assert not restored["made"].trainable
    for name, value in saved.items():
        assert (type(restored[name]), restored[name].dtype) == (type(value), value.dtype)
        assert np.array_equal(restored[name], value)


def test_a_keras_model_of_another_shape_is_refused_untouched(tmp_path, tf):
    def model(width):
        return tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(width)])

    with Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"model": model(2)})
        with pytest.raises(
            SignatureMismatchError, match=r"variable 0 is \[3, 4\], and the saved one \[3, 2\]"
        ):
            checkpoints.restore({"model": model(4)})


def test_a_keras_optimizer_takes_momentum_and_a_schedule_of_the_users_but_no_other_kinds_moments(
    tmp_path, tf
):
    class Halving(tf.keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.5 ** tf.cast(step, "float32")

    def train(optimizer, total):
        with Run(tmp_path, {"w": (w := tf.Variable([0.0])), "optimizer": optimizer}) as run:
            for _ in run.steps(total):
                optimizer.apply([tf.ones(1)], [w])
        return w.numpy().item()

    optimizers = tf.keras.optimizers
    assert train(optimizers.SGD(1.0), 1) == -1
    assert train(optimizers.SGD(1.0, momentum=0.5), 2) == -2
    assert train(optimizers.SGD(Halving(), momentum=0.5), 3) == -2 - 0.5 - 0.25
    with pytest.raises(SignatureMismatchError, match="another kind of optimizer, SGD"):
        train(optimizers.RMSprop(), 4)
