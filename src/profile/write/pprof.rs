//! Writes a call tree as pprof's `Profile` message, in which each span is a function.
//!
//! The format needs only two of protobuf's wire types, which is too little to bring a code generator into `serve` for.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;

use crate::profile::summed::SummedTree;

// The numbers of the fields of `Profile`, from profile.proto.
const SAMPLE_TYPE: u64 = 1;
const SAMPLE: u64 = 2;
const MAPPING: u64 = 3;
const LOCATION: u64 = 4;
const FUNCTION: u64 = 5;
const STRING_TABLE: u64 = 6;
const TIME_NANOS: u64 = 9;
const DURATION_NANOS: u64 = 10;
const PERIOD_TYPE: u64 = 11;
const PERIOD: u64 = 12;
const DEFAULT_SAMPLE_TYPE: u64 = 14;

/// A tree, with what pprof has to know of it.
pub(crate) struct Pprof<'a> {
    pub(crate) tree: &'a SummedTree,
    /// The name of the kind of time in the nodes' `self_ns`, such as `gpu`. Kernel time follows, if there is any.
    pub(crate) time_name: &'static str,
    pub(crate) start: SystemTime,
    pub(crate) duration: Duration,
}

impl Pprof<'_> {
    pub(crate) fn write_gzipped(&self, out: impl Write) -> io::Result<()> {
        let mut encoder = GzEncoder::new(out, Compression::fast());
        encoder.write_all(&self.encode())?;
        encoder.try_finish()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let (mut profile, mut strings) = (ProtoMessage::default(), PprofStrings::new());
        let has_kernels = self.tree.nodes.iter().any(|node| node.kernel_ns > 0);
        let time_names = [self.time_name, "kernel"];
        let value_count = 1 + usize::from(has_kernels);
        let (time_name, unit) = (strings.id(self.time_name), strings.id("nanoseconds"));
        for name in &time_names[..value_count] {
            profile.message(SAMPLE_TYPE, &ProtoMessage::of(&[(1, strings.id(name)), (2, unit)]));
        }

        let stack_of = self.tree.stacks();
        let mut is_used = vec![false; self.tree.paths.len()];
        for node in self.tree.nodes.iter().filter(|node| node.self_ns > 0 || node.kernel_ns > 0) {
            let stack = stack_of(node.path);
            stack.iter().for_each(|&path| is_used[path] = true);
            // A sample has its locations from the innermost, its values, and labels with a key and a text.
            let mut sample = ProtoMessage::default();
            sample.numbers(1, stack.iter().rev().map(|&path| id_at(path)));
            sample.numbers(2, [node.self_ns, node.kernel_ns].into_iter().take(value_count).map(int64));
            for (key, value) in node.labels.iter().filter(|(_, value)| !value.is_empty()) {
                sample.message(3, &ProtoMessage::of(&[(1, strings.id(key)), (2, strings.id(value))]));
            }
            profile.message(SAMPLE, &sample);
        }

        // The one mapping says that it has functions, files and lines, so that no tool looks for a binary.
        profile.message(MAPPING, &ProtoMessage::of(&[(1, 1), (7, 1), (8, 1), (9, 1)]));
        for (index, path) in self.tree.paths.iter().enumerate().filter(|&(index, _)| is_used[index]) {
            let (id, line) = (id_at(index), u64::from(path.line.unwrap_or(0)));
            let (name, file) = (strings.id(&path.name), strings.id(path.file.as_deref().unwrap_or("")));
            // With no system name, pprof leaves the name as it is, and does not take it for one of C++.
            profile.message(FUNCTION, &ProtoMessage::of(&[(1, id), (2, name), (4, file), (5, line)]));
            let mut location = ProtoMessage::of(&[(1, id), (2, 1)]);
            location.message(4, &ProtoMessage::of(&[(1, id), (2, line)]));
            profile.message(LOCATION, &location);
        }

        for text in strings.texts {
            profile.bytes(STRING_TABLE, text.as_bytes());
        }
        let since_epoch = self.start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        profile.number(TIME_NANOS, int64(since_epoch.as_nanos()));
        profile.number(DURATION_NANOS, int64(self.duration.as_nanos()));
        profile.message(PERIOD_TYPE, &ProtoMessage::of(&[(1, time_name), (2, unit)]));
        profile.number(PERIOD, 1);
        profile.number(DEFAULT_SAMPLE_TYPE, time_name);
        profile.0
    }
}

/// Ids count from 1.
fn id_at(index: usize) -> u64 {
    index as u64 + 1
}

/// The format's numbers are signed, so a larger one would read as negative.
fn int64(number: impl Into<u128>) -> u64 {
    number.into().min(i64::MAX as u128) as u64
}

struct PprofStrings<'a> {
    texts: Vec<&'a str>,
    ids: HashMap<&'a str, u64>,
}

impl<'a> PprofStrings<'a> {
    /// The first string must be the empty one.
    fn new() -> Self {
        Self { texts: vec![""], ids: [("", 0)].into_iter().collect() }
    }

    fn id(&mut self, text: &'a str) -> u64 {
        *self.ids.entry(text).or_insert_with(|| {
            self.texts.push(text);
            self.texts.len() as u64 - 1
        })
    }
}

#[derive(Default)]
struct ProtoMessage(Vec<u8>);

impl ProtoMessage {
    /// From pairs of a field and its number.
    fn of(fields: &[(u64, u64)]) -> Self {
        let mut message = Self::default();
        fields.iter().for_each(|&(field, number)| message.number(field, number));
        message
    }

    fn number(&mut self, field: u64, number: u64) {
        self.varint(field << 3);
        self.varint(number);
    }

    fn numbers(&mut self, field: u64, numbers: impl Iterator<Item = u64>) {
        let mut packed = Self::default();
        numbers.for_each(|number| packed.varint(number));
        self.message(field, &packed);
    }

    fn message(&mut self, field: u64, message: &Self) {
        self.bytes(field, &message.0);
    }

    fn bytes(&mut self, field: u64, bytes: &[u8]) {
        self.varint((field << 3) | 2);
        self.varint(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    fn varint(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.0.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.0.push(number as u8);
    }
}
