//! Reading traces: torch.profiler's, other tools', damaged ones and nonsense.

mod fuzz;
mod layouts;
mod quirks;
mod torch;

use std::io::Read;

use tracing_cuda::{Profile, Result};

const TORCH_TRACE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/traces/encoder-layer.trace.json.gz");

fn read(bytes: impl AsRef<[u8]>) -> Result<Profile> {
    Profile::read_all(bytes.as_ref(), "t.json").map(|mut all| all.remove(0))
}

fn torch_text() -> String {
    let mut text = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(TORCH_TRACE).unwrap())
        .read_to_string(&mut text)
        .unwrap();
    text
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(bytes, flate2::Compression::fast()).read_to_end(&mut packed).unwrap();
    packed
}

fn saved(profile: &Profile) -> Vec<u8> {
    let mut bytes = Vec::new();
    profile.write_chrome_trace(&mut bytes).unwrap();
    bytes
}
