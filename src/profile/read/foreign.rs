//! Formats that we recognise and cannot read, each with the way to convert it.

/// How every SQLite database begins.
pub(crate) const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
/// How a report of Nsight Systems begins.
pub(crate) const NSYS_REPORT_MAGIC: &[u8] = b"NVIDIA Tegra Profiler Report";

const FROM_PERFETTO: &str = "convert that with Perfetto's `traceconv json IN.pftrace OUT.json`";

/// What to tell the user about a file that is no Chrome trace. `head` has its first bytes, after unpacking.
pub(super) fn describe(head: &[u8], name: &str) -> Option<String> {
    let has = |text: &str| memchr::memmem::find(head, text.as_bytes()).is_some();
    let is_named = |endings: &[&str]| endings.iter().any(|end| name.trim_end_matches(".gz").ends_with(end));
    let packed =
        [(&b"PK\x03\x04"[..], "zip"), (b"\x28\xb5\x2f\xfd", "zstd"), (b"\xfd7zXZ", "xz"), (b"BZh", "bzip2")];
    Some(if head.starts_with(SQLITE_MAGIC) {
        "this is an SQLite database. If Nsight Systems exported it, convert it with `tracing-cuda merge FILE -o \
         trace.json`"
            .to_owned()
    } else if head.starts_with(NSYS_REPORT_MAGIC) || is_named(&[".nsys-rep", ".qdrep"]) {
        format!(
            "this is a report of Nsight Systems. Run `nsys export --type sqlite {name}`, and give the `.sqlite` file \
             to the `tracing-cuda` command"
        )
    } else if is_named(&[".ncu-rep"]) {
        "this is a report of Nsight Compute, which has no timeline. Record the run with `nsys profile`"
            .to_owned()
    } else if is_named(&[".xplane.pb"]) {
        "this is an XPlane profile of JAX or TensorFlow. Use the `.trace.json.gz` file beside it, or record with \
         `jax.profiler.trace(..., create_perfetto_trace=True)`, which writes one"
            .to_owned()
    } else if has("\"rocprofiler-sdk-tool\"")
        || has("\"Kind\"") && (has("\"Agent_Id\"") || has("\"Direction\""))
    {
        format!("this is output of rocprofv3. Record with `--output-format pftrace`, and {FROM_PERFETTO}")
    } else if is_named(&[".pftrace", ".perfetto-trace"]) {
        format!("this is a trace in Perfetto's binary format: {FROM_PERFETTO}")
    } else {
        let (_, tool) = packed.into_iter().find(|(magic, _)| head.starts_with(magic))?;
        format!("this is packed with {tool}. Unpack it first, since only gzip is read")
    })
}

/// What to tell the user about a database of rocprofv3.
#[cfg(feature = "cli")]
pub(super) fn describe_rocpd() -> String {
    format!(
        "this is a database of rocprofv3. Run `rocpd convert -i FILE --output-format pftrace`, and {FROM_PERFETTO}"
    )
}
