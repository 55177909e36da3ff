//! What the feature `nvtx-domains` adds. The tool writes `domain:[registered name] #colour payload`.

use std::collections::HashSet;

use tracing::field::FieldSet;
use tracing::{
    Callsite, Level, Metadata, Span, field, info, info_span, metadata::Kind, subscriber::Interest,
};
use tracing_cuda::Stream;
use tracing_cuda::nvtx::{self, Options};
use tracing_subscriber::prelude::*;

fn capture(options: Options, body: impl FnOnce()) -> Vec<String> {
    crate::capture(|| {
        tracing_subscriber::registry().with(tracing_cuda::builder().nvtx(options).build().0).init();
        body();
    })
}

fn without_colours(calls: Vec<String>) -> Vec<String> {
    let strip =
        |call: &str| call.split(' ').filter(|word| !word.starts_with('#')).collect::<Vec<_>>().join(" ");
    calls.iter().map(|call| strip(call)).collect()
}

#[test]
fn a_name_is_registered_once_for_all_callsites_and_threads() {
    let calls = capture(Options::default().domain("app"), || {
        info_span!("step").in_scope(|| ());
        std::thread::spawn(|| info_span!("step").in_scope(|| ())).join().unwrap();
    });
    let (push, pop) = ("push app:[step]", "pop app:[step]");
    assert_eq!(without_colours(calls), ["domain app", "register app:step", push, pop, push, pop]);
}

#[test]
fn a_name_has_the_same_colour_in_every_run_whatever_its_fields() {
    let calls = capture(Options::default().domain("app").fields(true), || {
        info_span!("a").in_scope(|| ());
        info_span!("a", n = 1).in_scope(|| ());
        info_span!("b").in_scope(|| ());
    });
    let pushes: Vec<_> = calls.iter().filter_map(|call| call.strip_prefix("push app:")).collect();
    assert_eq!(pushes, ["[a] #ffc0a5d1", "a n=1 #ffc0a5d1", "[b] #ffa96592"]);
}

#[test]
fn the_chosen_field_is_the_payload_of_spans_and_events() {
    let calls = capture(Options::default().payload("size"), || {
        info_span!("copy", other = 1, size = u64::MAX).in_scope(|| info!(size = -2, "shrunk"));
        let late = info_span!("copy", size = field::Empty);
        late.record("size", 0.5).in_scope(|| ());
        info_span!("copy", size = "not a number").in_scope(|| ());
    });
    let calls = without_colours(calls);
    assert_eq!(
        calls.iter().filter(|call| call.starts_with("push") || call.starts_with("mark")).collect::<Vec<_>>(),
        [
            "push tracing:[copy] 18446744073709551615u64",
            "mark tracing:shrunk size=-2 -2i64",
            "push tracing:[copy] 0.5f64",
            "push tracing:[copy]"
        ]
    );
}

#[test]
fn a_lifetime_is_in_the_domain() {
    let calls = capture(Options::default().domain("a\0b").lifetimes(|_| true), || drop(info_span!("job")));
    assert_eq!(
        without_colours(calls),
        ["domain a\\0b", "register a\\0b:job", "start a\\0b:[job]", "end a\\0b:[job]"]
    );
}

#[test]
fn a_crossed_exit_leaves_other_domains_alone() {
    let calls = capture(Options::default().domain("app"), || {
        let span = info_span!("a").entered();
        let direct = nvtx::range("direct");
        assert_eq!(direct.depth(), Some(0));
        drop(span);
    });
    assert_eq!(without_colours(calls)[2..], ["push app:[a]", "push direct", "pop app:[a]", "pop direct"]);
}

#[test]
fn names_past_the_room_for_registered_ones_are_sent_as_text() {
    struct Generated;
    impl Callsite for Generated {
        fn set_interest(&self, _: Interest) {}
        fn metadata(&self) -> &Metadata<'_> {
            unreachable!("it is never registered")
        }
    }
    static GENERATED: Generated = Generated;
    let calls = capture(Options::default().domain("app"), || {
        for n in 0..5000 {
            let fields = FieldSet::new(&[], tracing::callsite::Identifier(&GENERATED));
            let name = format!("op{n}").leak();
            let metadata = Metadata::new(name, "test", Level::INFO, None, None, None, fields, Kind::SPAN);
            let metadata = Box::leak(Box::new(metadata));
            Span::new(metadata, &metadata.fields().value_set(&[])).in_scope(|| ());
        }
    });
    let calls = without_colours(calls);
    let registered = calls.iter().filter(|call| call.starts_with("register")).count();
    assert!((3000..=4096).contains(&registered), "{registered}");
    let pushed: HashSet<_> = calls
        .iter()
        .filter_map(|call| Some(call.strip_prefix("push app:")?.trim_matches(['[', ']'])))
        .collect();
    assert!((0..5000).all(|n| pushed.contains(format!("op{n}").as_str())));
}

#[test]
fn a_stream_can_be_named() {
    let calls = capture(Options::default(), || Stream::per_thread().set_nvtx_name("decode\0"));
    assert_eq!(calls, ["stream 0x2 decode\\0"]);
}
