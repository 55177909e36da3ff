use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::Value;
use tracing_cuda::profile::Reader;
use tracing_cuda::{ErrorKind, Profile};

use crate::{gzipped, read, saved, torch_text};

const SLICE: &str = r#"{"ph":"X","name":"a","ts":1,"dur":2}"#;

#[test]
fn layout_compression_and_line_endings_change_nothing() {
    let torch = torch_text();
    let own = String::from_utf8(saved(&read(&torch).unwrap())).unwrap();
    for text in [torch, own] {
        let (json, table) = (serde_json::from_str::<Value>(&text).unwrap(), read(&text).unwrap().to_string());
        let (first, second) = text.as_bytes().split_at(5000);
        let variants = [
            json["traceEvents"].to_string().into_bytes(),
            serde_json::to_vec_pretty(&json).unwrap(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
            gzipped(format!("\u{feff}{text}").as_bytes()),
            [gzipped(first), gzipped(second)].concat(),
        ];
        for (position, variant) in variants.iter().enumerate() {
            assert_eq!(read(variant).unwrap().to_string(), table, "variant {position}");
        }
    }
}

#[test]
fn begin_and_end_pairs_nest_per_thread_and_what_is_unmatched_is_counted() {
    let profile = read(
        r#"[{"ph":"E","ts":-9},
        {"ph":"B","name":"outer","ts":-5,"args":{"n":1}}, {"ph":"B","name":"other","tid":2,"ts":0},
        {"ph":"B","name":"inner","ts":"1e1"}, {"ph":"E","ts":12.5}, {"ph":"E","ts":20,"args":{"ok":true}},
        {"ph":"b","name":"task","ts":3}, {},]"#,
    )
    .unwrap();
    let [outer, inner] = profile.entries() else { panic!("{profile}") };
    assert_eq!((outer.host_time().as_nanos(), inner.host_time().as_nanos()), (25_000, 2500));
    assert_eq!((inner.parent_id(), outer.fields().count()), (Some(outer.id()), 2));
    let [open, unmatched] = &profile.caveats()[..] else { panic!("{profile}") };
    assert!(open.starts_with("Still open: 2 entries") && unmatched.ends_with("beginning are left out: 1."));
}

#[test]
fn what_torch_writes_that_is_not_json_does_no_harm() {
    let trace = b"[{\"ph\":\"X\",\"cat\":\"kernel\",\"name\":\"a\xff\\q\",\"ts\":1,\"dur\":2,\"args\":{\"blocks per SM\":inf}}]";
    assert!(read(trace).unwrap().to_string().contains("a\u{fffd}\\q"));
}

#[test]
fn times_since_1970_keep_their_nanoseconds() {
    let profile = read(r#"[{"ph":"X","name":"a","ts":1790000000000000.001,"dur":0.0015}]"#).unwrap();
    let entry = &read(saved(&profile)).unwrap().entries()[0].clone();
    assert_eq!(entry.host_start(), UNIX_EPOCH + Duration::new(1_790_000_000, 1));
    assert_eq!(entry.host_time(), Duration::from_nanos(2));
}

#[test]
fn a_file_cut_at_any_byte_gives_its_whole_events_and_a_warning() {
    let event = r#"{"ph":"X","name":"é\u00e9\"","ts":1.5e1,"dur":2.25,"args":{"a":[true,null,-1.5E+3]}}"#;
    let text = format!(r#"{{"traceEvents": [{event}, {event}], "n": 12.5}}"#);
    let ends: Vec<_> = text.match_indices(event).map(|(at, _)| at + event.len()).collect();
    for length in 0..text.len() {
        let whole_events = ends.iter().filter(|&&end| end <= length).count();
        for zeros in [0, 64] {
            match read([&text.as_bytes()[..length], &vec![0; zeros]].concat()) {
                Ok(profile) => {
                    assert_eq!(profile.entries().len(), whole_events);
                    assert!(
                        profile.to_string().contains("Warning: t.json is cut short at line 1"),
                        "{length}"
                    );
                }
                Err(error) => assert!(
                    whole_events == 0 && error.to_string().contains("ends before"),
                    "{length}: {error}"
                ),
            }
        }
    }
}

#[test]
fn a_cut_gzip_gives_what_it_has_and_a_damaged_one_is_an_error() {
    let mut packed = gzipped(torch_text().as_bytes());
    let half = read(&packed[..packed.len() / 2]).unwrap();
    assert!(half.entries().len() > 100 && half.caveats()[0].contains("cut short"), "{half}");
    let checksum = packed.len() - 6;
    packed[checksum] ^= 1;
    assert!(read(packed).unwrap_err().to_string().contains("gzip data is damaged"));
}

#[test]
fn events_across_chunks_are_read_and_a_late_error_has_its_place() {
    let long = format!(r#"{{"ph":"X","name":"{}","ts":1,"dur":2}}"#, "é".repeat(1 << 20));
    let events = format!("[{long},\n{}", format!("{SLICE},\n").repeat(50_000));
    let profile = read(format!("{events}]")).unwrap();
    assert_eq!(profile.entries().len(), 50_001);
    assert_eq!(profile.entries()[0].name(), "é".repeat(512) + "…");
    let error = read(format!("{events}{{\"ph\":\n  #}}]")).unwrap_err();
    assert_eq!(error.to_string(), "t.json, line 50003, column 3: expected a value");
}

#[test]
fn anything_else_is_an_error_with_the_file_the_place_and_the_cause() {
    let header = r#"{"ph":"M","name":"tracing_cuda_profile","args":{"version":2}}"#;
    for (text, expected) in [
        ("", "line 1, column 1: it ends before any event"),
        ("name,ts\n", "line 1, column 1: expected a Chrome trace"),
        ("[\0{\0}\0]\0", "UTF-16"),
        ("{\"a\": 1}", "no `traceEvents`"),
        ("{\"traceEvents\": 1}", "line 1, column 17: expected `traceEvents` to be an array"),
        ("[1]", "line 1, column 2: expected a trace event"),
        ("[{\"name\": \"a\"}]", "none of its events has a `ph`"),
        ("[\n {\"ph\":\"X\",\"dur\":1}]", "line 2, column 2: the event has no `ts`"),
        (r#"[{"ph":"X","ts":1,"dur":"long"}]"#, "`dur` is no time in microseconds: long"),
        (r#"[{"ph":"X","ts":1e99,"dur":1}]"#, "`ts` is no time in microseconds: 1e99"),
        (r#"[{"ph":"B","ts":2},{"ph":"E","ts":1}]"#, "ends a slice before its beginning"),
        (&format!("[{SLICE} {SLICE}]"), "expected `,` or `]`"),
        (&format!("[{SLICE}]\nmore"), "line 2, column 1: there is more text"),
        (&format!("[{header}]"), "format version 2, and this release of tracing-cuda reads 1"),
        (
            &format!(
                r#"[{{"ph":"X","ts":1,"dur":1,"args":{{"a":{}{}}}}}]"#,
                "[".repeat(99_999),
                "]".repeat(99_999)
            ),
            "nested more than 128 deep",
        ),
    ] {
        let error = read(text).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(
            error.to_string().starts_with("t.json, line ") && error.to_string().contains(expected),
            "{error}"
        );
    }
    let error = Profile::load("no such file.json").unwrap_err();
    assert!(
        error.kind() == ErrorKind::Io && error.to_string().starts_with("cannot read no such file.json: ")
    );
    assert_eq!(error.io_kind(), Some(std::io::ErrorKind::NotFound));
    assert!(std::error::Error::source(&error).is_none(), "the cause would be printed twice");
}

#[test]
fn a_format_that_cannot_be_read_is_named_with_the_way_to_convert_it() {
    for (name, content, advice) in [
        ("a.sqlite", &b"SQLite format 3\0\x10\0"[..], "tracing-cuda merge"),
        ("a.nsys-rep", b"NVIDIA Tegra Profiler Report 2025", "nsys export --type sqlite a.nsys-rep"),
        ("host.xplane.pb", b"\n\x85\x02\x12\t/host:CPU", "XPlane"),
        ("a.pftrace", b"\n\x5b\x32", "traceconv json"),
        ("results.json", br#"{"rocprofiler-sdk-tool":[{"metadata":{}}]}"#, "rocprofv3"),
        ("kernel_trace.csv", br#""Kind","Agent_Id","Queue_Id""#, "rocprofv3"),
        ("trace.json.zst", b"\x28\xb5\x2f\xfd\x04", "packed with zstd"),
    ] {
        for bytes in [content.to_vec(), gzipped(content)] {
            let error = Profile::read_all(&bytes[..], name).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{name}: this is")) && error.contains(advice), "{error}");
        }
    }
    assert!(Profile::read_all(format!("[{SLICE}]").as_bytes(), "misnamed.pftrace").is_ok());
}

#[test]
fn a_file_past_a_limit_on_size_is_refused_until_the_limit_is_raised() {
    let text = [b"[", SLICE.as_bytes(), &vec![b' '; 1 << 20]].concat();
    let packed = |text: &[u8]| {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        packed.write_all(text).unwrap();
        packed.finish().unwrap()
    };
    for filler in [b' ', 0] {
        let inflating = [packed(&text), packed(&vec![filler; 1 << 20]).repeat(20)].concat();
        let error = read(&inflating).unwrap_err();
        assert!(error.to_string().contains("200 times its packed size; --max-size"), "{error}");
        assert_eq!(Reader::new().max_size(22 << 20).read(&inflating[..], "t").unwrap()[0].entries().len(), 1);
    }
    assert_eq!(Reader::new().max_size(1000).read(&text[..], "t").unwrap_err().kind(), ErrorKind::InvalidData);

    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(17 << 30).unwrap();
    assert!(Profile::load(&sparse).unwrap_err().to_string().contains("over the limit of 16 GiB"));
}
