//! Tree, averages and table of a list of events.

use std::sync::Arc;

use sha2::{Digest, Sha256};
use tracing_cuda::profile::pytorch::{DeviceType, EventList, FunctionEvent, KeyOptions, SortBy};

use crate::cost::Cost;

/// A layer, four levels deep and with one duplicate: name, start, end, its kernel's duration, and whether it is
/// on the GPU. Blocks take turns on 4 threads, and the first name is numbered from 0 to 49.
pub const BLOCK: [(&str, u32, u32, u32, bool); 10] = [
    ("layer", 0, 95, 0, false),
    ("aten::linear", 2, 50, 0, false),
    ("aten::t", 3, 10, 0, false),
    ("aten::transpose", 4, 8, 0, false),
    ("aten::addmm", 12, 48, 30, false),
    ("cudaLaunchKernel", 20, 30, 0, false),
    ("aten::relu", 55, 90, 0, false),
    ("aten::clamp_min", 57, 88, 0, false),
    ("aten::clamp_min", 60, 85, 0, false),
    ("sgemm_128x64_nn", 32, 62, 0, true),
];

pub fn run(count: usize) -> Cost {
    let names = BLOCK.map(|(name, ..)| Arc::<str>::from(name));
    let layers: Vec<Arc<str>> = (0..50).map(|layer| format!("layer_{layer}").into()).collect();
    let event = |index: usize| {
        let (number, slot) = (index / BLOCK.len(), index % BLOCK.len());
        let (_, start, end, kernel, on_gpu) = BLOCK[slot];
        let name = Arc::clone(if slot == 0 { &layers[number % 50] } else { &names[slot] });
        let at = |offset| (number / 4 * 100) as f64 + f64::from(offset);
        let mut event = FunctionEvent::new(index as u64, name, number as u64 % 4, at(start), at(end))
            .with_stack(Vec::<&str>::new())
            .with_input_shapes(Vec::new())
            .with_device_type(if on_gpu { DeviceType::Cuda } else { DeviceType::Cpu });
        if kernel > 0 {
            event.append_kernel(Arc::clone(&names[9]), 0, kernel.into()).unwrap();
        }
        event
    };
    let mut events: EventList = (0..count).map(event).collect();
    let (table, cost) = Cost::of(|| {
        events.build_tree().unwrap();
        events
            .key_averages(KeyOptions::default())
            .unwrap()
            .table()
            .sort_by(SortBy::SelfCpuTimeTotal)
            .to_string()
    });
    Cost { digest: format!("{:x}", Sha256::digest(table)), ..cost }
}
