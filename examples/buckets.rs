//! What bucketing gains: 512 small buffers go to the GPU one by one, then a bucket at a time.

#[path = "support/gpu.rs"]
mod gpu;

use std::error::Error;
use std::time::Duration;

use tracing_cuda::Stream;
use tracing_cuda::buffers::{Buffer, flatten_dense, take_buckets, to_device, unflatten_dense};
use tracing_cuda::throughput::{ExecutionStats, Module, Options, ThroughputBenchmark};

type Weights = Vec<Vec<f32>>;

const BUCKET_BYTES: usize = 128 << 10;

fn main() -> Result<(), Box<dyn Error>> {
    let device = match gpu::Gpu::open() {
        Err(gpu::NoGpu::Neither) => {
            println!("No GPU found, and no simulated driver: there is nothing to copy to.");
            return Ok(());
        }
        opened => opened?,
    };
    println!("{device}\n");
    let stream = device.context().new_stream()?;
    let _bound = Stream::from(&stream).bind();
    let weights: Weights = (0..512).map(|index| vec![index as f32; 64 << (index % 4)]).collect();

    let one_by_one = measure(&weights, |weights: &&Weights| {
        for weight in *weights {
            to_device(&stream, weight)?;
        }
        Ok::<_, tracing_cuda::Error>(())
    })?;
    println!("One copy for each of {} buffers\n{}", weights.len(), one_by_one.report());

    let bucketed = measure(&weights, |weights: &&Weights| {
        for bucket in &take_buckets(*weights, BUCKET_BYTES) {
            let flat = flatten_dense(&stream, bucket)?;
            // A view for each buffer, to pass to kernels.
            unflatten_dense(&flat, bucket)?;
        }
        Ok::<_, tracing_cuda::Error>(())
    })?;
    let buckets = take_buckets(&weights, BUCKET_BYTES);
    println!("One copy for each of {} buckets\n{}", buckets.len(), bucketed.report());

    for bucket in &buckets {
        let flat = flatten_dense(&stream, bucket)?;
        for (view, original) in unflatten_dense(&flat, bucket)?.iter().zip(bucket) {
            assert_eq!(&stream.clone_dtoh(view.data())?, *original);
        }
    }
    println!("Every buffer arrived intact. Bucketing is {}", bucketed.compare(&one_by_one));
    Ok(())
}

fn measure<'a>(
    weights: &'a Weights,
    upload: impl Module<&'a Weights>,
) -> tracing_cuda::Result<ExecutionStats> {
    ThroughputBenchmark::new(upload)
        .add_input(weights)
        .work("bytes", |weights| weights.iter().map(Buffer::size_in_bytes).sum::<usize>() as f64)
        .benchmark(Options::default().num_iters(20).until_steady(5.0, Duration::from_secs(3)))
}
