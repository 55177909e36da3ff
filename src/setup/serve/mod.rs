//! The HTTP endpoints. They run on threads of their own, which no launching thread ever waits for.

pub(super) mod address;
mod clients;
mod http;
mod query;
mod routes;

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::clients::Clients;
use self::routes::Routes;
use crate::profile::Process;
use crate::{Builder, Error, Handle, Result, text};

const THREAD_NAME: &str = "tracing-cuda-http";
/// After a failure such as running out of file descriptors, which trying again at once would only repeat.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Options {
    address: Option<String>,
    exposes_profiles: bool,
}

impl Builder {
    /// Serves `GET /metrics`, `/status` and `/flight`, and `POST /profile`, for as long as the layer lives.
    ///
    /// `address` is `PORT`, which is on loopback, or `HOST:PORT`. With `+rank` after it, the process's rank is added
    /// to the port. Port 0 takes any free one. `TRACING_CUDA_LISTEN` overrides it.
    ///
    /// This turns on [`prometheus`](Self::prometheus), and a [flight recorder](Self::flight_recorder) of the last 16
    /// steps and the 16 slowest unless you set another. If the address cannot be used,
    /// [`build_from_env`](Self::build_from_env) returns the error; [`build`](Self::build) prints it and goes on.
    ///
    /// ```
    /// let (layer, gpu) = tracing_cuda::builder().listen("0").build();
    /// assert!(gpu.listen_address().unwrap().ip().is_loopback());
    /// ```
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.exports.serve.address = Some(address.into());
        self.settings.flight_recorder.get_or_insert((16, 16));
        self.prometheus()
    }

    /// Whether an address other than loopback serves more than `/metrics`. There is no authentication: whoever can
    /// connect can then slow the program with a recording, and read the values of all span fields.
    pub fn expose_profiles(mut self, expose: bool) -> Self {
        self.exports.serve.exposes_profiles = expose;
        self
    }
}

impl Handle {
    /// Where the [endpoints](Builder::listen) are served, if they are.
    pub fn listen_address(&self) -> Option<SocketAddr> {
        Some(self.exports().server.get()?.as_ref().ok()?.address)
    }
}

impl Options {
    /// Does nothing if there is no address.
    pub(super) fn start(self, handle: &Handle) -> Result<()> {
        let Some(address) = &self.address else { return Ok(()) };
        let (outcome, result) = match Server::start(address, &self, handle) {
            Ok(server) => (Ok(server), Ok(())),
            Err(error) => (Err(error.to_string()), Err(error)),
        };
        handle.exports().server.get_or_init(|| outcome);
        result
    }
}

/// Stops listening when it is dropped.
pub(super) struct Server {
    address: SocketAddr,
    serves_profiles: bool,
    is_stopped: Arc<AtomicBool>,
}

impl Server {
    fn start(address: &str, options: &Options, handle: &Handle) -> Result<Self> {
        let wanted = address::parse(address, Process::current().rank()).ok_or_else(|| {
            let message = format!("cannot listen on {:?}: use {}", text::bounded(address), address::ALLOWED);
            Error::invalid_input(message)
        })?;
        let listener = TcpListener::bind(wanted).map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::AddrInUse => format!(" (if ranks share this setting, use {}+rank)", wanted.port()),
                _ => String::new(),
            };
            Error::io(format!("cannot listen on {wanted}{advice}"), error)
        })?;
        let address = listener.local_addr().map_err(|error| Error::io("cannot read the port", error))?;
        let serves_profiles = options.exposes_profiles || address.ip().to_canonical().is_loopback();
        let routes = Arc::new(Routes::new(handle, serves_profiles));
        let is_stopped = Arc::new(AtomicBool::new(false));

        let stop = Arc::clone(&is_stopped);
        let accept = move || {
            let mut clients = Clients::default();
            for socket in listener.incoming().take_while(|_| !stop.load(SeqCst)) {
                match socket {
                    // An error here ends only that client's connection.
                    Ok(socket) => drop(clients.admit(socket, &routes)),
                    Err(_) => std::thread::sleep(PAUSE),
                }
            }
        };
        let thread = std::thread::Builder::new().name(THREAD_NAME.into()).spawn(accept);
        thread.map_err(|error| Error::io("cannot start a thread for the endpoints", error))?;
        Ok(Self { address, serves_profiles, is_stopped })
    }

    /// For the status.
    pub(super) fn describe(&self) -> String {
        format!("http://{}{}", self.address, if self.serves_profiles { "" } else { ", /metrics only" })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        // The thread sees the flag when `accept` returns. If this connection fails, the next client wakes it.
        drop(TcpStream::connect_timeout(&self.address, PAUSE));
    }
}
