//! Spans and events, as an NVTX tool hears them.

use std::cell::RefCell;
use std::{fmt, panic, thread};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tracing::subscriber::with_default;
use tracing::{Level, Span, field, info, info_span, warn};
use tracing_cuda::Handle;
use tracing_cuda::nvtx::{self, Options};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::capture;

fn install(options: Options) -> Handle {
    let (layer, gpu) = tracing_cuda::builder().nvtx(options).build();
    tracing_subscriber::registry().with(layer).init();
    gpu
}

#[test]
fn a_layer_that_sees_no_span_leaves_nothing_in_the_timeline() {
    let calls = nvtx_tool::capture(|| drop(install(Options::default()).status()));
    assert_eq!(calls, [""; 0]);
}

#[test]
fn each_entry_is_a_range_with_the_name_of_its_span() {
    let calls = capture(|| {
        install(Options::default());
        let stored = info_span!("linear", rows = 4);
        info_span!("step").in_scope(|| (0..2).for_each(|_| stored.in_scope(|| ())));
    });
    assert_eq!(calls, ["push step", "push linear", "pop linear", "push linear", "pop linear", "pop step"]);
}

#[test]
fn with_no_tool_no_field_is_formatted() {
    struct NeverShown;
    impl fmt::Debug for NeverShown {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            panic!("formatted with no tool attached")
        }
    }
    nvtx_tool::capture_with(None, || {
        install(Options::default().fields(true).lifetimes(|_| panic!("asked with no tool attached")));
        info_span!("step").in_scope(|| info!(value = ?NeverShown));
    });
}

#[test]
fn fields_join_the_name_on_request_and_follow_later_records() {
    let calls = capture(|| {
        install(Options::default().fields(true));
        let span = info_span!("decode", model = "llama", shape = ?[1, 64], tokens = field::Empty);
        span.in_scope(|| span.record("tokens", 12).record("model", "bert"));
        span.in_scope(|| ());
    });
    let (before, after) = ("decode model=llama shape=[1, 64]", "decode model=bert shape=[1, 64] tokens=12");
    assert_eq!(
        calls,
        [format!("push {before}"), format!("pop {before}"), format!("push {after}"), format!("pop {after}")]
    );
}

#[test]
fn events_up_to_the_chosen_level_are_marks_with_their_message() {
    let calls = capture(|| {
        install(Options::default().marks(Level::WARN));
        info!("too quiet");
        warn!(free = 0.5, "cache {} is full", 2);
        warn!(retries = 3);
        warn!(name: "bare", unset = field::Empty);
    });
    assert_eq!(calls, ["mark cache 2 is full free=0.5", "mark retries=3", "mark bare"]);
}

#[test]
fn a_thread_is_named_once_and_in_full() {
    let calls = nvtx_tool::capture(|| {
        install(Options::default());
        let work = || (0..2).for_each(|_| info!("tick"));
        thread::Builder::new().name("a name over fifteen bytes".into()).spawn(work).unwrap().join().unwrap();
        thread::spawn(|| info!("unnamed")).join().unwrap();
    });
    assert_eq!(calls, ["thread a name over fifteen bytes", "mark tick", "mark tick", "mark unnamed"]);
}

#[test]
fn crossed_exits_close_ranges_under_their_own_names() {
    let calls = capture(|| {
        install(Options::default());
        let (a, b) = (info_span!("a").entered(), info_span!("b").entered());
        drop(a);
        info!("only b is open");
        drop(b);
    });
    assert_eq!(calls, ["push a", "push b", "pop b", "pop a", "push b", "mark only b is open", "pop b"]);
}

#[test]
fn a_span_and_a_direct_push_do_not_close_each_other() {
    let calls = capture(|| {
        install(Options::default());
        info_span!("span").in_scope(|| assert_eq!(nvtx::range_push("direct").unwrap(), Some(1)));
        assert_eq!(nvtx::range_pop().unwrap(), Some(0));
    });
    assert_eq!(calls, ["push span", "push direct", "pop direct", "pop span", "push direct", "pop direct"]);
}

#[test]
fn unwinding_closes_every_range_and_later_ones_are_clean() {
    let calls = capture(|| {
        install(Options::default());
        let unwound = panic::catch_unwind(|| {
            let a = info_span!("a");
            a.in_scope(|| a.in_scope(|| info_span!("b").in_scope(|| panic!("on purpose"))));
        });
        assert!(unwound.is_err());
        assert_eq!(nvtx::range("later").depth(), Some(0));
    });
    assert_eq!(calls, ["push a", "push a", "push b", "pop b", "pop a", "pop a", "push later", "pop later"]);
}

#[test]
fn the_switch_neither_leaves_a_range_open_nor_closes_another() {
    let calls = capture(|| {
        let gpu = install(Options::default());
        let span = info_span!("a");
        let outer = span.enter();
        gpu.set_enabled(false);
        let inner = span.enter();
        info!("unseen");
        gpu.set_enabled(true);
        drop(inner);
        info!("the outer entry is open");
        gpu.set_enabled(false);
        drop(outer);
    });
    assert_eq!(calls, ["push a", "mark the outer entry is open", "pop a"]);
}

#[test]
fn a_span_made_while_off_has_its_fields_once_on() {
    let calls = capture(|| {
        let gpu = install(Options::default().fields(true).lifetimes(|_| true));
        gpu.set_enabled(false);
        let span = info_span!("block", index = 3);
        gpu.set_enabled(true);
        span.in_scope(|| ());
    });
    assert_eq!(calls, ["push block index=3", "pop block index=3"]);
}

#[test]
fn a_lifetime_covers_all_polls_and_may_end_on_another_thread() {
    let calls = capture(|| {
        let gpu = install(Options::default().lifetimes(|span| span.name() == "request"));
        let (request, _other) = (info_span!("request"), info_span!("other"));
        request.in_scope(|| ());
        let finish = move || request.in_scope(|| gpu.set_enabled(false));
        thread::spawn(finish).join().unwrap();
    });
    assert_eq!(
        calls,
        ["start request", "push request", "pop request", "push request", "pop request", "end request"]
    );
}

#[test]
fn two_layers_keep_their_own_settings_and_add_no_stray_range() {
    let calls = capture(|| {
        let layer = |options: Options| tracing_cuda::builder().nvtx(options.lifetimes(|_| true)).build().0;
        let (plain, with_fields) = (layer(Options::default()), layer(Options::default().fields(true)));
        tracing_subscriber::registry().with(plain.boxed()).with(vec![Some(with_fields)]).init();
        info_span!("a", n = 1).in_scope(|| ());
    });
    assert_eq!(
        calls,
        ["start a", "start a n=1", "push a", "push a n=1", "pop a n=1", "pop a", "end a", "end a n=1"]
    );
}

#[test]
fn a_span_that_the_layers_filter_hides_has_no_range() {
    let calls = capture(|| {
        let layer = tracing_cuda::builder().build().0.with_filter(filter_fn(|span| span.name() != "hidden"));
        let sees_all = tracing_subscriber::fmt::layer().with_writer(std::io::sink);
        tracing_subscriber::registry().with(layer).with(sees_all).init();
        info_span!("a").in_scope(|| info_span!("hidden").in_scope(|| info_span!("b").in_scope(|| ())));
    });
    assert_eq!(calls, ["push a", "push b", "pop b", "pop a"]);
}

#[test]
fn a_field_whose_debug_logs_itself_and_enters_its_span_does_not_recurse() {
    struct Chatty(Span);
    impl fmt::Debug for Chatty {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0.in_scope(|| info!(again = ?self));
            f.write_str("chatty")
        }
    }
    let calls = capture(|| {
        install(Options::default().fields(true));
        let span = info_span!("a", value = field::Empty);
        span.record("value", field::debug(Chatty(span.clone())));
        span.in_scope(|| ());
    });
    assert_eq!(calls[..2], ["push a", "pop a"]);
    assert_eq!(calls[calls.len() - 2..], ["push a value=chatty", "pop a value=chatty"]);
    assert!(!calls.iter().any(|call| call.starts_with("mark")), "{calls:?}");
}

#[test]
fn a_field_whose_debug_panics_does_not_silence_later_events() {
    struct Broken;
    impl fmt::Debug for Broken {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            panic!("on purpose")
        }
    }
    let calls = capture(|| {
        install(Options::default());
        assert!(panic::catch_unwind(|| info!(value = ?Broken)).is_err());
        info!("later");
    });
    assert_eq!(calls, ["mark later"]);
}

#[test]
fn spans_in_thread_local_destructors_do_not_panic() {
    struct EntersOnDrop(Span);
    impl Drop for EntersOnDrop {
        fn drop(&mut self) {
            self.0.in_scope(|| info!("dropping"));
            drop(nvtx::range("direct"));
        }
    }
    thread_local! {
        static MADE_FIRST: RefCell<Option<EntersOnDrop>> = const { RefCell::new(None) };
        static MADE_LAST: RefCell<Option<EntersOnDrop>> = const { RefCell::new(None) };
    }
    let calls = capture(|| {
        install(Options::default());
        let (first, work, last) = (info_span!("first"), info_span!("work"), info_span!("last"));
        let _kept_open = [first.clone(), work.clone(), last.clone()];
        let run = move || {
            // The bare registry cannot be entered once its own thread id is gone, so that is made first.
            with_default(tracing_subscriber::registry(), || info_span!("bare").in_scope(|| ()));
            MADE_FIRST.set(Some(EntersOnDrop(first)));
            work.in_scope(|| ());
            MADE_LAST.set(Some(EntersOnDrop(last)));
        };
        thread::spawn(run).join().unwrap();
    });
    assert_eq!(
        calls,
        ["push work", "pop work", "push last", "mark dropping", "pop last", "push direct", "pop direct"]
    );
}

#[test]
fn odd_names_and_fields_stay_text_and_long_ones_are_cut() {
    let calls = capture(|| {
        install(Options::default().fields(true));
        info_span!("nul\0%s").in_scope(|| info!(x = f64::NAN, "\"a\"\0\n<script>🦀"));
        info_span!("long", text = "🦀".repeat(250_000)).in_scope(|| ());
    });
    assert_eq!(calls[..3], ["push nul\\0%s", "mark \"a\"\\0\n<script>🦀 x=NaN", "pop nul\\0%s"]);
    assert_eq!(calls[3], format!("push long text={}…", "🦀".repeat(253)));
}

#[test]
fn recursion_past_the_limit_stays_balanced() {
    let calls = capture(|| {
        install(Options::default());
        let span = info_span!("deep");
        let mut entries: Vec<_> = (0..1500).map(|_| span.enter()).collect();
        entries.truncate(1024);
        info!("all that were pushed are open");
    });
    assert_eq!(calls[..1024], ["push deep"; 1024]);
    assert!(calls[1024].contains("over 1024 deep"));
    assert_eq!(calls[1025], "mark all that were pushed are open");
    assert_eq!(calls[1026..], ["pop deep"; 1024]);
}

/// After each step the program marks what should be open, which is compared with what the tool has open.
#[test]
fn after_any_entries_exits_and_switches_the_open_ranges_are_the_entered_spans() {
    let calls = capture(|| {
        let gpu = install(Options::default());
        let spans = [("a", info_span!("a")), ("b", info_span!("b")), ("c", info_span!("c"))];
        let steps = prop::collection::vec((0..3usize, any::<bool>(), prop::bool::weighted(0.8)), 0..40);
        let config = Config { cases: 64, rng_seed: RngSeed::Fixed(1), ..Config::default() };
        let run = |steps: Vec<(usize, bool, bool)>| {
            let mut entered = Vec::new();
            for (which, enter, on) in steps {
                let (name, span) = &spans[which];
                gpu.set_enabled(on);
                if enter {
                    entered.push((*name, on, span.enter()));
                } else if let Some(at) = entered.iter().rposition(|entry| entry.0 == *name) {
                    drop(entered.remove(at));
                }
                nvtx::mark(entered.iter().filter(|entry| entry.1).map(|entry| entry.0).collect::<String>());
            }
            Ok(())
        };
        TestRunner::new(config).run(&steps, run).unwrap();
    });
    assert!(calls.len() > 1000);
    let mut open = String::new();
    for call in &calls {
        match call.split_once(' ').unwrap() {
            ("push", name) => open.push_str(name),
            ("pop", _) => assert!(open.pop().is_some()),
            (_, expected) => assert_eq!(open, expected),
        }
    }
    assert_eq!(open, "");
}
