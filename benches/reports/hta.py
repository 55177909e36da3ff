"""Holistic Trace Analysis's side of the benchmark: hta.py FOLDER_WITH_ONE_TRACE"""
import json, logging, resource, sys, time

from hta.trace_analysis import TraceAnalysis

logging.disable(logging.CRITICAL)


def cpu_seconds():
    usages = map(resource.getrusage, [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN])
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


before = cpu_seconds()
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
row = analysis.get_temporal_breakdown(visualize=False).iloc[0]
print(json.dumps({
    "seconds": cpu_seconds() - before,
    "peak_bytes": 1024 * max(resource.getrusage(who).ru_maxrss for who in [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN]),
    "digest": f"time {row['kernel_time(us)']:.0f}, compute {row['compute_time(us)']:.0f}, idle {row['idle_time(us)']:.0f} us",
}))
