"""Keeping trainers and trackers off the network, and out of the developer's home."""


def offline_variables(home):
    homes = ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "KERAS_HOME", "HF_HOME")
    return dict.fromkeys(homes, str(home)) | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "KERAS_BACKEND": "torch",  # which every Python has a build of
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"{home}/mlruns",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
    }
