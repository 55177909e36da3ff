//! Results as JSON.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use serde::{Deserialize, Serialize};

use super::stats::{ExecutionStats, Figures};
use crate::error::{Error, ErrorKind, Result};
use crate::profile::write_whole;

const FORMAT: &str = "tracing-cuda throughput";
const VERSION: u64 = 1;
/// A result of 1,000 rounds takes 20 KiB.
const MAX_BYTES: u64 = 1 << 20;

#[derive(Serialize)]
struct Saved<'a> {
    format: &'static str,
    version: u64,
    // These two are for other readers of the file.
    iters_per_second: f64,
    noise_percent: Option<f64>,
    #[serde(flatten)]
    figures: &'a Figures,
}

#[derive(Deserialize)]
struct Header {
    format: String,
    version: u64,
}

impl ExecutionStats {
    /// Saves all but the profile as JSON, whole or not at all. A path that ends in `.gz` is compressed.
    ///
    /// | Key | Content |
    /// | --- | --- |
    /// | `format`, `version` | `tracing-cuda throughput`, 1 |
    /// | `latency_avg_ms`, `num_iters`, `num_calling_threads`, `iters_per_second` | PyTorch's figures |
    /// | `rounds_ns`, `noise_percent`, `is_steady` | Each round's total time, and what follows from those |
    /// | `host_latency`, `gpu_latency` | `count`, `min_ns`, `mean_ns`, `p50_ns`, `p90_ns`, `p99_ns` and `max_ns`, or `null` |
    /// | `work_unit`, `work_per_iter`, `seed`, `devices`, `notes` | The rest of the report, and the seed |
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (iters_per_second, noise_percent) = (self.iters_per_second(), self.noise_percent());
        let saved = Saved {
            format: FORMAT,
            version: VERSION,
            iters_per_second,
            noise_percent,
            figures: &self.figures,
        };
        write_whole(path.as_ref(), |out| {
            serde_json::to_writer_pretty(&mut *out, &saved)?;
            writeln!(out)
        })
    }

    /// Reads what [`save`](Self::save) wrote. A file of another version, or of over 1 MiB, is refused.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display();
        let json =
            read(path.as_ref()).map_err(|error| Error::io(format_args!("cannot read {name}"), error))?;
        let refuse =
            |why| Error::new(ErrorKind::InvalidData, format!("{name} is not a benchmark result: {why}"));
        Ok(Self { figures: parse(&json).map_err(refuse)?, profile: None })
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    let source: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut json = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut json)?;
    Ok(json)
}

fn parse(json: &[u8]) -> Result<Figures, String> {
    if json.len() as u64 > MAX_BYTES {
        return Err("it is over 1 MiB".into());
    }
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    let Header { format, version } = serde_json::from_slice(json).map_err(|error| error.to_string())?;
    if format != FORMAT {
        return Err(format!("its format is not {FORMAT:?}"));
    } else if version != VERSION {
        return Err(format!("it has version {version}, and this release reads version {VERSION}"));
    }
    let figures: Figures = serde_json::from_slice(json).map_err(|error| error.to_string())?;
    figures.check()?;
    Ok(figures)
}
