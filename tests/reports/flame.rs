use tracing_cuda::Profile;
use tracing_cuda::profile::Measure;

use crate::groups::model;
use crate::made_up::{profile, span};

pub fn folded(profile: &Profile, measure: Measure) -> Vec<(String, u64)> {
    let mut text = Vec::new();
    profile.write_folded_stacks(&mut text, measure).unwrap();
    let line = |line: &str| {
        line.rsplit_once(' ').map(|(stack, ns)| (stack.to_owned(), ns.parse().unwrap())).unwrap()
    };
    String::from_utf8(text).unwrap().lines().map(line).collect()
}

fn hostile_names() -> Profile {
    let names = ["# a;b", "<script>alert(1)</script>\0\n", "", "layer 12"];
    profile(
        &[0, 1, 2, 3].map(|n| span(names[n], n as u64, 10 - n as u64).inside(if n == 0 { 99 } else { n })),
    )
}

#[test]
fn folded_stacks_hold_each_paths_self_time() {
    let expected = [("step", 40_000), ("step;block;linear", 880_000), ("step;block;norm", 80_000)];
    assert_eq!(folded(&model(), Measure::Gpu), expected.map(|(stack, ns)| (stack.to_owned(), ns)));
}

#[test]
fn no_name_adds_a_frame_or_reads_as_a_count_or_comment() {
    let (deepest, _) = folded(&hostile_names(), Measure::Host).pop().unwrap();
    assert_eq!(deepest, r"#_a_b;<script>alert(1)</script>\u{0}\n;(unnamed);layer_12");
}

#[cfg(feature = "flamegraph")]
#[test]
fn an_svg_keeps_names_as_text_and_is_not_written_without_times() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("flame.svg");
    let error = hostile_names().export_flame_graph(&path, Measure::Gpu).unwrap_err();
    assert_eq!(error.to_string(), "the profile has no GPU time to draw");
    assert!(!path.exists());

    hostile_names().export_flame_graph(&path, Measure::Host).unwrap();
    let svg = std::fs::read_to_string(path).unwrap();
    assert!(svg.contains("<title>&lt;script&gt;alert(1)") && !svg.contains("<script>alert"));
    assert!(svg.contains("<title>layer_12 (4,000 ns, 40.00%)</title>"));
}
