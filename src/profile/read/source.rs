//! The bytes of a trace file, unpacked. They end with an error at the limit on size, so no file fills the memory.

use std::io::{self, Chain, Cursor, Read, Take};

use flate2::read::MultiGzDecoder;

/// The largest traces in use have several gigabytes, and reading one takes a third to two thirds of its size.
const DEFAULT_MAX_BYTES: u64 = 16 << 30;
/// Real traces unpack to 10 to 30 times their size. Only text that repeats itself gets past this.
const MAX_RATIO: u64 = 200;
/// Up to here the ratio does not matter.
const SMALL_BYTES: u64 = 16 << 20;

type Rewound<'a> = Chain<Cursor<Vec<u8>>, Box<dyn Read + 'a>>;

enum Bytes<'a> {
    Plain(Rewound<'a>),
    /// The `Take` counts the packed bytes.
    Gzip(Box<MultiGzDecoder<Take<Rewound<'a>>>>),
}

pub(super) struct UnpackedBytes<'a> {
    bytes: Bytes<'a>,
    unpacked: u64,
    /// The caller's limit, which replaces both default ones.
    max_bytes: Option<u64>,
}

impl<'a> UnpackedBytes<'a> {
    pub(super) fn new(mut file: Box<dyn Read + 'a>, max_bytes: Option<u64>) -> io::Result<Self> {
        let mut magic = Vec::new();
        file.by_ref().take(2).read_to_end(&mut magic)?;
        let gzip = magic == [0x1f, 0x8b];
        let file = Cursor::new(magic).chain(file);
        let bytes = match gzip {
            true => Bytes::Gzip(Box::new(MultiGzDecoder::new(file.take(u64::MAX)))),
            false => Bytes::Plain(file),
        };
        Ok(Self { bytes, unpacked: 0, max_bytes })
    }

    pub(super) fn is_gzip(&self) -> bool {
        matches!(self.bytes, Bytes::Gzip(_))
    }

    fn check_ratio(&self) -> io::Result<()> {
        let (Bytes::Gzip(decoder), None) = (&self.bytes, self.max_bytes) else { return Ok(()) };
        let packed = u64::MAX - decoder.get_ref().limit();
        if self.unpacked > SMALL_BYTES.max(packed * MAX_RATIO) {
            return Err(too_large(&format!("{MAX_RATIO} times its packed size")));
        }
        Ok(())
    }
}

impl Read for UnpackedBytes<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = match &mut self.bytes {
            Bytes::Plain(file) => file.read(buffer)?,
            Bytes::Gzip(decoder) => decoder.read(buffer)?,
        };
        self.unpacked += read as u64;
        check_size(self.unpacked, self.max_bytes)?;
        self.check_ratio()?;
        Ok(read)
    }
}

pub(super) fn check_size(bytes: u64, max_bytes: Option<u64>) -> io::Result<()> {
    match max_bytes {
        Some(max_bytes) if bytes > max_bytes => Err(too_large(&format!("{max_bytes} bytes"))),
        None if bytes > DEFAULT_MAX_BYTES => Err(too_large(&format!("{} GiB", DEFAULT_MAX_BYTES >> 30))),
        _ => Ok(()),
    }
}

fn too_large(limit: &str) -> io::Error {
    let message =
        format!("its unpacked size is over the limit of {limit}; --max-size or Reader::max_size raises that");
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

/// Adds to a list that grows with the file. Without room for it, this is an error where `push` would abort.
pub(super) fn push<T>(list: &mut Vec<T>, item: T) -> Result<(), String> {
    list.try_reserve(1).map_err(|_| "there is not enough memory for this many events".to_owned())?;
    list.push(item);
    Ok(())
}
