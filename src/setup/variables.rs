//! A set of environment variables, and how any of them is read.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;

use crate::{Error, Result, text};

const TRUE: [&str; 8] = ["true", "on", "yes", "1", "t", "y", "enable", "enabled"];
const FALSE: [&str; 8] = ["false", "off", "no", "0", "f", "n", "disable", "disabled"];

/// Values by their names in upper case. A variable that is blank counts as not set.
pub(crate) struct Variables(BTreeMap<String, OsString>);

impl Variables {
    pub(crate) fn new(all: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>) -> Self {
        let mut set = BTreeMap::new();
        for (name, value) in all.into_iter().map(|(name, value)| (name.into(), value.into())) {
            let upper = name.to_string_lossy().trim().to_ascii_uppercase();
            let is_blank = value.to_string_lossy().trim().is_empty();
            if !is_blank && (name == *upper || !set.contains_key(&upper)) {
                set.insert(upper, value);
            }
        }
        Self(set)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Parses the trimmed value, if there is one. `allowed` completes "use ..." if `parse` refuses it.
    pub(super) fn read<T>(
        &self,
        name: &str,
        allowed: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.0.get(name) else { return Ok(None) };
        let parsed = value.to_str().and_then(|value| parse(value.trim()));
        parsed.map(Some).ok_or_else(|| refuse(name, value.to_string_lossy(), allowed))
    }

    pub(super) fn read_switch(&self, name: &str) -> Result<Option<bool>> {
        self.read(name, "true, on, yes or 1, or false, off, no or 0", switch)
    }
}

pub(super) fn switch(value: &str) -> Option<bool> {
    let is_in = |words: [&str; 8]| words.iter().any(|word| word.eq_ignore_ascii_case(value));
    if is_in(TRUE) || is_in(FALSE) { Some(is_in(TRUE)) } else { None }
}

pub(super) fn refuse(name: &str, value: impl Display, allowed: &str) -> Error {
    Error::invalid_input(format!("{name}={:?} is not allowed: use {allowed}", text::bounded(value)))
}

/// The trimmed items of a list with commas.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
