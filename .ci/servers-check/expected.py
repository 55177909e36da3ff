"""The right answer to each query, worked out from what the clients saw and from how the example's model is made.

An answer maps a series' label values, less `job` and `hw_id`, to a range. A key of None covers all other series.
"""

from dataclasses import dataclass

LAYERS, BATCH_TOKENS = 12, 100
SHARES = {"mlp": 0.6, "attention": 0.3, "norm": 0.1}
# These have no kernels, only the gaps that a busy machine leaves. The first `norm` of a batch gets some too.
GAPS = ("batch", "layer", "readback")
# A server's only allocation is its output, which it makes before any span.
OUTPUT_BYTES = 32
CALLS_PER_BATCH = 2 + LAYERS * 4


@dataclass
class Rank:
    token_time: float
    batches_per_second: float
    tokens_per_second: float

    @property
    def busy(self):
        return self.tokens_per_second * self.token_time

    @property
    def batch_time(self):
        return self.token_time * BATCH_TOKENS


def near(value, below=0.1, above=0.1):
    return value * (1 - below), value * (1 + above)


def padded(value):
    """For a time that idle gaps can add to."""
    return near(value, above=0.3)


def by_span(whole):
    parts = {name: near(whole * share, above=0.6 if name == "norm" else 0.12) for name, share in SHARES.items()}
    return parts | {None: (0, whole * 0.2)}


def shares():
    return {name: near(share, 0.25, 0.5 if name == "norm" else 0.05) for name, share in SHARES.items()} | {None: (0, 0.2)}


def panels(ranks, with_kernels, window, stalled_for):
    """By title, the answers to a panel's queries, with `mlp` as the chosen span. Most batches are the fastest's.

    `with_kernels` is the one rank that samples its kernels."""
    each = lambda answer: {name: answer(rank) for name, rank in ranks.items()}
    total = lambda value: sum(map(value, ranks.values()))
    busy, tokens, batches = (
        total(lambda r: r.busy),
        total(lambda r: r.tokens_per_second),
        total(lambda r: r.batches_per_second),
    )
    mlp = lambda rank: rank.batch_time * SHARES["mlp"] / LAYERS
    fast, slow = min(each(mlp).values()), max(each(mlp).values())
    fast_calls = LAYERS * window * total(lambda r: r.batches_per_second * (mlp(r) == fast))
    all_calls = LAYERS * window * batches

    # How many entries the budget buys depends on the host. Each batch's own entry is always among them.
    sampling = {"sampled_out": (0, batches * (CALLS_PER_BATCH - 1) * 1.1)}

    outputs = (OUTPUT_BYTES * len(ranks), OUTPUT_BYTES * (len(ranks) + 2))

    def heat(bound):
        if bound < fast * 0.98:
            # On a busy machine, a few batches are not full.
            return 0, all_calls * 0.05 * (bound > fast / 5)
        if fast * 1.15 < bound < slow * 0.98:
            return near(fast_calls, 0.15, 0.15)
        return near(all_calls, 0.15, 0.15) if bound > slow * 1.15 else (0, all_calls * 1.15)

    return {
        "GPU time by span": [by_span(busy)],
        "Share of GPU time": [shares()],
        "GPU time per unit of work": [by_span(busy / tokens)],
        "Work per second": [{"": near(tokens)}],
        "GPU time by label": [by_span(busy)],
        # Only the span `batch` has work, and it has no kernels of its own.
        "GPU time per unit of work by label": [{"batch": (0, 0.2 * busy / tokens)}],
        "GPU time quantiles": [{"mlp": near(fast, 0.15, 0.15)}, {"mlp": near(slow, 0.15, 0.15)}],
        "GPU time heat map": [{"+Inf": heat(1), None: lambda bound: heat(float(bound))}],
        "Calls per second": [{"mlp": near(batches * LAYERS)}],
        # A batch ends in a readback, so the host is never ahead when it exits.
        "Lag": [{"batch": (0, 0.001)}, {"batch": (0, 0.1)}],
        "Mean step time": [{"batch": padded(busy / batches)}] * 2,
        "Busy against elapsed time": [{"": near(with_kernels.busy * SHARES["mlp"], 0.15, 0.15)}] * 2,
        "Kernel time by span": [
            {name: near(with_kernels.busy * share, 0.15, 0.15) for name, share in SHARES.items()} | {None: (0, 0.01)}
        ],
        "What held steps up": [{"gpu_bound": (0.1, batches * 1.15), None: (0, batches * 0.1)}],
        "GPU time by device": [each(lambda r: (r.busy * 0.85, 1.15)) | {None: (0, 0)}],
        "GPU time per unit of work by device": [each(lambda r: padded(r.token_time))],
        "Mean GPU time by device": [each(lambda r: near(mlp(r)))],
        "Memory by state": [{"pool_used": outputs, "graphs": (0, 0), "outside_pool": (0, 0), None: (1, float("inf"))}],
        "Memory held by step": [{"(outside any span)": outputs}],
        "Peak memory by span": [dict.fromkeys(["batch", *SHARES, None], (OUTPUT_BYTES, OUTPUT_BYTES))],
        "Overhead": [each(lambda r: (r.batches_per_second * 2e-6, 0.04)) | {"stalled": (0, 0)}],
        "Split error": [each(lambda r: (0, 0.05)) | {"stalled": (0, 1)}],
        "Entries timed": [each(lambda r: (0.9 / CALLS_PER_BATCH, 1.1))],
        # Each request's span is entered, and dropped, a few times on the runtime's threads.
        "Entries not timed": [
            {"unbound": (batches * 4, batches * 4 * 5), None: sampling.get}
        ],
        "Pending entries": [each(lambda r: (0, CALLS_PER_BATCH)) | {"stalled": (LAYERS * 4, LAYERS * 4)}],
        "Oldest unfinished work": [each(lambda r: (0, 1)) | {"stalled": (stalled_for - 4, stalled_for)}],
        "Faults and stalls": [{"stall": (1, 1)} | dict.fromkeys(["fault", "driver_error", "out_of_memory"], (0, 0))],
        "Problems": [{"gpu_stalled": (1, 1), "step_blocked": (0, 1), None: (0, 0)}],
    }


def sampled_panels(rank):
    """By title, the answers for one rank whose spans are mostly sampled out."""
    mlp = rank.batch_time * SHARES["mlp"] / LAYERS
    return {
        "GPU time by span": [by_span(rank.busy)],
        "GPU time per unit of work": [by_span(rank.token_time)],
        "Work per second": [{"": near(rank.tokens_per_second)}],
        "GPU time quantiles": [{"mlp": near(mlp, 0.15, 0.15)}, {"mlp": (mlp * 0.85, rank.batch_time)}],
        "Calls per second": [{"mlp": near(rank.batches_per_second * LAYERS)}],
        "Overhead": [{"fast": (0.001, 0.011)}],
        "Entries timed": [{"fast": (0.001, 0.5)}],
    }


def rules(ranks, earlier):
    """By name, the answer to each rule, after a deployment that replaced one of the `earlier` ranks by a slow one."""
    cost = lambda ranks: sum(r.busy for r in ranks.values()) / sum(r.tokens_per_second for r in ranks.values())

    def by_rank(answer):
        return {f"{name} {span}": it for name, rank in ranks.items() for span, it in answer(rank).items() if span}

    slowest = max(ranks, key=lambda name: ranks[name].token_time)
    slowness = ranks[slowest].token_time / min(rank.token_time for rank in ranks.values())
    gaps_too = {None: (0, float("inf"))}
    return {
        "instance_span:gpu_time:rate5m": by_rank(lambda r: by_span(r.busy)) | {None: (0, 0.2)},
        # A span with no kernels may have no time at all, and then has no series.
        "instance_span:gpu_units:rate5m": by_rank(lambda r: dict.fromkeys(SHARES, near(r.tokens_per_second)))
        | {None: by_rank(lambda r: dict.fromkeys(GAPS, near(r.tokens_per_second))).get},
        "instance_span:gpu_time_per_unit:rate5m": by_rank(lambda r: by_span(r.token_time)) | gaps_too,
        "job_span:gpu_time_per_unit:rate5m": by_span(cost(ranks)),
        "job_span:gpu_time:share5m": shares(),
        "GpuSpanRegression": dict.fromkeys(["mlp", "attention"], near(cost(ranks) / cost(earlier))) | gaps_too,
        "GpuStraggler": {f"{slowest} {span}": near(slowness) for span in ["mlp", "attention"]} | gaps_too,
        "GpuStall": {"stalled": (1, 1)},
        # The stalled server's thread is blocked too, in its readback.
        "GpuStepBlocked": {None: {"stalled": (1, 1)}.get},
        "GpuBriefStall": {},
        "GpuLayerProblem": {},
        "GpuFault": {},
        "instance_device:gpu_memory_available:bytes": {None: (1, float("inf"))},
        "GpuMemoryRunningOut": {},
        "GpuSamplesMissing": {},
        "GpuMetricsMissing": {"": (1, 1)},
    }
