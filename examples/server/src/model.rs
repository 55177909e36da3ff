//! A made-up encoder. Its kernels only take time, in proportion to the tokens.
//!
//! As in candle's models, its spans are made once, at TRACE level, and entered on every pass.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaSlice, CudaStream, DriverError};
use tracing::{Span, trace_span};

use crate::gpu::Gpu;

const DIMENSIONS: usize = 8;
const LAYERS: u32 = 12;

pub struct Model {
    gpu: Gpu,
    stream: Arc<CudaStream>,
    token_time: Duration,
    output: CudaSlice<f32>,
    layer: Span,
    /// Each with its number of kernels, which all take the same time.
    parts: [(Span, u32); 3],
    readback: Span,
}

impl Model {
    pub fn load(gpu: Gpu, token_time: Duration) -> Result<Self, DriverError> {
        let stream = gpu.context().new_stream()?;
        Ok(Self {
            output: stream.alloc_zeros(DIMENSIONS)?,
            layer: trace_span!("layer"),
            parts: [(trace_span!("norm"), 1), (trace_span!("attention"), 3), (trace_span!("mlp"), 6)],
            readback: trace_span!("readback"),
            gpu,
            stream,
            token_time,
        })
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    pub fn forward(&self, tokens: u32) -> Result<Vec<f32>, DriverError> {
        let kernels = LAYERS * self.parts.iter().map(|(_, kernels)| kernels).sum::<u32>();
        let kernel_time = self.token_time * tokens / kernels;
        for _ in 0..LAYERS {
            let _layer = self.layer.enter();
            for (span, kernels) in &self.parts {
                let _part = span.enter();
                for _ in 0..*kernels {
                    self.gpu.spin(&self.stream, kernel_time)?;
                }
            }
        }
        self.readback.in_scope(|| self.stream.clone_dtoh(&self.output))
    }
}
