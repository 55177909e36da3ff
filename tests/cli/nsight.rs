//! Made-up exports in the layout of Nsight Systems. Times are microseconds.

use std::fs;
use std::io::Read;
use std::ops::Range;

use rusqlite::{Connection, params};
use serde_json::Value;
use tempfile::TempDir;

use crate::{command, run};

const SECRET: &str = "HF_TOKEN=hunter2";

struct Export {
    folder: TempDir,
    database: Connection,
    pid: i64,
    correlation: i64,
}

impl Export {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let database = Connection::open(folder.path().join("a.sqlite")).unwrap();
        let work = "start, end, deviceId, streamId, globalPid, correlationId";
        let schema = format!(
            "PRAGMA synchronous = OFF;
             CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
             CREATE TABLE NVTX_EVENTS (start, end, eventType, globalTid, endGlobalTid, text, textId);
             CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
             CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL ({work}, demangledName);
             CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY ({work}, bytes, copyKind, srcKind, dstKind);
             CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE ({work});
             CREATE TABLE TARGET_INFO_SYSTEM_ENV (name, value);
             INSERT INTO TARGET_INFO_SYSTEM_ENV VALUES ('environment', '{SECRET}');
             INSERT INTO StringIds (value) VALUES ('{SECRET}');"
        );
        database.execute_batch(&schema).unwrap();
        Self { folder, database, pid: 0, correlation: 0 }
    }

    /// What is added from now on belongs to this process, whose correlation ids start again.
    fn process(&mut self, pid: i64) {
        (self.pid, self.correlation) = (1 << 48 | pid << 24, 0);
    }

    fn string(&self, text: &str) -> i64 {
        self.database.execute("INSERT INTO StringIds (value) VALUES (?)", [text]).unwrap();
        self.database.last_insert_rowid()
    }

    fn range(&self, kind: i64, name: &str, time: Range<i64>) {
        // Nsight stores some names in place, and others by id.
        let (text, id) =
            if name.len().is_multiple_of(2) { (Some(name), None) } else { (None, Some(self.string(name))) };
        let values = params![time.start * 1000, time.end * 1000, kind, self.pid | 1, text, id];
        self.database.execute("INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, ?, NULL, ?, ?)", values).unwrap();
    }

    /// A call at `at`, and the work that it launched. `rest` has the values of the table's own columns.
    fn launch(&mut self, call: &str, at: i64, table: &str, ran: Range<i64>, rest: &str) {
        self.correlation += 1;
        let (pid, id, name) = (self.pid, self.correlation, self.string(call));
        let [at, start, end] = [at, ran.start, ran.end].map(|us| us * 1000);
        let rows = format!(
            "INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES ({at}, {at} + 2000, {pid} | 1, {id}, {name});
             INSERT INTO CUPTI_ACTIVITY_KIND_{table} VALUES ({start}, {end}, 0, 7, {pid}, {id} {rest});"
        );
        self.database.execute_batch(&rows).unwrap();
    }

    fn kernel(&mut self, at: i64, name: &str, ran: Range<i64>) {
        self.launch("cudaLaunchKernel_v7000", at, "KERNEL", ran, &format!(", {}", self.string(name)));
    }

    /// Six steps, each with a copy, a kernel of `gemm_us` and a graph.
    fn steps(&mut self, gemm_us: i64) {
        for (step, at) in (0..6).map(|step| (step, step * 1000)) {
            self.range(59, &format!("Step {step}"), at..at + 990);
            self.launch("cudaMemcpyAsync_v3020", at + 1, "MEMCPY", at + 5..at + 25, ", 4096, 1, 0, 2");
            self.range(59, &format!("aten::mm, op_id = {step}, sizes = [[2, 3], [3, 4]]"), at + 10..at + 20);
            self.kernel(at + 12, "gemm", at + 25..at + 25 + gemm_us);
            self.range(59, "replay", at + 30..at + 40);
            self.launch("cudaGraphLaunch_v10000", at + 32, "GRAPH_TRACE", at + 700..at + 900, "");
        }
    }

    /// The path, the calls and the self kernel time of each row.
    fn rows(&self, args: &str) -> Vec<(String, u64, u64)> {
        let (json, _) = run(&self.folder, &format!("table {args} --by path --format json"), 0);
        let row = |row: &Value| {
            let us = row["kernel_self_ns"].as_u64().unwrap() / 1000;
            (row["path"].as_str().unwrap().to_owned(), row["calls"].as_u64().unwrap(), us)
        };
        serde_json::from_str::<Value>(&json).unwrap()["rows"].as_array().unwrap().iter().map(row).collect()
    }
}

fn assert_has(rows: &[(String, u64, u64)], expected: &[(&str, u64, u64)]) {
    for &(path, calls, us) in expected {
        assert!(rows.contains(&(path.to_owned(), calls, us)), "no {path} with {calls} and {us} in {rows:#?}");
    }
}

fn two_processes() -> Export {
    let mut export = Export::new();
    for (pid, gemm_us) in [(111, 300), (112, 600)] {
        export.process(pid);
        export.steps(gemm_us);
    }
    export
}

#[test]
fn work_goes_under_the_range_that_launched_it_in_its_own_process() {
    let export = two_processes();
    for (process, gemm_us) in [(0, 1800), (1, 3600)] {
        let expected = [
            ("Step", 6, 120),
            ("Step/Memcpy HtoD (Pageable -> Device)", 6, 120),
            ("Step/aten::mm", 6, gemm_us),
            ("Step/aten::mm/cudaLaunchKernel", 6, 0),
            ("Step/replay/CUDA graph replay", 6, 1200),
        ];
        assert_has(&export.rows(&format!("a.sqlite --process {process}")), &expected);
    }
    let (text, _) = run(&export.folder, "summary a.sqlite --process 1", 0);
    assert!(
        text.starts_with("process (pid 112): 6 steps of `Step`") && text.contains("graph-trace=node"),
        "{text}"
    );
    assert!(run(&export.folder, "table a.sqlite --process 0 --by shapes", 0).0.contains("[[2, 3], [3, 4]]"));
}

#[test]
fn every_command_reads_an_export_leaves_it_as_it_was_and_shows_none_of_its_environment() {
    let export = two_processes();
    let path = |name| export.folder.path().join(name);
    let (before, mut packed) = (fs::read(path("a.sqlite")).unwrap(), Vec::new());
    flate2::read::GzEncoder::new(&before[..], flate2::Compression::fast()).read_to_end(&mut packed).unwrap();
    fs::write(path("a.gz"), packed).unwrap();
    for args in [
        "summary a.sqlite",
        "summary a.sqlite --format json",
        "table a.sqlite --process 0 --format csv",
        "flame a.sqlite --process 0",
        "diff a.sqlite a.gz --process 1 --fail-above 1",
        "merge a.gz -o job.json",
    ] {
        let (out, error) = run(&export.folder, args, 0);
        assert!(out.contains("Step") && !(out + &error).contains("hunter2"), "{args}");
    }
    assert!(!fs::read_to_string(path("job.json")).unwrap().contains("hunter2"));
    assert_eq!(export.rows("job.json --process 1"), export.rows("a.sqlite --process 1"));
    assert!(fs::read(path("a.sqlite")).unwrap() == before);
    let piped = command(&export.folder, "merge -").stdin(fs::File::open(path("a.sqlite")).unwrap()).output();
    assert_eq!(piped.unwrap().stdout, run(&export.folder, "merge a.sqlite", 0).0.as_bytes());
}

#[test]
fn a_range_that_overlaps_others_does_not_tear_their_nesting_apart() {
    let mut export = Export::new();
    export.range(60, "job", -50..500);
    export.range(59, "step", 0..100);
    export.range(60, "request", 10..300);
    export.range(59, "attn", 20..30);
    export.kernel(21, "flash", 25..75);
    export
        .database
        .execute("INSERT INTO NVTX_EVENTS VALUES (5, NULL, 59, 1, NULL, 'open', NULL)", [])
        .unwrap();
    assert_has(&export.rows("a.sqlite"), &[("job/step/attn", 1, 50), ("request", 1, 0)]);
    assert!(run(&export.folder, "table a.sqlite", 0).0.contains("Still open: 1 entry"));
}

#[test]
fn a_damaged_or_foreign_database_is_an_error_that_names_the_cause() {
    for (change, cause) in [
        ("DELETE FROM StringIds", "which StringIds lacks"),
        ("ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN streamId", "KERNEL: it has no column streamId"),
        ("UPDATE NVTX_EVENTS SET start = 'soon'", "in the table NVTX_EVENTS"),
        ("CREATE TABLE rocpd_string (id)", "rocpd convert"),
    ] {
        let export = two_processes();
        export.database.execute_batch(change).unwrap();
        let (_, error) = run(&export.folder, "summary a.sqlite", 2);
        assert!(error.starts_with("error: a.sqlite: ") && error.contains(cause), "{error}");
    }
    let export = Export::new();
    assert!(run(&export.folder, "summary a.sqlite", 2).1.contains("--trace=cuda,nvtx"));
    let path = |name| export.folder.path().join(name);
    Connection::open(path("other.db")).unwrap().execute("CREATE TABLE users (name)", []).unwrap();
    assert!(run(&export.folder, "table other.db", 2).1.contains("is no export of Nsight Systems"));
    fs::write(path("cut.sqlite"), &fs::read(path("a.sqlite")).unwrap()[..6000]).unwrap();
    assert!(run(&export.folder, "table cut.sqlite", 2).1.contains("malformed"));
}

#[cfg(unix)]
#[test]
fn a_report_is_exported_by_nsys_if_that_is_on_the_path() {
    let export = two_processes();
    let path = |name| export.folder.path().join(name);
    fs::write(path("a.nsys-rep"), "NVIDIA Tegra Profiler Report").unwrap();
    let merge =
        || command(&export.folder, "merge a.nsys-rep").env("PATH", export.folder.path()).output().unwrap();
    let error = String::from_utf8(merge().stderr).unwrap();
    assert!(error.contains("Run `nsys export --type sqlite a.nsys-rep`"), "{error}");

    // The shell stands in for `nsys`, so `nsys export ...` runs the script `export`.
    std::os::unix::fs::symlink("/bin/sh", path("nsys")).unwrap();
    fs::write(path("export"), "/bin/cp a.sqlite \"$4\"").unwrap();
    assert_eq!(merge().stdout, run(&export.folder, "merge a.sqlite", 0).0.as_bytes());
    fs::write(path("export"), "echo the report is too new >&2; exit 1").unwrap();
    assert!(String::from_utf8(merge().stderr).unwrap().contains("the report is too new"));
}
