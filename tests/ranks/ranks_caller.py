"""One rank of `run_on_ranks`."""

import gc
import importlib
import json
import sys
from pathlib import Path

import torch.distributed as dist

source, name, folder, *arguments = json.loads(Path(sys.argv[1]).read_text())
sys.path.insert(0, str(Path(source).parent))
function = getattr(importlib.import_module(Path(source).stem), name)
dist.init_process_group("gloo")
result = function(Path(folder), *arguments)
Path(f"{sys.argv[1]}.{dist.get_rank()}").write_text(json.dumps(result))
dist.barrier()
gc.collect()
dist.destroy_process_group()
