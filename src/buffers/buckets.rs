//! Grouping buffers by kind and size, and putting them back in order.

use std::collections::VecDeque;
use std::mem;

use foldhash::HashMap;

use super::{Buffer, Kind};
use crate::error::{Error, Result};

/// Groups buffers of one [`Kind`] into buckets of at most `size_limit` bytes, keeping their order within a kind.
/// A larger buffer gets a bucket to itself.
///
/// Buckets come in the order in which they filled up, then the rest in the order in which their kinds first appeared.
///
/// ```
/// let buffers = [vec![0f32; 2], vec![0f32; 2], vec![0f32; 3]];
/// let buckets = tracing_cuda::buffers::take_buckets(&buffers, 16);
/// assert_eq!(buckets.iter().map(Vec::len).collect::<Vec<_>>(), [2, 1]);
/// ```
pub fn take_buckets<B: Buffer>(buffers: impl IntoIterator<Item = B>, size_limit: usize) -> Vec<Vec<B>> {
    let mut full = Vec::new();
    let mut open: Vec<(Kind, usize, Vec<B>)> = Vec::new();
    for buffer in buffers {
        let (kind, size) = (buffer.kind(), buffer.size_in_bytes());
        let Some((_, held, bucket)) = open.iter_mut().find(|(own, ..)| *own == kind) else {
            open.push((kind, size, vec![buffer]));
            continue;
        };
        if *held > 0 && held.saturating_add(size) > size_limit {
            full.push(mem::take(bucket));
            *held = 0;
        }
        *held = held.saturating_add(size);
        bucket.push(buffer);
    }
    full.extend(open.into_iter().map(|(.., bucket)| bucket));
    full
}

/// Undoes the mixing of [`take_buckets`]: for each of `ordered`, the next unused one of `buffers` that has its kind.
///
/// # Errors
/// If there is none left. Buffers that have moved to a GPU are no longer of their host originals' kind.
pub fn reorder_as<B: Buffer>(
    buffers: impl IntoIterator<Item = B>,
    ordered: impl IntoIterator<Item = impl Buffer>,
) -> Result<Vec<B>> {
    let mut by_kind: HashMap<Kind, VecDeque<B>> = HashMap::default();
    for buffer in buffers {
        by_kind.entry(buffer.kind()).or_default().push_back(buffer);
    }
    let next = |(position, kind): (usize, Kind)| {
        let buffer = by_kind.get_mut(&kind).and_then(VecDeque::pop_front);
        buffer
            .ok_or_else(|| Error::invalid_input(format!("no {kind} buffer is left for position {position}")))
    };
    ordered.into_iter().map(|template| template.kind()).enumerate().map(next).collect()
}

/// A lazy running fold whose first output is the first item: with addition, 1, 2, 3 gives 1, 3, 6.
pub fn accumulate<T: Clone>(
    items: impl IntoIterator<Item = T>,
    mut fold: impl FnMut(T, T) -> T,
) -> impl Iterator<Item = T> {
    items.into_iter().scan(None, move |total: &mut Option<T>, item| {
        *total = Some(match total.take() {
            Some(total) => fold(total, item),
            None => item,
        });
        total.clone()
    })
}
