//! Remembers each stored span's callsite, since asking the registry costs more than the rest of an untimed entry.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{Metadata, span};

const SLOTS: usize = 2048;

/// Ids are reused. Each new span raises its slot's count, which voids what any thread remembers there. Whoever
/// enters the span got it from its creator, and so sees the new count.
static CREATED: [AtomicU32; SLOTS] = [const { AtomicU32::new(0) }; SLOTS];

/// One thread's spans have consecutive low bits; the high bits keep threads apart.
#[inline]
fn slot(id: &span::Id) -> usize {
    let id = id.into_u64();
    id.wrapping_add((id >> 32).wrapping_mul(0x9E37_79B9)) as usize % SLOTS
}

#[inline]
pub(super) fn note_new_span(id: &span::Id) {
    CREATED[slot(id)].fetch_add(1, Relaxed);
}

#[derive(Clone, Copy)]
struct Known {
    id: u64,
    created: u32,
    metadata: &'static Metadata<'static>,
}

/// Empty until first used: most threads of a server never need a callsite.
#[derive(Default)]
pub(super) struct Sites(Vec<Option<Known>>);

impl Sites {
    #[inline]
    pub(super) fn get(
        &mut self,
        span: &span::Id,
        look_up: impl FnOnce() -> Option<&'static Metadata<'static>>,
    ) -> Option<&'static Metadata<'static>> {
        let (id, slot) = (span.into_u64(), slot(span));
        let created = CREATED[slot].load(Relaxed);
        match self.0.get(slot) {
            Some(Some(known)) if (known.id, known.created) == (id, created) => Some(known.metadata),
            _ => {
                let metadata = look_up()?;
                self.0.resize(SLOTS, None);
                self.0[slot] = Some(Known { id, created, metadata });
                Some(metadata)
            }
        }
    }
}
