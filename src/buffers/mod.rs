//! Flattening, bucketing and moving device buffers, as `torch._utils` does.
