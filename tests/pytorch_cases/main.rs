//! Runs the cases in `tests/data/pytorch`, or in the folder that `PYTORCH_CASES` names.
//!
//! A case is a JSON file of ops, each with its `args` and what PyTorch 1.10.2 gave. There is a module and a test for
//! each family of ops.

mod benchmark;
mod bugs;
mod profiler;
mod scalars;
mod utils;

use std::path::PathBuf;
use std::{env, fs};

use serde_json::Value;

/// What an op gave, or why it failed.
type Outcome = Result<Value, Box<dyn std::error::Error>>;

struct Family {
    ops: &'static [&'static str],
    /// Takes the whole case, the op's name and its arguments.
    run: fn(&Value, &str, &Value) -> Outcome,
}

const FAMILIES: [Family; 4] = [profiler::FAMILY, scalars::FAMILY, benchmark::FAMILY, utils::FAMILY];

#[test]
fn profiler_ops_match_pytorch() {
    check(&profiler::FAMILY);
}

#[test]
fn formats_names_and_records_match_pytorch() {
    check(&scalars::FAMILY);
}

#[test]
fn execution_stats_match_pytorch() {
    check(&benchmark::FAMILY);
}

#[test]
fn buffer_and_device_helpers_match_pytorch() {
    check(&utils::FAMILY);
}

#[test]
fn every_op_belongs_to_a_family() {
    for (file, case) in cases() {
        for op in array(&case["ops"]) {
            let name = text(&op["op"]);
            assert!(FAMILIES.iter().any(|family| family.ops.contains(&name)), "{file}: unknown op {name}");
        }
    }
}

#[test]
fn the_comparison_goes_by_value_and_sees_any_difference() {
    let json = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    assert_eq!(difference(&json(r#"{"a":[5,"x"],"b":null}"#), &json(r#"{"b":null,"a":[5.0,"x"]}"#)), None);
    for other in
        [r#"{"a":[5,"x "]}"#, r#"{"a":[5.000000000000001,"x"]}"#, r#"{"a":[5]}"#, r#"{"a":[5,"x"],"b":null}"#]
    {
        assert!(difference(&json(r#"{"a":[5,"x"]}"#), &json(other)).is_some(), "{other}");
    }
}

fn cases() -> Vec<(String, Value)> {
    let own = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/data/pytorch");
    let folder = env::var_os("PYTORCH_CASES").map_or_else(own, PathBuf::from);
    let files = fs::read_dir(&folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut files: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "json"));
    files.sort();
    assert!(!files.is_empty(), "{} holds no cases", folder.display());
    let read = |file: PathBuf| {
        let name = file.display().to_string();
        let case = serde_json::from_slice(&fs::read(file).unwrap())
            .unwrap_or_else(|error| panic!("{name}: {error}"));
        (name, case)
    };
    files.into_iter().map(read).collect()
}

fn check(family: &Family) {
    let (mut count, mut failures) = (0, Vec::new());
    for (file, case) in cases() {
        let ops = array(&case["ops"]).iter().enumerate();
        for (position, op) in ops.filter(|(_, op)| family.ops.contains(&text(&op["op"]))) {
            let (name, args) = (text(&op["op"]), &op["args"]);
            let failure = match ((family.run)(&case, name, args), op.get("error"), op.get("upstream_bug")) {
                (Err(_), Some(_), _) => None,
                (Err(error), None, _) => Some(format!("failed: {error}")),
                (Ok(got), Some(error), _) => Some(format!("gave {got}, where PyTorch fails with {error}")),
                (Ok(got), None, Some(bug)) => bugs::not_fixed(text(bug), &case, name, args, &got),
                (Ok(got), None, None) => difference(&got, &op["expected"]),
            };
            failures
                .extend(failure.map(|failure| format!("{file}, op {position} ({name} {args}): {failure}")));
            count += 1;
        }
    }
    println!("{} of {count} ops match", count - failures.len());
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

/// The first place where the two differ. Numbers compare by value.
fn difference(got: &Value, expected: &Value) -> Option<String> {
    let inside =
        |place: &dyn std::fmt::Display, a, b| difference(a, b).map(|rest| format!("[{place}]{rest}"));
    match (got, expected) {
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).enumerate().find_map(|(position, (a, b))| inside(&position, a, b))
        }
        (Value::Object(a), Value::Object(b))
            if a.len() == b.len() && a.keys().all(|key| b.contains_key(key)) =>
        {
            a.iter().find_map(|(key, value)| inside(key, value, &b[key]))
        }
        (Value::Number(a), Value::Number(b)) if (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64() => {
            None
        }
        _ if got == expected => None,
        (Value::String(a), Value::String(b)) => Some(format!(" is\n{a}\nand should be\n{b}")),
        _ => Some(format!(" is {got} and should be {expected}")),
    }
}

fn array(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no array"))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string"))
}

/// Panics, so that a case that cannot be read never passes for one that fails as it should.
fn get<T: serde::de::DeserializeOwned>(object: &Value, key: &str) -> T {
    T::deserialize(&object[key]).unwrap_or_else(|error| panic!("{key} in {object}: {error}"))
}
