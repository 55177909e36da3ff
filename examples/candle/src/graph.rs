//! A forward pass as a CUDA graph, as servers decode. The model is unchanged, and so are its spans.

use anyhow::{Context, Result};
use candle_core::Tensor;
use candle_core::cuda::cudarc::driver::CudaGraph;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

pub struct Graph {
    graph: CudaGraph,
    /// Each replay writes its result here.
    output: Tensor,
}

impl Graph {
    pub fn capture(forward: impl Fn() -> Result<Tensor>) -> Result<Self> {
        let output = forward()?.zeros_like()?;
        let device = output.device().as_cuda_device()?;
        // Every tensor of the pass is dropped inside it, so the graph frees all that it allocates.
        let pass = || -> Result<()> { Ok(output.slice_set(&forward()?.contiguous()?, 0, 0)?) };

        // A capture cannot upload shapes and strides, so one pass puts them in candle's cache first.
        let _cache = device.enable_cuda_graph_htod_cache();
        pass()?;
        let stream = device.cuda_stream();
        stream.synchronize()?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let passed = pass();
        let graph = stream.end_capture(CUgraphInstantiate_flags(0));
        passed?;
        Ok(Self { graph: graph?.context("the capture gave no graph")?, output })
    }

    pub fn replay(&self) -> Result<Tensor> {
        self.graph.launch()?;
        Ok(self.output.clone())
    }
}
