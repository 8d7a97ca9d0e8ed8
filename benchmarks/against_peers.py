"""Time `mc_dropout` and `decompose`, with all terms, against mutual information alone by other means.

``python -m benchmarks.against_peers --device cuda`` prints the sampling table without storing it.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from typing import Any

import pandas as pd
import torch
from torch import nn
from tqdm import tqdm

import biasvar
from benchmarks.baselines import Job, create_baselines
from benchmarks.workloads import (
    CPU_WORKLOADS,
    CUDA_WORKLOADS,
    STORED_LOGITS,
    StoredLogits,
    Workload,
    train_digit_classifiers,
)
from biasvar.harness.timing import measure_seconds

DRAW_COUNT = 100
# The two sides alternate, so that a period of high machine load cannot slow only one.
MAX_ROUND_COUNT = 5
MAX_SECONDS_PER_WORKLOAD = 6
TARGET_RELATIVE_ERROR = 0.01
ERROR_DRAW_COUNT = 400
HAS_PEER_LIBRARIES = all(map(find_spec, ("baal", "torch_uncertainty")))


def benchmark_sampling() -> pd.DataFrame:
    return pd.DataFrame(map(time_sampling, tqdm(CPU_WORKLOADS)))


def benchmark_stored_logits() -> pd.DataFrame:
    return pd.DataFrame(map(time_stored_logits, STORED_LOGITS))


def benchmark_time_to_error() -> pd.DataFrame:
    """Seconds to estimate the mutual information of each input, or its mean, to `TARGET_RELATIVE_ERROR`.

    The time is extrapolated from the standard error, which falls as the square root of the draw count. The
    peers draw a mask for each input, so they have the standard error of ``shared_masks=False``.
    """
    records = []
    for workload, x in train_digit_classifiers():
        model = workload.build_model()
        name, job, batch_size = select_fastest_peer(workload, model, "cpu")
        peer_seconds = measure_seconds(job, x[:batch_size].clone) * len(x) / batch_size
        for shared_masks in (True, False):
            sample = partial(biasvar.mc_dropout, model, shared_masks=shared_masks)
            result = sample(x, draws=ERROR_DRAW_COUNT)
            assert result.stderr is not None and result.mutual_information is not None
            assert result.stderr.mutual_information is not None
            errors: dict[str, Any] = {
                "single_input": (result.stderr.mutual_information / result.mutual_information).median(),
                "mean": result.stderr.mean("mutual_information") / result.mean("mutual_information"),
            }
            timings = {
                f"shared_masks={shared_masks}": measure_seconds(partial(sample, draws=DRAW_COUNT), x.clone)
            }
            for method, seconds in (timings if shared_masks else timings | {name: peer_seconds}).items():
                record: dict[str, Any] = {"work": workload.name, "inputs": len(x), "method": method}
                for job_name, error in errors.items():
                    draw_count = ERROR_DRAW_COUNT * (float(error) / TARGET_RELATIVE_ERROR) ** 2
                    record |= {
                        f"{job_name}_draws": draw_count,
                        f"{job_name}_s": seconds * draw_count / DRAW_COUNT,
                    }
                records.append(record)
    return pd.DataFrame(records)


def select_fastest_peer(workload: Workload, model: nn.Module, device: str) -> tuple[str, Job, int]:
    """The name, the job and the batch size with the lowest time for each input."""
    jobs = list(create_baselines(model, DRAW_COUNT, workload.class_dim))
    if HAS_PEER_LIBRARIES and workload.supports_peer_libraries and device == "cpu":
        from benchmarks.peers import create_peer_jobs

        jobs += create_peer_jobs(model, DRAW_COUNT)
    settings = [
        (name, job, batch_size)
        for name, job in jobs
        for batch_size in workload.peer_batch_sizes
        if "replicated" not in name or batch_size <= workload.max_replicated_batch_size
    ]
    return min(settings, key=lambda setting: _time_per_input(workload, device, setting[1], setting[2], 0.05))


def time_sampling(workload: Workload, device: str = "cpu") -> dict[str, Any]:
    torch.manual_seed(0)
    model = workload.build_model().eval().to(device)
    with torch.no_grad():
        labels = model(workload.make_inputs(workload.row_count).to(device)).argmax(workload.class_dim)
    sample = partial(
        biasvar.mc_dropout,
        model,
        target=labels,
        draws=DRAW_COUNT,
        class_dim=workload.class_dim,
        **workload.keywords,
    )
    name, job, batch_size = select_fastest_peer(workload, model, device)
    our_times, peer_times = [], []
    for _ in range(MAX_ROUND_COUNT):
        our_times.append(_time_per_input(workload, device, sample, workload.row_count))
        peer_times.append(_time_per_input(workload, device, job, batch_size))
        if sum(our_times) * workload.row_count + sum(peer_times) * batch_size > MAX_SECONDS_PER_WORKLOAD:
            break
    return {
        "work": workload.name,
        "inputs": workload.row_count,
        "our_ms": 1e3 * min(our_times),
        "peer_ms": 1e3 * min(peer_times),
        "peer": f"{name}, batch {batch_size}",
        "floor": workload.min_speedup,
    }


def time_stored_logits(workload: StoredLogits) -> dict[str, Any]:
    from benchmarks import peers

    torch.manual_seed(0)
    logits = workload.make_logits()
    labels, draws_last = logits[0].argmax(1), logits.movedim(0, -1).contiguous()
    jobs: dict[str, tuple[Job, torch.Tensor]] = {
        "ours": (partial(biasvar.decompose, target=labels), logits),
        "baal": (peers.compute_baal_information, draws_last),
        "torch-uncertainty": (peers.compute_torch_uncertainty_information, logits),
    }
    rounds = [
        {name: measure_seconds(job, job_input.detach) for name, (job, job_input) in jobs.items()}
        for _ in range(MAX_ROUND_COUNT)
    ]
    seconds = {name: min(timings[name] for timings in rounds) for name in jobs}
    our_seconds, peer = seconds.pop("ours"), min(seconds, key=seconds.__getitem__)
    return {
        "shape": " x ".join(f"{size:,}" for size in workload.shape)
        + (workload.label and f", {workload.label}"),
        "our_ms": 1e3 * our_seconds,
        "peer_ms": 1e3 * seconds[peer],
        "peer": peer,
    }


def _time_per_input(
    workload: Workload, device: str, job: Job, row_count: int, min_total_seconds: float = 0.15
) -> float:
    def make_inputs() -> torch.Tensor:
        with torch.device(device):
            return workload.make_inputs(row_count)

    if device != "cpu":
        # The first call loads kernels and grows the allocator's pool.
        job(make_inputs())
    return measure_seconds(job, make_inputs, min_total_seconds) / row_count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against_peers", description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or a CUDA device, which uses larger workloads")
    parser.add_argument("--only", nargs="+", default=[""], help="run the workloads whose names contain these")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for workload in CPU_WORKLOADS if arguments.device == "cpu" else CUDA_WORKLOADS:
        if any(part in workload.name for part in arguments.only):
            record = time_sampling(workload, arguments.device)
            template = "{work:38} {speedup:6.2f}x  {our_ms:9.4f} ms  {peer_ms:9.4f} ms  {peer}"
            print(template.format(**record, speedup=record["peer_ms"] / record["our_ms"]), flush=True)


if __name__ == "__main__":
    main()
