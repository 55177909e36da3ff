//! Which names and frames PyTorch keeps, and how it spells them.

use std::borrow::Cow;
use std::sync::Arc;

use cpp_demangle::Symbol;

/// The name of an allocation's record.
pub const MEMORY_EVENT_NAME: &str = "[memory]";

/// Whether PyTorch drops the events of this name.
pub fn filter_name(name: &str) -> bool {
    matches!(
        name,
        MEMORY_EVENT_NAME
            | "profiler::_record_function_enter"
            | "profiler::_record_function_exit"
            | "aten::is_leaf"
            | "aten::output_nr"
            | "aten::_version"
    )
}

/// Whether PyTorch keeps this frame of a stack.
pub fn filter_stack_entry(frame: &str) -> bool {
    const DROPPED: [(&str, &[&str]); 3] = [
        ("autograd/__init__", &["_make_grads", "backward"]),
        ("torch/tensor", &["backward"]),
        ("_internal/common_utils", &["prof_callable", "prof_func_call", "prof_meth_call"]),
    ];
    !DROPPED.iter().any(|(file, calls)| frame.contains(file) && calls.iter().any(|call| frame.contains(call)))
}

/// Demangles a C++ symbol or type name. Any other name, or one of a single character, stays as it is.
pub fn demangle(name: &str) -> Cow<'_, str> {
    let demangled = || Symbol::new(name).ok()?.demangle().ok();
    name.chars().nth(1).and_then(|_| demangled()).map_or(name.into(), Cow::Owned)
}

/// Demangles. With `with_wildcard`, every `ProfilerStep#N` then becomes `ProfilerStep*`.
pub fn rewrite_name(name: &str, with_wildcard: bool) -> Cow<'_, str> {
    let name = demangle(name);
    if with_wildcard && name.starts_with("ProfilerStep#") { "ProfilerStep*".into() } else { name }
}

/// Remembers what [`demangle`] gave.
#[derive(Clone, Debug, Default)]
pub struct StringTable(foldhash::HashMap<Box<str>, Arc<str>>);

impl StringTable {
    /// The demangled name.
    pub fn get(&mut self, name: &str) -> Arc<str> {
        match self.0.get(name) {
            Some(known) => Arc::clone(known),
            None => Arc::clone(self.0.entry(name.into()).or_insert(demangle(name).into())),
        }
    }
}
