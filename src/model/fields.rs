//! A span's fields.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

/// The value of a span's field.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// A boolean.
    Bool(bool),
    /// Any integer that fits; larger ones are text.
    Int(i64),
    /// A float, which may be NaN or infinite.
    Float(f64),
    /// A string, or what `Debug` or `Display` wrote, cut at 1,024 bytes.
    Text(Arc<str>),
}

impl Value {
    /// The value, if it is a number.
    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Int(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            Self::Bool(_) | Self::Text(_) => None,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
        }
    }
}

/// A field's value in a form that can be hashed and compared, NaN included.
pub(crate) fn value_key(value: &Value) -> (u8, u64, &str) {
    match value {
        Value::Bool(value) => (0, u64::from(*value), ""),
        Value::Int(value) => (1, *value as u64, ""),
        Value::Float(value) => (2, value.to_bits(), ""),
        Value::Text(value) => (3, 0, value),
    }
}

pub(crate) type Field = (Cow<'static, str>, Value);

/// A span's fields, shared by all its entries until one is recorded anew.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Fields(Option<Arc<Vec<Field>>>);

impl Fields {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().flat_map(|fields| fields.iter()).map(|(name, value)| (&**name, value))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Value> {
        self.iter().find_map(|(field, value)| (field == name).then_some(value))
    }

    pub(crate) fn set(&mut self, name: Cow<'static, str>, value: Value) {
        let fields = Arc::make_mut(self.0.get_or_insert_default());
        match fields.iter_mut().find(|(field, _)| *field == name) {
            Some((_, old)) => *old = value,
            None => fields.push((name, value)),
        }
    }

    /// The fields that `keep` accepts.
    pub(crate) fn filtered(&self, keep: impl Fn(&str, &Value) -> bool) -> Self {
        if self.iter().all(|(name, value)| keep(name, value)) {
            return self.clone();
        }
        let all = self.0.iter().flat_map(|fields| fields.iter());
        Self(Some(Arc::new(all.filter(|(name, value)| keep(name, value)).cloned().collect())))
    }

    /// Gives back the room for more fields.
    pub(crate) fn shrink(&mut self) {
        if let Some(fields) = self.0.as_mut().and_then(Arc::get_mut) {
            fields.shrink_to_fit();
        }
    }

    /// Roughly how much memory the fields hold.
    pub(crate) fn heap_size(&self) -> usize {
        let size = |value: &Value| if let Value::Text(text) = value { text.len() } else { 0 };
        self.iter().map(|(_, value)| size_of::<Field>() + size(value)).sum()
    }
}
