//! A throughput benchmark, as `torch.utils.throughput_benchmark` has it.
