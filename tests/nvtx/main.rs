//! What an NVTX tool hears. Each test runs again in a process of its own, under the tool in `tests/sim/nvtx-tool/`.

mod calls;
#[cfg(feature = "nvtx-domains")]
mod domains;
mod spans;

/// The calls that the tool got, but for thread names.
fn capture(body: impl FnOnce()) -> Vec<String> {
    nvtx_tool::capture(body).into_iter().filter(|call| !call.starts_with("thread ")).collect()
}
