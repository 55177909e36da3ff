//! A domain, with its registered names, colours and payloads, and stream names.

use std::ffi::CString;
use std::fmt::{self, Display};
use std::sync::OnceLock;

use nvtx_sys::{
    ColorType, DomainHandle, EventAttributes, MessageType, MessageValue, PayloadType, PayloadValue,
    StringHandle,
};

use super::tool::{self, Payload, Text};
use crate::Stream;

/// Room for registered names. A name that finds none is sent as plain text.
const SLOTS: usize = 4096;
const PROBES: usize = 32;

pub(super) struct Domain {
    /// Never destroyed: ranges may outlive the layer.
    handle: DomainHandle,
    key: u64,
    /// A hash table that only grows, so that threads read it with no lock.
    names: Box<[OnceLock<(&'static str, StringHandle)>]>,
}

impl Domain {
    pub(super) fn new(name: &str) -> Self {
        Self {
            handle: nvtx_sys::domain_create_ascii(&c_string(&Text::format(name))),
            key: stable_hash(name),
            names: (0..SLOTS).map(|_| OnceLock::new()).collect(),
        }
    }

    pub(super) fn style(&self, name: &str, text: &Text, payload: Option<Payload>) -> DomainStyle {
        let hash = stable_hash(name);
        let registered = match text {
            Text::Name(name) => self.register(name, hash),
            Text::Formatted(_) => None,
        };
        DomainStyle { domain: self.handle, domain_key: self.key, colour: colour(hash), registered, payload }
    }

    fn register(&self, name: &'static str, hash: u64) -> Option<StringHandle> {
        let register = || nvtx_sys::domain_register_string_ascii(self.handle, &c_string(&Text::Name(name)));
        (0..PROBES)
            .map(|probe| &self.names[(hash as usize).wrapping_add(probe) % SLOTS])
            .map(|slot| slot.get_or_init(|| (name, register())))
            .find_map(|&(held, handle)| (held == name).then_some(handle))
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").field("handle", &self.handle).finish_non_exhaustive()
    }
}

/// How one range or mark looks in a domain.
#[derive(Clone, Copy, Debug)]
pub(super) struct DomainStyle {
    domain: DomainHandle,
    domain_key: u64,
    colour: u32,
    registered: Option<StringHandle>,
    payload: Option<Payload>,
}

impl DomainStyle {
    pub(super) fn domain_key(&self) -> u64 {
        self.domain_key
    }

    pub(super) fn push(&self, text: &Text) {
        self.send(text, nvtx_sys::domain_range_push_ex);
    }

    pub(super) fn pop(&self) {
        nvtx_sys::domain_range_pop(self.domain);
    }

    pub(super) fn mark(&self, text: &Text) {
        self.send(text, nvtx_sys::domain_mark_ex);
    }

    pub(super) fn start(&self, text: &Text) -> u64 {
        self.send(text, nvtx_sys::domain_range_start_ex)
    }

    pub(super) fn end(&self, id: u64) {
        nvtx_sys::domain_range_end(self.domain, id);
    }

    fn send<T>(&self, text: &Text, call: impl FnOnce(DomainHandle, &EventAttributes) -> T) -> T {
        let unregistered;
        let (message_type, message) = match self.registered {
            Some(name) => {
                (MessageType::NVTX_MESSAGE_TYPE_REGISTERED, MessageValue { registered: name.into() })
            }
            None => {
                unregistered = c_string(text);
                (MessageType::NVTX_MESSAGE_TYPE_ASCII, MessageValue { ascii: unregistered.as_ptr() })
            }
        };
        let (payload_type, payload) = match self.payload {
            None => (PayloadType::NVTX_PAYLOAD_UNKNOWN, PayloadValue { ullValue: 0 }),
            Some(Payload::Unsigned(n)) => {
                (PayloadType::NVTX_PAYLOAD_TYPE_UNSIGNED_INT64, PayloadValue { ullValue: n })
            }
            Some(Payload::Signed(n)) => (PayloadType::NVTX_PAYLOAD_TYPE_INT64, PayloadValue { llValue: n }),
            Some(Payload::Float(n)) => (PayloadType::NVTX_PAYLOAD_TYPE_DOUBLE, PayloadValue { dValue: n }),
        };
        let attributes = EventAttributes {
            version: nvtx_sys::NVTX_VERSION as u16,
            size: nvtx_sys::NVTX_EVENT_ATTRIBUTES_SIZE as u16,
            category: 0,
            colorType: ColorType::NVTX_COLOR_ARGB.into(),
            color: self.colour,
            payloadType: payload_type.into(),
            reserved0: 0,
            payload,
            messageType: message_type.into(),
            message,
        };
        call(self.domain, &attributes)
    }
}

impl Stream {
    /// Names this stream's row in an NVTX tool. With no tool attached it does nothing.
    pub fn set_nvtx_name(&self, name: impl Display) {
        if tool::is_attached() {
            // SAFETY: `self` is a live stream.
            unsafe { nvtx_sys::name_custream_ascii(self.as_raw().cast(), &c_string(&Text::format(name))) }
        }
    }
}

fn c_string(text: &Text) -> CString {
    CString::new(text.as_str()).unwrap_or_default()
}

/// FNV-1a, which unlike the standard hasher is the same in every run and release.
fn stable_hash(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Opaque ARGB with every channel in 0x60..0xe0, light enough to read a name on.
fn colour(hash: u64) -> u32 {
    // Mixed, so that names a letter apart get colours far apart.
    let mixed = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    0xff60_6060 + (mixed as u32 & 0x007f_7f7f)
}
