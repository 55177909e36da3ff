//! The labels that an entry passes on to everything inside it.
//!
//! A field may be recorded after its span was entered. So calls and times only point to the scope that they were in,
//! and get their labels once that has settled.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex};

use foldhash::fast::FixedState;

use crate::clock::SECOND;
use crate::model::{Fields, Value, lock, value_key};
use crate::sampling::LabelKeys;

/// How long an open entry may still change its labels: if it has all that its span declares, and if it does not.
const COMPLETE_AFTER: u64 = SECOND;
const INCOMPLETE_AFTER: u64 = 10 * SECOND;
/// Spans that keep overlapping would otherwise make an ever longer chain of scopes.
const MAX_DEPTH: u32 = 64;

/// The innermost entry with a listed field around a call or a segment, if there is one.
pub(super) type Labels = Option<Arc<LabelScope>>;

/// One entry of a span that declares an attribute.
#[derive(Debug)]
pub(super) struct LabelScope {
    outer: Labels,
    depth: u32,
    declared: usize,
    entered_at: u64,
    /// The span's fields, and the time from which they are taken as final.
    state: Mutex<(Fields, u64)>,
}

pub(super) fn is_same_scope(one: &Labels, other: &Labels) -> bool {
    one.as_ref().map(Arc::as_ptr) == other.as_ref().map(Arc::as_ptr)
}

/// Adds the labels as they stand to `keys`, which is the form that the estimator takes.
pub(super) fn label_keys(mut keys: LabelKeys, labels: &Labels, attributes: &[String]) -> LabelKeys {
    for (index, name) in attributes.iter().enumerate() {
        if let Some(value) = labels.as_ref().and_then(|scope| scope.value(name)) {
            keys.push(FixedState::default().hash_one((index, value_key(&value))) as u32);
        }
    }
    keys
}

impl LabelScope {
    /// `declared` is how many of the `attributes` the span has as fields.
    pub(super) fn new(
        mut outer: Labels,
        declared: usize,
        entered_at: u64,
        attributes: &[String],
    ) -> Arc<Self> {
        if let Some(deep) = outer.take_if(|outer| outer.depth >= MAX_DEPTH) {
            let mut fields = Fields::default();
            for name in attributes {
                deep.value(name).into_iter().for_each(|value| fields.set(name.clone().into(), value));
            }
            outer = Some(Arc::new(Self {
                outer: None,
                depth: 0,
                declared,
                entered_at,
                state: Mutex::new((fields, 0)),
            }));
        }
        let depth = outer.as_ref().map_or(0, |outer| outer.depth + 1);
        Arc::new(Self { outer, depth, declared, entered_at, state: Mutex::default() })
    }

    pub(super) fn set_fields(&self, fields: &Fields, attributes: &[String]) {
        let is_complete =
            attributes.iter().filter(|name| fields.get(name).is_some()).count() >= self.declared;
        *lock(&self.state) =
            (fields.clone(), self.entered_at + if is_complete { COMPLETE_AFTER } else { INCOMPLETE_AFTER });
    }

    pub(super) fn close(&self, fields: &Fields) {
        *lock(&self.state) = (fields.clone(), 0);
    }

    fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer.as_deref())
    }

    pub(super) fn is_settled(&self, now: u64) -> bool {
        self.chain().all(|scope| lock(&scope.state).1 <= now)
    }

    /// The value from the innermost entry that has the field.
    pub(super) fn value(&self, name: &str) -> Option<Value> {
        self.chain().find_map(|scope| lock(&scope.state).0.get(name).cloned())
    }
}
