//! The settings of a program that knows nothing of this crate, and finds the library through `LD_LIBRARY_PATH`.
//! The crate's documentation lists the variables.

use std::fs::File;

pub struct Settings {
    pub has_measured_costs: bool,
    pub memory: Option<u64>,
    pub wave_nanos: Option<u64>,
    pub head_start_nanos: Option<u64>,
    pub elapsed_percent: Option<u64>,
    pub account: Option<File>,
}

impl Settings {
    /// The error names the variable that is wrong.
    pub fn read() -> Result<Self, String> {
        let create = |path| File::create(path).map_err(|error| format!("CUDA_SIM_ACCOUNT: {error}"));
        Ok(Self {
            has_measured_costs: number("CUDA_SIM_COSTS")?.is_some_and(|number| number != 0),
            memory: number("CUDA_SIM_MEMORY_MIB")?.map(|mebibytes| mebibytes << 20),
            wave_nanos: number("CUDA_SIM_WAVE_NANOS")?,
            head_start_nanos: number("CUDA_SIM_HEAD_START_NANOS")?,
            elapsed_percent: number("CUDA_SIM_ELAPSED_PERCENT")?,
            account: std::env::var_os("CUDA_SIM_ACCOUNT").map(create).transpose()?,
        })
    }
}

fn number(name: &str) -> Result<Option<u64>, String> {
    let Some(text) = std::env::var_os(name) else { return Ok(None) };
    match text.to_string_lossy().parse::<u32>() {
        Ok(number) => Ok(Some(number.into())),
        Err(_) => Err(format!("{name} is {text:?}, which is not a whole number from 0 to {}", u32::MAX)),
    }
}
