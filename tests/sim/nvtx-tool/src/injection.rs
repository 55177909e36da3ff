//! The tool's side of NVTX's injection interface.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::Write;
use std::sync::{Mutex, OnceLock};

/// What Nsight Systems answers to a push or pop that worked.
const NO_DEPTH: c_int = -1;

static TOOL: OnceLock<Mutex<Tool>> = OnceLock::new();

struct Tool {
    log: File,
    /// Open ranges by thread and domain.
    stacks: HashMap<(libc::pthread_t, usize), Vec<String>>,
    /// A domain, a registered name or a started range is its position here, plus one.
    handles: Vec<String>,
}

impl Tool {
    /// NUL ends a line, since it alone cannot be in one.
    fn log(&mut self, call: &str, domain: usize, text: &str) {
        let domain = self.text_of(domain).map(|name| format!("{name}:")).unwrap_or_default();
        self.log.write_all(format!("{call} {domain}{text}\0").as_bytes()).expect("a writable log");
    }

    fn text_of(&self, handle: usize) -> Option<String> {
        self.handles.get(handle.checked_sub(1)?).cloned()
    }

    fn keep(&mut self, call: &str, domain: usize, text: String) -> usize {
        self.log(call, domain, &text);
        self.handles.push(text);
        self.handles.len()
    }

    fn stack(&mut self, domain: usize) -> &mut Vec<String> {
        // SAFETY: the call has no conditions.
        self.stacks.entry((unsafe { libc::pthread_self() }, domain)).or_default()
    }

    fn push(&mut self, domain: usize, text: String) {
        self.log("push", domain, &text);
        self.stack(domain).push(text);
    }

    fn describe(&self, attributes: &Attributes) -> String {
        let name = match attributes.message_type {
            1 => text(attributes.message as *const c_char),
            3 => format!("[{}]", self.text_of(attributes.message).expect("a registered name")),
            other => panic!("message type {other}"),
        };
        let colour = match attributes.colour_type {
            1 => format!(" #{:08x}", attributes.colour),
            _ => String::new(),
        };
        let payload = match attributes.payload_type {
            0 => String::new(),
            1 => format!(" {}u64", attributes.payload),
            2 => format!(" {}i64", attributes.payload as i64),
            3 => format!(" {}f64", f64::from_bits(attributes.payload)),
            other => panic!("payload type {other}"),
        };
        format!("{name}{colour}{payload}")
    }
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category: u32,
    colour_type: i32,
    colour: u32,
    payload_type: i32,
    reserved: i32,
    payload: u64,
    message_type: i32,
    message: usize,
}

fn with<T>(call: impl FnOnce(&mut Tool) -> T) -> Option<T> {
    TOOL.get().map(|tool| call(&mut tool.lock().expect("a tool that has not panicked")))
}

fn text(text: *const c_char) -> String {
    // SAFETY: NVTX passes C strings that live for the call.
    unsafe { CStr::from_ptr(text) }.to_str().expect("UTF-8").into()
}

extern "C" fn mark(message: *const c_char) {
    with(|tool| tool.log("mark", 0, &text(message)));
}

extern "C" fn start(message: *const c_char) -> usize {
    with(|tool| tool.keep("start", 0, text(message))).unwrap_or(1)
}

extern "C" fn end(range: usize) {
    domain_end(0, range);
}

extern "C" fn push(message: *const c_char) -> c_int {
    with(|tool| tool.push(0, text(message)));
    NO_DEPTH
}

extern "C" fn pop() -> c_int {
    domain_pop(0)
}

extern "C" fn name_thread(_thread: u32, name: *const c_char) {
    with(|tool| tool.log("thread", 0, &text(name)));
}

extern "C" fn name_stream(stream: usize, name: *const c_char) {
    with(|tool| tool.log("stream", 0, &format!("{stream:#x} {}", text(name))));
}

extern "C" fn domain_create(name: *const c_char) -> usize {
    with(|tool| tool.keep("domain", 0, text(name))).unwrap_or(1)
}

extern "C" fn domain_register(domain: usize, name: *const c_char) -> usize {
    with(|tool| tool.keep("register", domain, text(name))).unwrap_or(1)
}

extern "C" fn domain_mark(domain: usize, attributes: &Attributes) {
    with(|tool| tool.log("mark", domain, &tool.describe(attributes)));
}

extern "C" fn domain_start(domain: usize, attributes: &Attributes) -> usize {
    with(|tool| tool.keep("start", domain, tool.describe(attributes))).unwrap_or(1)
}

extern "C" fn domain_end(domain: usize, range: usize) {
    with(|tool| tool.log("end", domain, &tool.text_of(range).unwrap_or("NOTHING".into())));
}

extern "C" fn domain_push(domain: usize, attributes: &Attributes) -> c_int {
    with(|tool| tool.push(domain, tool.describe(attributes)));
    NO_DEPTH
}

extern "C" fn domain_pop(domain: usize) -> c_int {
    with(|tool| {
        let closed = tool.stack(domain).pop().unwrap_or("NOTHING".into());
        tool.log("pop", domain, &closed);
    });
    NO_DEPTH
}

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: unsafe extern "C" fn(c_int, *mut *const *mut *const (), *mut c_uint) -> c_int,
}

/// The entry point that NVTX calls. Modules and slots are numbered in `nvtxTypes.h`.
#[unsafe(no_mangle)]
extern "C" fn InitializeInjectionNvtx2(export_table: extern "C" fn(u32) -> *const c_void) -> c_int {
    const CALLBACKS: u32 = 1;
    const CORE: c_int = 1;
    const CUDA: c_int = 2;
    const CORE2: c_int = 5;

    if let Some(path) = std::env::var_os(crate::LOG) {
        let log = File::options().append(true).open(path).expect("an existing log");
        TOOL.get_or_init(|| Mutex::new(Tool { log, stacks: HashMap::new(), handles: Vec::new() }));
    }
    // SAFETY: this id names a static table of that layout.
    let callbacks = unsafe { &*export_table(CALLBACKS).cast::<Callbacks>() };
    let hooks = [
        (CORE, 2, mark as *const ()),
        (CORE, 5, start as _),
        (CORE, 7, end as _),
        (CORE, 9, push as _),
        (CORE, 11, pop as _),
        (CORE, 14, name_thread as _),
        (CUDA, 5, name_stream as _),
        (CORE2, 1, domain_mark as _),
        (CORE2, 2, domain_start as _),
        (CORE2, 3, domain_end as _),
        (CORE2, 4, domain_push as _),
        (CORE2, 5, domain_pop as _),
        (CORE2, 10, domain_register as _),
        (CORE2, 12, domain_create as _),
    ];
    for (module, slot, hook) in hooks {
        let (mut table, mut size) = (std::ptr::null(), 0);
        // SAFETY: NVTX hands out pointers to its function pointers, and each hook has its slot's signature.
        unsafe {
            assert_ne!((callbacks.module_table)(module, &mut table, &mut size), 0);
            assert!(slot <= size as usize);
            **table.add(slot) = hook;
        }
    }
    1
}
