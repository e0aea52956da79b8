"""Keeping torch, trainers and trackers off the network, and out of the developer's home."""

# torch's store asks DNS for the name of each client, until one such look-up has failed. A rank that is
# forked during a look-up inherits glibc's resolver locked, and waits for it for ever.
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # glibc then asks no name server
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or torch would warn that it has found no name
}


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
