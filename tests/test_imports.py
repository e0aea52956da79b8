def test_importing_loads_no_framework(run_program):
    result = run_program("import sys, stepkeeper, stepkeeper.integrations; print(*sys.modules)")
    loaded = set(result.stdout.split())
    assert "stepkeeper.stats" in loaded, result.stderr
    assert not loaded & {"torch", "jax", "tensorboard", "tensorflow", "keras", "pydantic", "omegaconf"}
    assert not loaded & {"lightning", "transformers", "wandb", "mlflow"}


def test_a_users_own_modules_named_like_our_folders_are_left_alone(run_program, tmp_path):
    for name in ("base", "stats", "coordinator", "looper", "checkpoint"):
        (tmp_path / f"{name}.py").write_text(f"print('own {name}')")
    result = run_program("import stepkeeper, stepkeeper.checkpoint; print('ours'); import stats")
    assert result.stdout.splitlines() == ["ours", "own stats"], result.stderr
