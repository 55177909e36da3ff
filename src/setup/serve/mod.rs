//! The HTTP endpoints. They run on threads of their own, which no launching thread ever waits for.

pub(super) mod address;
mod clients;
mod http;
mod query;
mod routes;
mod slow;
mod tree;

use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use self::clients::{Clients, THREAD_NAME};
use self::routes::Routes;
use crate::handle::Listening;
use crate::profile::Process;
use crate::{Error, Handle, Result, text};

/// After a failure such as running out of file descriptors, which trying again at once would only repeat.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct ServeOptions {
    pub(crate) address: Option<String>,
    pub(crate) exposes_profiles: bool,
}

impl ServeOptions {
    /// Does nothing if there is no address.
    pub(crate) fn start(self, handle: &Handle) -> Result<()> {
        let Some(address) = &self.address else { return Ok(()) };
        let (outcome, result) = match self.listen(address, handle) {
            Ok(server) => (Ok(server), Ok(())),
            Err(error) => (Err(error.to_string()), Err(error)),
        };
        handle.exports().server.get_or_init(|| outcome);
        result
    }

    fn listen(&self, address: &str, handle: &Handle) -> Result<Listening> {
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
        let serves_profiles = self.exposes_profiles || address.ip().to_canonical().is_loopback();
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
        Ok(Listening { address, serves_profiles, is_stopped })
    }
}
