//! The inputs in `tests/data/cases`, each with its right answer.

use std::fs;
use std::path::Path;
use std::process::Command;

use regex_lite::Regex;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Expected {
    args: Vec<String>,
    why: String,
    #[serde(default)]
    exit: i32,
    or_exit_2_with: Option<String>,
    r#match: Option<String>,
    no_match: Option<String>,
}

#[test]
fn every_case_gets_its_right_answer() {
    let cases = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/cases")).unwrap();
    let cases: Vec<_> = cases.map(|case| case.unwrap().path()).filter(|case| case.is_dir()).collect();
    assert!(cases.len() >= 20);
    for case in cases {
        let expected: Expected =
            serde_json::from_slice(&fs::read(case.join("expected.json")).unwrap()).unwrap();
        let output = Command::new(crate::COMMAND).args(&expected.args).current_dir(&case).output().unwrap();
        let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.code() == Some(2)
            && expected.or_exit_2_with.is_some_and(|text| error.contains(&text))
        {
            continue;
        }
        let matches = |pattern: String| Regex::new(&pattern).unwrap().is_match(&out);
        let is_right = output.status.code() == Some(expected.exit)
            && expected.r#match.is_none_or(matches)
            && !expected.no_match.is_some_and(matches);
        assert!(is_right, "{}: {}\n{out}{error}", case.display(), expected.why);
    }
}
