//! The one table of callsites, and the way from a span's id to its callsite.
//!
//! Each callsite is classified once. Both lookups are a single atomic load, since asking the registry costs more than
//! all the rest of a counted entry.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use tracing::{Metadata, span};

use crate::model::{OTHER, Site, lock, text};
use crate::settings::Settings;

/// A slot holds a [`SiteId`] in this many low bits, and what it is the id of in the rest.
const ID_BITS: u32 = 15;
const SLOTS: usize = 1 << ID_BITS;
/// This many of the bits above those tell the registry's places for spans apart. The rest count how often a place has been
/// used. Hashing those too would give every short-lived span another slot, and so a cache miss.
const PLACE_BITS: u32 = 36;
/// Further callsites are all named [`OTHER`]. The table by address is then half full.
const MAX_SITES: usize = SLOTS / 2;
/// Keeping a span's fields costs more than the registry's whole work for it, and few are ever read. So outside a
/// recording each callsite has them kept for this many spans, which covers those that a model stores for good.
const SPANS_WITH_FIELDS: u32 = 4096;
/// The allowance of a callsite that has a listed field.
const ALWAYS: u32 = u32::MAX;

/// A dense number for a callsite. Zero marks an empty slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SiteId(pub(crate) u16);

impl SiteId {
    /// Every callsite that [`Builder::filter`](crate::Builder::filter) hides.
    pub(crate) const HIDDEN: Self = Self(1);
    const OTHER: Self = Self(2);

    fn in_slot(slot: u64) -> Self {
        Self((slot % SLOTS as u64) as u16)
    }
}

#[derive(Clone)]
pub(crate) struct Callsite {
    /// `None` for the one that stands for all beyond the limit.
    pub(crate) metadata: Option<&'static Metadata<'static>>,
    pub(crate) site: Arc<Site>,
}

pub(crate) struct Sites {
    settings: Arc<Settings>,
    /// By id, how many more of the callsite's spans have their fields kept.
    field_allowances: Box<[AtomicU32]>,
    /// Open addressing, by the address of the callsite's metadata.
    by_address: Box<[AtomicU64]>,
    /// One span in each slot. A span that has lost its slot is looked up in the registry.
    by_span: Box<[AtomicU64; SLOTS]>,
    /// By id, and how many slots of `by_address` are taken.
    callsites: Mutex<(Vec<Callsite>, usize)>,
}

impl Sites {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        let slots = || (0..SLOTS).map(|_| AtomicU64::new(0)).collect::<Box<[_]>>();
        let other =
            Callsite { metadata: None, site: Arc::new(Site { name: OTHER.into(), ..Site::default() }) };
        Self {
            settings,
            field_allowances: (0..MAX_SITES + 4).map(|_| AtomicU32::new(SPANS_WITH_FIELDS)).collect(),
            by_address: slots(),
            by_span: slots().try_into().expect("it has that many slots"),
            callsites: Mutex::new((vec![other; usize::from(SiteId::OTHER.0) + 1], 0)),
        }
    }

    pub(crate) fn get(&self, id: SiteId) -> Callsite {
        lock(&self.callsites).0[usize::from(id.0)].clone()
    }

    pub(crate) fn shows(&self, metadata: &Metadata<'_>) -> bool {
        self.settings
            .filter
            .as_ref()
            .is_none_or(|filter| filter.would_enable(metadata.target(), metadata.level()))
    }

    /// Whether the fields of a new span should be kept, although no recording wants them.
    #[inline]
    pub(crate) fn allows_fields(&self, id: SiteId) -> bool {
        // Threads may race here, which only lets a few more spans through.
        let allowance = &self.field_allowances[usize::from(id.0)];
        let left = allowance.load(Relaxed);
        if left != 0 && left != ALWAYS {
            allowance.store(left - 1, Relaxed);
        }
        left != 0
    }

    /// Lets `spans` more spans of the callsite keep their fields.
    pub(crate) fn renew_field_allowance(&self, id: SiteId, spans: u32) {
        let allowance = &self.field_allowances[usize::from(id.0)];
        let left = allowance.load(Relaxed);
        if left < SPANS_WITH_FIELDS {
            allowance.store(left.saturating_add(spans).min(SPANS_WITH_FIELDS), Relaxed);
        }
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = SiteId> + use<> {
        (0..lock(&self.callsites).0.len() as u16).map(SiteId)
    }

    /// The slot is the id's low bits, so that a model's spans are neighbours, moved by a hash of the high bits, so
    /// that threads do not collide. The high bits are stored, so a match is exact.
    #[inline]
    fn span_slot(&self, span: &span::Id) -> (&AtomicU64, u64) {
        let high = span.into_u64() >> ID_BITS;
        let slot = span
            .into_u64()
            .wrapping_add((high % (1 << PLACE_BITS)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40);
        (&self.by_span[slot as usize % SLOTS], high)
    }

    #[inline]
    pub(crate) fn of_span(&self, span: &span::Id) -> Option<SiteId> {
        let (slot, high) = self.span_slot(span);
        let slot = slot.load(Relaxed);
        Some(SiteId::in_slot(slot)).filter(|site| slot >> ID_BITS == high && site.0 != 0)
    }

    /// Must be called for every new span, since ids are reused.
    #[inline]
    pub(crate) fn note_span(&self, span: &span::Id, metadata: &'static Metadata<'static>) -> SiteId {
        let site = self.find(metadata).unwrap_or_else(|_| self.insert(metadata));
        let (slot, high) = self.span_slot(span);
        slot.store(high << ID_BITS | u64::from(site.0), Relaxed);
        site
    }

    /// The callsite's id, or the empty slot for it.
    #[inline]
    fn find(&self, metadata: &'static Metadata<'static>) -> Result<SiteId, &AtomicU64> {
        let key = address_key(metadata);
        let mut index = (key.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize;
        loop {
            let slot = &self.by_address[index % SLOTS];
            match slot.load(Acquire) {
                0 => return Err(slot),
                found if found >> ID_BITS == key => return Ok(SiteId::in_slot(found)),
                _ => index += 1,
            }
        }
    }

    #[cold]
    fn insert(&self, metadata: &'static Metadata<'static>) -> SiteId {
        let (callsites, taken) = &mut *lock(&self.callsites);
        let slot = match self.find(metadata) {
            Ok(id) => return id,
            Err(slot) => slot,
        };
        let id = if !self.shows(metadata) {
            SiteId::HIDDEN
        } else if callsites.len() > MAX_SITES + usize::from(SiteId::OTHER.0) {
            SiteId::OTHER
        } else {
            let site = Site {
                name: text::bounded(metadata.name()),
                target: text::bounded(metadata.target()),
                file: metadata.file().map(text::bounded),
                line: metadata.line(),
            };
            if metadata.fields().iter().any(|field| self.settings.is_listed(field.name())) {
                self.field_allowances[callsites.len()].store(ALWAYS, Relaxed);
            }
            callsites.push(Callsite { metadata: Some(metadata), site: Arc::new(site) });
            SiteId(callsites.len() as u16 - 1)
        };
        // A callsite with an id of its own always gets a slot. Some slots stay empty, so that a search ends.
        if id.0 > SiteId::OTHER.0 || *taken < SLOTS / 4 {
            *taken += 1;
            slot.store(address_key(metadata) << ID_BITS | u64::from(id.0), Release);
        }
        id
    }
}

/// Without its alignment, an address fits beside an id.
#[inline]
fn address_key(metadata: &'static Metadata<'static>) -> u64 {
    let address = std::ptr::from_ref(metadata).addr() / align_of::<Metadata<'_>>();
    address as u64 & (u64::MAX >> ID_BITS)
}
