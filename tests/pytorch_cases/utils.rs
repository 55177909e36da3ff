//! The buffer and device helpers, on the simulated driver.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use serde_json::{Value, json};
use sim::Sim;
use tracing_cuda::buffers::{self, Buffer, Element, Shaped, Sparse};
use tracing_cuda::{Device, DeviceSpec};

use crate::{Family, Outcome, array, get, text};

pub const FAMILY: Family =
    Family { ops: &["take_tensors", "flatten_unflatten", "accumulate", "get_device_index"], run };

fn run(_: &Value, op: &str, args: &Value) -> Outcome {
    let sim = Sim::start();
    match op {
        "take_tensors" => take_tensors(&sim.gpu(0).stream(), args),
        "flatten_unflatten" => flatten_unflatten(&sim.gpu(0).stream(), get(args, "shapes")),
        "accumulate" => {
            let fold: fn(i64, i64) -> i64 = match text(&args["fn"]) {
                "add" => |a, b| a + b,
                "mul" => |a, b| a * b,
                other => panic!("unknown fn {other}"),
            };
            Ok(buffers::accumulate(get::<Vec<i64>>(args, "values"), fold).collect())
        }
        "get_device_index" => get_device_index(&sim, args),
        _ => unreachable!(),
    }
}

fn zeros<T: Element>(stream: &Arc<CudaStream>, shape: Vec<usize>) -> Shaped<CudaSlice<T>> {
    Shaped::new(stream.alloc_zeros(shape.iter().product()).unwrap(), shape).unwrap()
}

fn tensor<T: Element>(stream: &Arc<CudaStream>, described: &Value) -> Box<dyn Buffer> {
    let shape: Vec<usize> = get(described, "shape");
    let Some(nnz) = get::<Option<usize>>(described, "nnz") else {
        return Box::new(zeros::<T>(stream, shape));
    };
    Box::new(Sparse::new(zeros::<i64>(stream, vec![shape.len(), nnz]), zeros::<T>(stream, vec![nnz]), shape))
}

fn take_tensors(stream: &Arc<CudaStream>, args: &Value) -> Outcome {
    let make = |described: &Value| match text(&described["dtype"]) {
        "uint8" => tensor::<u8>(stream, described),
        // Rust has no `f16` yet, and only the size matters.
        "float16" => tensor::<u16>(stream, described),
        "float32" => tensor::<f32>(stream, described),
        "int64" => tensor::<i64>(stream, described),
        other => panic!("unknown dtype {other}"),
    };
    let tensors: Vec<_> = array(&args["tensors"]).iter().map(make).collect();
    let position = |tensor: &Box<_>| tensors.iter().position(|other| std::ptr::eq(other, tensor)).unwrap();
    let positions = |bucket: Vec<&Box<dyn Buffer>>| bucket.into_iter().map(position).collect::<Vec<_>>();

    let buckets = buffers::take_buckets(&tensors, get(args, "size_limit"));
    let reordered = buffers::reorder_as(buckets.concat(), &tensors)?;
    Ok(json!({
        "buckets": buckets.into_iter().map(positions).collect::<Vec<_>>(),
        "reordered": positions(reordered),
    }))
}

fn flatten_unflatten(stream: &Arc<CudaStream>, shapes: Vec<Vec<usize>>) -> Outcome {
    let tensors: Vec<_> = shapes.into_iter().map(|shape| zeros::<f32>(stream, shape)).collect();
    let flat = buffers::flatten_dense(stream, &tensors)?;
    let base = flat.as_view().device_ptr(stream).0;
    let views = buffers::unflatten_dense(&flat, &tensors)?.into_iter().map(
        |view| json!({ "offset": (view.data().device_ptr(stream).0 - base) / 4, "shape": view.shape() }),
    );
    Ok(json!({ "numel": flat.as_view().len(), "views": views.collect::<Vec<_>>() }))
}

fn get_device_index(sim: &Sim, args: &Value) -> Outcome {
    let mut device = match &args["device"] {
        Value::Null => DeviceSpec::default(),
        Value::String(text) => text.parse()?,
        _ => DeviceSpec::from(get::<i64>(args, "device")),
    };
    if get(args, "optional") {
        device = match get(args, "current_device") {
            current @ ..sim::DEVICES => {
                let _gpu = sim.gpu(current);
                device.or_current()?
            }
            // The simulated driver has too few devices to make this one current.
            current => device.or(Device::new(current as u32)),
        };
    }
    Ok(json!(if get(args, "allow_cpu") { device.index_or_cpu() } else { device.index() }?))
}
