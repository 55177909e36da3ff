//! Two made-up language models, which share their code and so their spans' names. Their kernels only take time.
//!
//! As in candle's models, the spans are made once, at TRACE level, and entered on every pass.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaSlice, CudaStream, DriverError};
use serde::Deserialize;
use tracing::{Span, trace_span};

use crate::gpu::Gpu;

const DIMENSIONS: usize = 8;
const LAYERS: u32 = 12;
/// The kernels of a layer's `norm`, `attention` and `mlp`.
const KERNELS: [u32; 3] = [1, 3, 6];
/// A decode step has to read all the weights, so it takes at least as long as a prefill of this many tokens.
const LEAST_DECODE_TOKENS: u32 = 400;
/// Attention takes one token's time for this many tokens of context.
const CONTEXT_PER_TOKEN: u32 = 32;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ModelName {
    #[default]
    Text,
    /// This one takes twice as long.
    Code,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// Reads a prompt.
    Prefill,
    /// Adds one token to each request.
    Decode,
}

/// What one pass through a model works on.
#[derive(Clone, Copy)]
pub struct Pass {
    pub model: ModelName,
    pub phase: Phase,
    pub tokens: u32,
    /// How many earlier tokens attention has to read.
    pub context: u32,
}

impl ModelName {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Code => "code",
        }
    }
}

impl Phase {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

pub struct Models {
    gpu: Gpu,
    stream: Arc<CudaStream>,
    token_time: Duration,
    output: CudaSlice<f32>,
    layer: Span,
    parts: [Span; 3],
    readback: Span,
}

impl Models {
    pub fn load(gpu: Gpu, token_time: Duration) -> Result<Self, DriverError> {
        let stream = gpu.context().new_stream()?;
        Ok(Self {
            output: stream.alloc_zeros(DIMENSIONS)?,
            layer: trace_span!("layer"),
            parts: [trace_span!("norm"), trace_span!("attention"), trace_span!("mlp")],
            readback: trace_span!("readback"),
            gpu,
            stream,
            token_time,
        })
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    pub fn forward(&self, pass: Pass) -> Result<Vec<f32>, DriverError> {
        let kernel_times = self.kernel_times(pass);
        for _ in 0..LAYERS {
            let _layer = self.layer.enter();
            for ((span, kernels), time) in self.parts.iter().zip(KERNELS).zip(kernel_times) {
                let _part = span.enter();
                for _ in 0..kernels {
                    self.gpu.spin(&self.stream, time)?;
                }
            }
        }
        self.readback.in_scope(|| self.stream.clone_dtoh(&self.output))
    }

    /// The time of one kernel of `norm`, of `attention` and of `mlp`.
    fn kernel_times(&self, pass: Pass) -> [Duration; 3] {
        let token_time = self.token_time * if pass.model == ModelName::Code { 2 } else { 1 };
        let tokens = match pass.phase {
            Phase::Prefill => pass.tokens,
            Phase::Decode => pass.tokens.max(LEAST_DECODE_TOKENS),
        };
        let time = token_time * tokens / (LAYERS * KERNELS.iter().sum::<u32>());
        let context_time = token_time * pass.context / (CONTEXT_PER_TOKEN * LAYERS * KERNELS[1]);
        [time, time + context_time, time]
    }
}
