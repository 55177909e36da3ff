//! One HTTP/1.1 exchange on a connection. The request has a size and a deadline, and so has sending the answer.
//!
//! httparse reads the request. The deadlines are kept here, since a socket's own timeout starts again at each byte.

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant, SystemTime};

const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const TIME_TO_ASK: Duration = Duration::from_secs(2);
/// Enough for the largest profile over a slow link.
const TIME_TO_RECEIVE: Duration = Duration::from_secs(300);
const TIME_WITHOUT_PROGRESS: Duration = Duration::from_secs(10);
const TIME_TO_CLOSE: Duration = Duration::from_millis(200);
const CHUNK_BYTES: usize = 64 << 10;

pub(super) const TEXT: &str = "text/plain; charset=utf-8";

pub(super) struct HttpRequest<'a> {
    pub(super) method: String,
    pub(super) path: String,
    pub(super) query: String,
    /// The host in the target, if that is a whole URL. It counts in place of the `Host` header.
    authority: Option<String>,
    headers: Vec<(String, String)>,
    /// HTTP/1.0 has no chunks, and needs no `Host`.
    is_http_1_1: bool,
    socket: &'a TcpStream,
}

type Body<'a> = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + 'a>;

pub(super) struct Response<'a> {
    status: &'static str,
    content_type: &'static str,
    allow: Option<&'static str>,
    body: Body<'a>,
}

impl<'a> HttpRequest<'a> {
    /// The error is the refusal to send.
    pub(super) fn read(socket: &'a TcpStream) -> Result<Self, Response<'static>> {
        let mut bytes = vec![0; MAX_REQUEST_BYTES];
        Self::read_into(&mut bytes, socket).map_err(|refusal| {
            let is_head = bytes.trim_ascii_start().starts_with(b"HEAD ");
            if is_head { Response { body: Box::new(|_| Ok(())), ..refusal } } else { refusal }
        })
    }

    fn read_into(bytes: &mut [u8], socket: &'a TcpStream) -> Result<Self, Response<'static>> {
        let (mut source, mut filled) = (Timed::new(socket, TIME_TO_ASK), 0);
        let too_large = || {
            let limits = format!("a request may have {MAX_REQUEST_BYTES} bytes and {MAX_HEADERS} headers");
            Response::refusal("431 Request Header Fields Too Large", limits)
        };
        while filled < bytes.len() {
            match source.read(&mut bytes[filled..]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Ok(0) | Err(_) => {
                    let rule = format!("send the whole request within {TIME_TO_ASK:?}");
                    return Err(Response::refusal("408 Request Timeout", rule));
                }
                Ok(count) => filled += count,
            }
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut parsed = httparse::Request::new(&mut headers);
            match parsed.parse(&bytes[..filled]) {
                Ok(httparse::Status::Complete(_)) => return Ok(Self::new(&parsed, socket)),
                Ok(httparse::Status::Partial) => {}
                Err(httparse::Error::TooManyHeaders) => return Err(too_large()),
                Err(error) => {
                    return Err(Response::bad_request(format!("this is not plain HTTP/1.1: {error}")));
                }
            }
        }
        if bytes.trim_ascii_start().contains(&b'\n') {
            return Err(too_large());
        }
        Err(Response::refusal("414 URI Too Long", format!("a request may have {MAX_REQUEST_BYTES} bytes")))
    }

    fn new(parsed: &httparse::Request<'_, '_>, socket: &'a TcpStream) -> Self {
        let target = parsed.path.unwrap_or_default();
        let (mut path, query) = target.split_once('?').unwrap_or((target, ""));
        let mut authority = None;
        if let Some((_, rest)) = path.split_once("://").filter(|(it, _)| it.eq_ignore_ascii_case("http")) {
            let (host, local) = rest.find('/').map_or((rest, "/"), |at| rest.split_at(at));
            (authority, path) = (Some(host.to_owned()), local);
        }
        let headers = parsed.headers.iter();
        Self {
            method: parsed.method.unwrap_or_default().to_owned(),
            path: path.to_owned(),
            query: query.to_owned(),
            authority,
            headers: headers
                .map(|it| (it.name.to_owned(), String::from_utf8_lossy(it.value).into()))
                .collect(),
            is_http_1_1: parsed.version == Some(1),
            socket,
        }
    }

    /// The value of each header with this name.
    pub(super) fn headers(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.headers.iter().filter(move |(key, _)| key.eq_ignore_ascii_case(name));
        named.map(|(_, value)| value.as_str())
    }

    pub(super) fn host(&self) -> Option<&str> {
        self.authority.as_deref().or(self.headers("host").next())
    }

    /// Refuses a request that HTTP does not allow, or that has a body, which no route takes.
    pub(super) fn check(&self) -> Result<(), Response<'static>> {
        let hosts = self.headers("host").count();
        let is_in_host = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+,;=%:[]".contains(&byte);
        let is_valid = self.headers("host").all(|host| host.bytes().all(is_in_host));
        if hosts > 1 || (hosts == 0 && self.is_http_1_1) || !is_valid {
            return Err(Response::bad_request("send one Host header, with a name or an address"));
        }
        let no_body = "send no body: options go in the URL, as in /profile?seconds=2";
        if let Some(last) = self.headers("transfer-encoding").flat_map(|codings| codings.split(',')).last() {
            let is_chunked = last.trim().eq_ignore_ascii_case("chunked");
            return Err(Response::refusal(
                if is_chunked { "411 Length Required" } else { "400 Bad Request" },
                no_body,
            ));
        }
        let mut digits = None;
        for length in self.headers("content-length") {
            let own = length.trim_start_matches('0');
            if length.is_empty()
                || !own.bytes().all(|byte| byte.is_ascii_digit())
                || *digits.get_or_insert(own) != own
            {
                return Err(Response::bad_request("Content-Length must be one whole number"));
            }
        }
        if digits.is_some_and(|digits| !digits.is_empty()) {
            return Err(Response::refusal("413 Content Too Large", no_body));
        }
        Ok(())
    }

    /// Waits for up to `time`, and says whether the client has hung up. Shutting only its write side looks the same.
    pub(super) fn is_abandoned_within(&self, time: Duration) -> bool {
        match Timed::new(self.socket, time).read(&mut [0; 1024]) {
            Ok(count) => count == 0,
            Err(error) => {
                !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
            }
        }
    }
}

impl<'a> Response<'a> {
    /// The body goes to the socket as it is written, so that many clients do not mean many copies of it.
    pub(super) fn ok(
        content_type: &'static str,
        body: impl FnOnce(&mut dyn Write) -> io::Result<()> + 'a,
    ) -> Self {
        Self { status: "200 OK", content_type, allow: None, body: Box::new(body) }
    }

    pub(super) fn refusal(status: &'static str, reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self { status, ..Self::ok(TEXT, move |out| writeln!(out, "{reason}")) }
    }

    pub(super) fn bad_request(reason: impl Into<String>) -> Self {
        Self::refusal("400 Bad Request", reason)
    }

    pub(super) fn wrong_method(allowed: &'static str) -> Self {
        Self { allow: Some(allowed), ..Self::refusal("405 Method Not Allowed", format!("use {allowed}")) }
    }

    /// `request` is `None` if none could be read.
    pub(super) fn send(self, socket: &TcpStream, request: Option<&HttpRequest<'_>>) -> io::Result<()> {
        let in_chunks = request.is_some_and(|request| request.is_http_1_1);
        let mut head = format!("HTTP/1.1 {}\r\nContent-Type: {}\r\n", self.status, self.content_type);
        head += &format!("Date: {}\r\n", httpdate::fmt_http_date(SystemTime::now()));
        head += "Server: tracing-cuda\r\nConnection: close\r\nCache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n";
        head += "Cross-Origin-Resource-Policy: same-origin\r\n";
        head.extend(self.allow.map(|methods| format!("Allow: {methods}\r\n")));
        head += if in_chunks { "Transfer-Encoding: chunked\r\n\r\n" } else { "\r\n" };

        let mut out = Timed::new(socket, TIME_TO_RECEIVE);
        out.write_all(head.as_bytes())?;
        if request.is_some_and(|request| request.method == "HEAD") {
            return Ok(());
        }
        if in_chunks {
            write_buffered(self.body, &mut Chunks(&mut out))?;
            // A client that misses this last chunk knows that the body was cut short.
            out.write_all(b"0\r\n\r\n")
        } else {
            write_buffered(self.body, &mut out)
        }
    }
}

fn write_buffered(body: Body<'_>, out: &mut dyn Write) -> io::Result<()> {
    let mut buffered = BufWriter::with_capacity(CHUNK_BYTES, out);
    body(&mut buffered)?;
    buffered.flush()
}

/// Closing a socket that has unread bytes resets it, which can discard the answer. So this reads them first.
pub(super) fn close(socket: &TcpStream) -> io::Result<()> {
    socket.shutdown(Shutdown::Write)?;
    io::copy(&mut Timed::new(socket, TIME_TO_CLOSE), &mut io::sink()).map(drop)
}

/// A socket whose reads and writes share one deadline.
struct Timed<'a> {
    socket: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    fn new(socket: &'a TcpStream, time: Duration) -> Self {
        Self { socket, deadline: Instant::now() + time }
    }

    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() { Err(ErrorKind::TimedOut.into()) } else { Ok(left.min(TIME_WITHOUT_PROGRESS)) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.socket.set_read_timeout(Some(self.time_left()?))?;
        self.socket.read(bytes)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.set_write_timeout(Some(self.time_left()?))?;
        self.socket.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends each write as one chunk.
struct Chunks<W>(W);

impl<W: Write> Write for Chunks<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !bytes.is_empty() {
            self.0.write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
