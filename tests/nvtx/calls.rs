//! The direct NVTX calls, as a tool hears them.

use std::fmt;
use std::path::Path;

use nvtx_tool::capture_with;
use tracing_cuda::{ErrorKind, nvtx};

use crate::capture;

struct NeverShown;

impl fmt::Display for NeverShown {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        panic!("formatted with no tool attached")
    }
}

fn assert_no_tool() {
    assert_eq!(nvtx::range_push(NeverShown).unwrap(), None);
    assert_eq!(nvtx::range_pop().unwrap(), None);
    assert_eq!(nvtx::range_pop().unwrap(), None);
    assert_eq!(nvtx::range!("{NeverShown}").depth(), None);
    nvtx::mark(NeverShown);
}

#[test]
fn with_no_tool_there_is_no_depth_and_nothing_is_formatted() {
    capture_with(None, assert_no_tool);
}

#[test]
fn a_tool_that_does_not_exist_counts_as_none() {
    capture_with(Some(Path::new("/no/such/tool.so")), assert_no_tool);
}

#[test]
fn a_library_that_is_not_a_tool_counts_as_none() {
    capture_with(Some(Path::new("libm.so.6")), assert_no_tool);
}

#[test]
fn push_and_pop_return_depths_although_the_tool_gives_none() {
    let calls = capture(|| {
        assert_eq!(nvtx::range_push("outer").unwrap(), Some(0));
        assert_eq!(nvtx::range_push("inner").unwrap(), Some(1));
        nvtx::mark("here");
        let other_thread = std::thread::spawn(|| nvtx::range("elsewhere").depth());
        assert_eq!(other_thread.join().unwrap(), Some(0));
        assert_eq!(nvtx::range_pop().unwrap(), Some(1));
        assert_eq!(nvtx::range_pop().unwrap(), Some(0));
    });
    assert_eq!(
        calls,
        [
            "push outer",
            "push inner",
            "mark here",
            "push elsewhere",
            "pop elsewhere",
            "pop inner",
            "pop outer"
        ]
    );
}

#[test]
fn a_pop_with_no_push_is_an_error_and_closes_nothing() {
    let calls = capture(|| {
        let _guard = nvtx::range("guarded");
        let error = nvtx::range_pop().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("no matching range_push"), "{error}");
        nvtx::mark("still open");
    });
    assert_eq!(calls, ["push guarded", "mark still open", "pop guarded"]);
}

#[test]
fn a_guard_takes_format_arguments_and_closes_its_own_range() {
    let calls = capture(|| {
        let step = 7;
        let outer = nvtx::range!("step {step} of {}", 10);
        let inner = nvtx::range("inner");
        assert_eq!((outer.depth(), inner.depth()), (Some(0), Some(1)));
        drop(outer);
    });
    assert_eq!(
        calls,
        ["push step 7 of 10", "push inner", "pop inner", "pop step 7 of 10", "push inner", "pop inner"]
    );
}

#[test]
fn odd_text_stays_text_and_long_text_is_cut_between_characters() {
    let calls = capture(|| {
        nvtx::mark("a\0b \"%s\" <script>\n{} 🦀");
        drop(nvtx::range("€".repeat(350_000)));
    });
    let cut = format!("{}…", "€".repeat(341));
    assert_eq!(
        calls,
        ["mark a\\0b \"%s\" <script>\n{} 🦀".into(), format!("push {cut}"), format!("pop {cut}")]
    );
}

#[test]
fn a_message_may_fail_to_format_or_make_calls_of_its_own() {
    struct Awkward;
    impl fmt::Display for Awkward {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            let _range = nvtx::range("formatting");
            f.write_str("half")?;
            Err(fmt::Error)
        }
    }
    let calls = capture(|| drop(nvtx::range(Awkward)));
    assert_eq!(calls, ["push formatting", "pop formatting", "push half", "pop half"]);
}

#[test]
fn a_push_past_the_limit_is_refused_and_the_timeline_says_so() {
    let calls = capture(|| {
        (0..1024).for_each(|depth| assert_eq!(nvtx::range_push("deep").unwrap(), Some(depth)));
        assert!(nvtx::range_push("deeper").unwrap_err().to_string().contains("1024 NVTX ranges"));
        assert_eq!(nvtx::range("deeper").depth(), None);
        assert_eq!(nvtx::range_pop().unwrap(), Some(1023));
    });
    assert_eq!(calls[1024..], ["mark tracing-cuda: ranges nested over 1024 deep are left out", "pop deep"]);
}
