//! Names that differ only in their numbers, such as `Step 30` and `Step 31`, are one kind of span.
//!
//! Other profilers' ranges have no fields, so programs put their figures into the names. A `tracing` span's name is
//! fixed, so a number in it is left alone.

use foldhash::HashMap;

use super::data::Profile;
use super::roles::Role;
use crate::model::Untimed;

/// With fewer different names than this, the numbers are taken to tell parts apart, as in `fc1` and `fc2`.
const MIN_COUNTER_NAMES: usize = 5;

/// The names in some profiles that have others of their kind.
#[derive(Default)]
pub(crate) struct NumberedNames<'a> {
    /// For each such name, the position of its kind in `kinds`.
    positions: HashMap<&'a str, usize>,
    kinds: Vec<NameKind>,
}

struct NameKind {
    /// The name with `*` for each number that varies. A number that stands alone at the end is left off.
    label: String,
    /// Which of the name's numbers is the first that varies.
    first_varying: usize,
    /// Whether most of the names occur only once, so that the numbers count calls and do not name parts.
    is_counter: bool,
}

impl<'a> NumberedNames<'a> {
    pub(super) fn of(profiles: impl IntoIterator<Item = &'a Profile>) -> Self {
        // Each name, with the most calls that it has in one profile.
        let mut calls: HashMap<&str, usize> = HashMap::default();
        for profile in profiles {
            let mut own: HashMap<&str, usize> = HashMap::default();
            for (entry, role) in profile.entries.iter().zip(&profile.roles) {
                if matches!(role, Role::Span | Role::Collective) && entry.untimed() == Some(Untimed::Imported)
                {
                    *own.entry(entry.name()).or_default() += 1;
                }
            }
            for (name, count) in own {
                calls.entry(name).and_modify(|most| *most = count.max(*most)).or_insert(count);
            }
        }
        let mut families: HashMap<Vec<&str>, Vec<&str>> = HashMap::default();
        for &name in calls.keys() {
            families.entry(pieces(name).map(|(text, _)| text).collect()).or_default().push(name);
        }
        let mut this = Self::default();
        for names in families.into_values().filter(|names| names.len() > 1) {
            let all_calls: usize = names.iter().map(|name| calls[name]).sum();
            this.positions.extend(names.iter().map(|&name| (name, this.kinds.len())));
            this.kinds
                .push(NameKind::of(&names, names.len() >= MIN_COUNTER_NAMES && all_calls < 2 * names.len()));
        }
        this
    }

    fn find(&self, name: &str) -> Option<&NameKind> {
        self.positions.get(name).map(|&position| &self.kinds[position])
    }

    /// The label that all names of this kind share.
    pub(super) fn kind<'s>(&'s self, name: &'s str) -> &'s str {
        self.find(name).map_or(name, |kind| &kind.label)
    }

    /// The label of the name's kind, if its numbers only count calls.
    pub(super) fn without_counter(&self, name: &str) -> Option<&str> {
        self.find(name).filter(|kind| kind.is_counter).map(|kind| &*kind.label)
    }

    /// The first number in the name that varies among its kind.
    pub(super) fn number(&self, name: &str) -> Option<i64> {
        pieces(name).nth(self.find(name)?.first_varying)?.1.parse().ok()
    }
}

impl NameKind {
    fn of(names: &[&str], is_counter: bool) -> Self {
        let first: Vec<_> = pieces(names[0]).collect();
        let mut varies = vec![false; first.len()];
        for name in names {
            for (position, piece) in pieces(name).enumerate() {
                varies[position] |= piece != first[position];
            }
        }
        let shown = first.iter().zip(&varies);
        let mut label: String =
            shown.flat_map(|(&(text, number), &varies)| [text, if varies { "*" } else { number }]).collect();
        if let Some(rest) = label.strip_suffix(" *").filter(|rest| !rest.is_empty() && !rest.contains('*')) {
            label.truncate(rest.len());
        }
        Self { label, first_varying: varies.iter().position(|&varies| varies).unwrap_or(0), is_counter }
    }
}

/// Splits a name into pairs of some text and the number after it. The last pair has no number.
fn pieces(name: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut rest = Some(name);
    std::iter::from_fn(move || {
        let all = rest?;
        let (text, after) = all.split_at(all.find(|c: char| c.is_ascii_digit()).unwrap_or(all.len()));
        let digits = after.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(after.len());
        let (number, after) = after.split_at(after[..digits].trim_end_matches('.').len());
        rest = if number.is_empty() { None } else { Some(after) };
        Some((text, number))
    })
}
