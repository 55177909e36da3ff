//! `summary` of a large export of Nsight Systems, beside `nsys stats` and beside a tenth of the data.

use std::env;
use std::path::Path;
use std::process::Command;

use crate::cost::Cost;

/// A step has 50 layers. Each is a range around four ranges, which launch a kernel each.
const BYTES_FOR_A_STEP: u64 = 35_000;

/// Writes an export with the tables and columns that Nsight Systems 2025 gives these rows.
fn write_export(path: &Path, steps: u64) {
    const PROCESS: i64 = 1 << 48 | 4711 << 24;
    let thread = PROCESS | 4711;
    let rows = format!(
        "PRAGMA journal_mode = OFF;
         CREATE TABLE StringIds (id INTEGER NOT NULL PRIMARY KEY, value TEXT NOT NULL);
         CREATE TABLE NVTX_EVENTS (start, end, eventType, rangeId, category, color, text, globalTid, endGlobalTid, textId,
             domainId, uint64Value, int64Value, doubleValue, uint32Value, int32Value, floatValue, jsonTextId, jsonText,
             binaryData);
         CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, eventClass, globalTid, correlationId, nameId, returnValue,
             callchainId);
         CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, contextId, greenContextId, streamId, correlationId,
             globalPid, demangledName, shortName, mangledName, launchType, cacheConfig, registersPerThread, gridX, gridY,
             gridZ, blockX, blockY, blockZ, staticSharedMemory, dynamicSharedMemory, localMemoryPerThread,
             localMemoryTotal, gridId, sharedMemoryExecuted, graphNodeId, sharedMemoryLimitConfig);
         INSERT INTO StringIds VALUES (1, 'cudaLaunchKernel_v7000'), (2, 'step'), (3, 'layer'), (4, 'norm'), (5, 'qkv'),
             (6, 'attn'), (7, 'mlp'), (8, 'rms_norm'), (9, 'gemm_small'), (10, 'flash_fwd'), (11, 'gemm_large');
         CREATE TEMP TABLE launches AS
             WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {steps} * 200)
             SELECT n, 1000000000 + n * 20000 AS at FROM numbers;
         INSERT INTO NVTX_EVENTS (start, end, eventType, globalTid, textId, domainId)
             SELECT start, end, 59, {thread}, name, 0 FROM (
                 SELECT at AS start, at + 3999000 AS end, 2 AS name FROM launches WHERE n % 200 = 0
                 UNION ALL SELECT at + 100, at + 78000, 3 FROM launches WHERE n % 4 = 0
                 UNION ALL SELECT at + 200, at + 9000, 4 + n % 4 FROM launches
             ) ORDER BY start;
         INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME SELECT at + 1000, at + 5000, 0, {thread}, n + 1, 1, 0, NULL FROM launches;
         INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL
             SELECT at + 7000, at + 12000 + n % 4 * 4000, 0, 1, 0, 7, n + 1, {PROCESS}, 8 + n % 4, 8 + n % 4, 8 + n % 4, 1, 3,
                 32, 64, 1, 1, 128, 1, 1, 0, 0, 0, 23592960, n, 32768, NULL, 0 FROM launches;"
    );
    rusqlite::Connection::open(path).unwrap().execute_batch(&rows).unwrap();
}

pub fn compare(bytes: u64) {
    let folder = tempfile::tempdir().unwrap();
    let summary = |name: &str, bytes: u64| {
        let path = folder.path().join(name);
        write_export(&path, bytes / BYTES_FOR_A_STEP);
        let file = path.to_str().unwrap();
        let cost = Cost::of_child(&["program", env!("CARGO_BIN_EXE_tracing-cuda"), "summary", file], 3);
        let size = path.metadata().unwrap().len() / 1_000_000;
        println!("summary of an export of {size} MB: {:.2} s, {:.0} MiB", cost.seconds, cost.mebibytes());
        (path, cost)
    };
    let ((_, small), (path, large)) = (summary("small.sqlite", bytes / 10), summary("large.sqlite", bytes));
    let (time, memory) = (large.seconds / small.seconds, large.peak_bytes / small.peak_bytes);
    println!("    {time:.1} times the time and {memory:.1} times the memory of a tenth");

    let Some(nsys) = env::var_os("NSYS") else { return };
    let mut stats = Command::new(nsys);
    let peer = Cost::of_program(stats.args(["stats", "-r", "nvtx_gpu_proj_sum"]).arg(path));
    assert!(peer.digest.contains("attn"), "nsys gave no report: {}", peer.digest);
    println!(
        "    nsys stats: {:.2} s, which is {:.1} times as long",
        peer.seconds,
        peer.seconds / large.seconds
    );
}
