//! The layer's hold on the thread that accepts connections.

use std::fmt;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

const WAKE_TIMEOUT: Duration = Duration::from_millis(100);

/// The endpoints are served until this is dropped.
pub(crate) struct Listening {
    pub(crate) address: SocketAddr,
    pub(crate) serves_profiles: bool,
    pub(crate) is_stopped: Arc<AtomicBool>,
}

impl fmt::Display for Listening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}{}", self.address, if self.serves_profiles { "" } else { ", /metrics only" })
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        // The thread sees the flag when `accept` returns. If this connection fails, the next client wakes it.
        drop(TcpStream::connect_timeout(&self.address, WAKE_TIMEOUT));
    }
}
