"""The figures that miss their targets, each with a limit that guards what has been reached.

A limit leaves room for the noise of a shared machine. docs/performance.md says where the time goes.
"""

import fnmatch

# By a pattern for "<the figure>, against <the peer>", the largest ratio that is allowed.
# The first match counts.
LIMITS = {
    # bench_awkward.py
    "the stall for * small tensors, against state_dict()": 2.1,
    # bench_buckets.py
    "10MB*many*, 99% frozen, bytes of new objects, against *": 0.12,
    "10MB*many*, 99% frozen in a folder, bytes written, against *": 0.13,
    "10MB*, 99% frozen, save to durable, against *": 0.5,
    "10MB*few*, 99% frozen in a folder, save to durable, against *": 1.35,
    "*, 99% frozen in a folder, save to durable, against *": 0.65,
    "10MB*, save to durable, against a bare obstore upload": 2.7,
    "10MB*few*, save to durable, against *": 1.25,
    "10MB*few*, CPU, against *": 1.8,
    "10MB*many*, CPU, against *": 0.4,
    "10MB*few*, verified restore, against *": 0.8,
    "10MB*many*, verified restore, against *": 1,
    "10MB*few*, stall, against dcp.async_save": 0.65,
    "10MB*, stall, against our save to a folder": 1.4,
    "2GB*many*, stall, against our save to a folder": 2.6,
    # bench_callbacks.py, whose target is a time, and so moves with the machine's speed
    "Lightning, our callback, against allowed": 2.6,
    "*, our callback, against allowed": 1.9,
    # bench_checkpoint.py
    "10MB in large tensors, extra memory*": 1.6,
    "10MB in small tensors, extra memory*": 5.5,
    "10MB*, stall, against the fastest copy into warm memory": 1.8,
    "2GB*, stall, against the fastest copy into warm memory": 2.4,
    "10MB in large tensors, stall, against DCP async_save": 0.65,
    "*, verified restore, against torch.load*": 1.25,
    "* in large tensors, save *, against torch.save + fsync*": 1.25,
    "2GB*, mean step during a write*": 1.5,
    "2GB*, longest step during a write*": 4.5,
    # bench_crashes.py
    "40MB, time lost to kills*": 0.55,
    "1GB, time lost to kills*": 1.15,
    "40MB, time lost to errors*": 3.9,
    "1GB, time lost to errors*": 1.15,
    "1GB, from a death to the next step*": 1.1,
    # bench_interfaces.py
    "request_stop and join, at ten times the size*": 60,
    # bench_loopers.py
    "a continuous tick*": 1.5,
    "stop to joined, 1 idle*": 2.3,
    "stop to joined, 8 idle*": 1.9,
    "timer lateness, p99, against TensorFlow": 1.4,
    # bench_observe.py
    "the report of 1 GB with 6 in a row*": 0.42,
    # bench_overhead.py
    "overhead per step*": 0.065,
    # bench_stats.py
    "a trace of 100,000 records*": 0.22,
}


def limit_for(figure: str) -> float | None:
    return next((limit for pattern, limit in LIMITS.items() if fnmatch.fnmatch(figure, pattern)), None)
