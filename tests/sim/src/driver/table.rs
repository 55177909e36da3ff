//! Objects by handle. A handle is a number, never a pointer, so a bad one is an error and not a crash.

use std::ops::{Index, IndexMut};

/// From the top: 16 bits of session, 20 of generation, 24 of slot and 4 of [`Kind`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub u64);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn session(self) -> u16 {
        (self.0 >> 48) as u16
    }

    fn slot(self) -> usize {
        (self.0 >> 4) as usize & 0xff_ffff
    }

    fn next_generation(self) -> Self {
        const GENERATION: u64 = 0xf_ffff << 28;
        Self(self.0 & !GENERATION | self.0.wrapping_add(1 << 28) & GENERATION)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Context,
    Stream,
    Event,
    Module,
    Function,
    Graph,
    Gate,
    Thread,
    Pool,
}

pub struct Table<T> {
    kind: Kind,
    session: u16,
    slots: Vec<(Handle, Option<T>)>,
    free: Vec<usize>,
}

impl<T> Table<T> {
    pub fn new(kind: Kind, session: u16) -> Self {
        Self { kind, session, slots: Vec::new(), free: Vec::new() }
    }

    pub fn insert(&mut self, value: T) -> Handle {
        let Some(slot) = self.free.pop() else {
            let slot = self.slots.len() as u64;
            let handle = Handle(u64::from(self.session) << 48 | slot << 4 | self.kind as u64);
            self.slots.push((handle, Some(value)));
            return handle;
        };
        let (handle, place) = &mut self.slots[slot];
        // Stream handles come back at once, as the real ones do. Others change, so that misuse shows.
        if self.kind != Kind::Stream {
            *handle = handle.next_generation();
        }
        *place = Some(value);
        *handle
    }

    pub fn is_from_earlier_session(&self, handle: Handle) -> bool {
        (1..self.session).contains(&handle.session())
    }

    pub fn get(&self, handle: Handle) -> Option<&T> {
        self.slots.get(handle.slot()).filter(|slot| slot.0 == handle)?.1.as_ref()
    }

    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.slots.get_mut(handle.slot()).filter(|slot| slot.0 == handle)?.1.as_mut()
    }

    pub fn remove(&mut self, handle: Handle) -> Option<T> {
        self.get(handle)?;
        self.free.push(handle.slot());
        self.slots[handle.slot()].1.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        self.slots.iter().filter_map(|(handle, value)| Some((*handle, value.as_ref()?)))
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.iter().map(|(_, value)| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|(_, value)| value.as_mut())
    }
}

impl<T> Index<Handle> for Table<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        self.get(handle).expect("the handle was checked")
    }
}

impl<T> IndexMut<Handle> for Table<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        self.get_mut(handle).expect("the handle was checked")
    }
}
