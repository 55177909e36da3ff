//! The `tracing-cuda` command. Its code is in the library, in `src/cli`.

fn main() -> std::process::ExitCode {
    tracing_cuda::cli::main()
}
