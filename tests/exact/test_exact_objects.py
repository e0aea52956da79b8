"""What training changes in an object, and its `state_dict` leaves out."""

import types

import pytest
from exact_support import Warnings, assert_exact, through_stops, warning_of

from stepkeeper import Checkpointer, Run, SignatureMismatchError

torch = pytest.importorskip("torch")
prune = pytest.importorskip("torch.nn.utils.prune")
nn = torch.nn


def seeded_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.1), nn.Linear(3, 1))


def weights_of(model):
    return [each.tolist() for each in model.parameters()]


def stored_gradients(directory):
    return [key for key in Checkpointer(directory / "checkpoints").signature() if "pending" in key]


def zero_first(model, optimizer, step):
    optimizer.zero_grad()
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()


def zero_in_place(model, optimizer, step):
    (model if step % 2 else model[0])(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


def accumulate(model, optimizer, step):
    if step % 4 == 0:
        optimizer.zero_grad()
    model(torch.randn(2, 3)).sum().backward()
    if step % 4 == 3:
        optimizer.step()


def update_first(model, optimizer, step):
    optimizer.step()
    optimizer.zero_grad()
    model(torch.randn(2, 3)).sum().backward()


def never_zero(model, optimizer, step):
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("take_step", "are_stored"),
    [
        (zero_first, False),
        (zero_in_place, False),
        (accumulate, True),
        (update_first, True),
        (never_zero, True),
    ],
)
def test_gradients_are_stored_only_if_they_still_count(tmp_path, take_step, are_stored):
    def train(directory):
        optimizer = torch.optim.Adam((model := seeded_model()).parameters(), 0.1)
        with Run(directory, {"model": model, "optimizer": optimizer}) as run:
            for step in run.steps(6):
                take_step(model, optimizer, step)
        return weights_of(model)

    assert_exact(tmp_path, train, strides=[1])
    assert bool(stored_gradients(tmp_path / "unbroken")) == are_stored


def test_sparse_gradients_that_wait_come_back(tmp_path):
    def train(directory):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := nn.Embedding(4, 2, sparse=True)).parameters(), 0.1)
        with Run(directory, {"model": model}) as run:
            for step in run.steps(4):
                model(torch.randint(4, (3,))).square().sum().backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return weights_of(model)

    assert_exact(tmp_path, train, strides=[1])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.hidden, self.calls = seeded_model(), None, 0
        self.register_buffer("mean", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.mean += x.mean()
        self.hidden = self.inner(x + self.mean) / self.calls + (
            0 if self.hidden is None else self.hidden.detach()
        )
        return self.hidden


def test_modes_settings_and_attributes_come_back(tmp_path):
    def train(directory):
        optimizer = torch.optim.SGD((model := Recurrent()).parameters(), 0.1)
        with Run(directory, {"model": model}) as run:
            for step in run.steps(8):
                if step == 1:
                    model.inner[1].p = 0.5
                if step in (3, 6):
                    model.train(step == 6)
                    model.inner[0].requires_grad_(step == 6)
                optimizer.zero_grad()
                model(torch.randn(4, 3)).square().sum().backward()
                optimizer.step()
        return weights_of(model)

    assert_exact(tmp_path, train)


def test_what_training_has_not_changed_is_left_to_an_edited_program(tmp_path):
    for total, rate, is_trained in ((1, 0.1, True), (2, 0.3, False)):
        model = seeded_model().requires_grad_(is_trained).train(is_trained)
        model[1].p = rate
        with Run(tmp_path, {"model": model}) as run:
            list(run.steps(total))
    assert (model[1].p, model.training, model[0].weight.requires_grad) == (0.3, False, False)


def test_what_a_module_shares_stays_shared_beside_an_attribute_that_cannot_be_stored(tmp_path):
    class Policy(nn.Module):
        def __init__(self, settings, mask):
            super().__init__()
            self.settings, self.mask, self.spread = settings, mask, 1.0

        def forward(self):
            self.spread *= 0.9
            self.distribution = torch.distributions.Normal(self.mask * self.settings.scale, self.spread)
            return self.distribution.sample().item()

    def train(directory):
        torch.manual_seed(0)
        settings, mask = types.SimpleNamespace(scale=1.0), torch.ones(())
        with Run(
            directory, {"policy": (policy := Policy(settings, mask)), "settings": settings, "sum": 0}
        ) as run:
            for _ in run.steps(6):
                settings.scale *= 2
                mask += 1
                run.state["sum"] += policy()
        return run.state["sum"]

    assert_exact(tmp_path, train, strides=[2])


def test_what_is_made_for_each_epoch_and_a_parameter_of_no_module_resume(tmp_path):
    def train(directory):
        scale = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.Adam([*(model := seeded_model()).parameters(), scale], 0.1)
        with Run(directory, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.epochs(2):
                warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
                for step in run.batches(range(4)):
                    (model(torch.randn(2, 3)) * scale).sum().backward()
                    if step % 2:
                        optimizer.step()
                        optimizer.zero_grad()
                        warm_up.step()
        return weights_of(model), scale.item()

    assert_exact(tmp_path, train, strides=[1])


def test_nnx_streams_and_metrics_that_are_not_listed_are_saved_and_not_drawn_from(tmp_path):
    nnx = pytest.importorskip("flax.nnx")

    def train(directory):
        rngs, metrics = nnx.Rngs(0), nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
        with Run(directory) as run:
            for _ in run.steps(6):
                metrics.update(loss=rngs.uniform())
        return int(rngs.default.count[...]), float(metrics.compute()["loss"])

    assert assert_exact(tmp_path, train, strides=[2])[0] == 6


def test_an_optimizers_state_follows_each_parameter_by_its_name(tmp_path):
    def build(order):
        model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in order})
        return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}

    saved, live = build("ab"), build("ba")
    (saved["model"]["a"].weight.sum() + 100 * saved["model"]["b"].weight.sum()).backward()
    saved["optimizer"].step()
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, saved)
        checkpointer.restore(live)
    moments = [live["optimizer"].state[live["model"][name].weight]["exp_avg"][0, 0].item() for name in "ab"]
    assert moments == pytest.approx([0.1, 10])


def test_moments_of_another_shape_are_refused_where_the_model_is_not_in_the_state(tmp_path):
    saved, live = (torch.optim.Adam([nn.Parameter(torch.ones(size))]) for size in (2, 3))
    saved.param_groups[0]["params"][0].sum().backward()
    saved.step()
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"optimizer": saved})
        with pytest.raises(SignatureMismatchError, match="its saved exp_avg"):
            checkpointer.restore({"optimizer": live})


def test_a_scheduler_that_is_stepped_above_the_batch_loop_is_stepped_once(tmp_path):
    def train(directory):
        optimizer = torch.optim.Adam((model := seeded_model()).parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with Run(directory, {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
            for epoch in run.epochs(3):
                if epoch:
                    scheduler.step()
                for step in run.batches(range(2)):
                    zero_first(model, optimizer, step)
        return weights_of(model), scheduler.get_last_lr()

    assert_exact(tmp_path, train, strides=[1])


def test_an_optimizer_that_is_made_anew_in_each_epoch_resumes(tmp_path):
    def train(directory):
        optimizer = torch.optim.Adam((model := seeded_model()).parameters(), 0.1)
        with Run(directory, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.epochs(3):
                optimizer = torch.optim.Adam(model.parameters(), 0.1)
                for step in run.batches(range(3)):
                    zero_first(model, optimizer, step)
        return weights_of(model)

    assert_exact(tmp_path, train, strides=[1])


def test_frozen_helpers_and_idle_ones_are_not_named(tmp_path):
    def train(directory):
        model, teacher, criterion = seeded_model(), seeded_model().eval(), nn.MSELoss()
        wrapped, scaler = nn.DataParallel(model), torch.amp.GradScaler("cpu", enabled=False)
        optimizer, parameters = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
        precision = torch.autocast("cpu", torch.bfloat16)
        with Run(directory, {"model": model}) as run:
            for _ in run.steps(5):
                with precision:
                    x = torch.randn(2, 3)
                optimizer.zero_grad()
                scaler.scale(criterion(wrapped(x), teacher(x).detach())).backward()
                nn.utils.clip_grad_norm_(parameters, 1)
                scaler.step(optimizer)
                scaler.update()
        return weights_of(model)

    assert_exact(tmp_path, train, strides=[2])


def test_pruning_is_named_at_the_next_save_and_resumes_once_that_is_heeded(tmp_path):
    def train(directory, prepare=lambda layer, name: None):
        optimizer = torch.optim.Adam((model := seeded_model()).parameters(), 0.1)
        prepare(model[0], "weight")
        with Run(directory, {"model": model, "optimizer": optimizer}) as run:
            for step in run.steps(6):
                if step == 2:
                    prune.l1_unstructured(model[0], "weight", 0.5)
                zero_first(model, optimizer, step)
        return model(torch.ones(3)).tolist()

    assert "0.weight_orig is new" in warning_of(train, tmp_path / "as written")
    assert_exact(tmp_path, lambda directory: train(directory, prune.identity), strides=[2])


@pytest.mark.parametrize("change", [lambda: nn.Linear(1, 1), lambda: torch.zeros(3)])
def test_a_new_object_or_another_shape_is_named_at_the_next_save(tmp_path, change):
    def train(directory):
        with Run(directory, {"late": torch.zeros(2)}) as run:
            for _ in run.steps(1):
                run.state["late"] = change()

    assert "state['late'] no longer fits what a restart builds" in warning_of(train, tmp_path)


def test_a_layer_that_is_replaced_by_one_of_its_shape_is_named(tmp_path):
    def train(directory):
        with Run(directory, {"model": (model := seeded_model())}) as run:
            for _ in run.steps(1):
                model[2] = nn.Linear(3, 1)

    assert "a layer or a parameter has been replaced" in warning_of(train, tmp_path)


def test_a_collection_of_metrics_keeps_its_totals(tmp_path):
    metrics = pytest.importorskip("torchmetrics")

    def train(directory):
        torch.manual_seed(0)
        kinds = metrics.classification
        scores = metrics.MetricCollection(
            [kinds.BinaryAUROC(), kinds.BinaryPrecision(), kinds.BinaryRecall()]
        )
        with Run(directory, {"scores": scores}) as run:
            for _ in run.steps(6):
                scores.update(torch.rand(8), torch.randint(2, (8,)))
        return {name: value.item() for name, value in scores.compute().items()}

    assert_exact(tmp_path, train, strides=[2])


def test_an_accelerator_goes_on_in_the_middle_of_an_accumulation(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def train(directory):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3), seeded_model()
        loader = torch.utils.data.DataLoader(torch.randn(5, 3), shuffle=True)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.Adam(model.parameters(), 0.1), loader
        )
        with Run(directory, {"model": model, "optimizer": optimizer}) as run:
            for _ in run.epochs(2):
                for batch in run.batches(loader):
                    with accelerator.accumulate(model):
                        accelerator.backward(model(batch).sum())
                        optimizer.step()
                        optimizer.zero_grad()
        return weights_of(model)

    with Warnings() as said:
        assert through_stops(lambda: train(tmp_path / "stopped")) == train(tmp_path / "unbroken")
    assert said == []
