//! The HTTP client.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use reqwest::blocking::Client;
use reqwest::dns::{Name, Resolve, Resolving};

use super::config::Config;
use crate::setup::variables::refuse;
use crate::{Error, ErrorKind, Result};

/// Always the blocking client: another crate's features could make the exporter's default an async one, which
/// panics on the reader's thread.
pub(super) fn build(config: &Config) -> Result<Client> {
    let endpoint = &config.endpoint;
    let build = || {
        if endpoint.url.scheme() == "https" && !has_tls() {
            let allowed = "an http endpoint, such as a local collector, or build with TLS: \
                           `cargo add reqwest@0.13 --no-default-features --features rustls`";
            return Err(refuse(&endpoint.variable, endpoint, allowed));
        }
        let client = Client::builder().timeout(config.timeout).build();
        client.map_err(|error| Error::io("cannot make an HTTP client", std::io::Error::other(error)))
    };
    // A blocking client may not be built on a thread of an async runtime.
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, build);
        let built = thread.map_err(|error| Error::io("cannot start a thread", error))?.join();
        built.unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, "making an HTTP client panicked")))
    })
}

/// The program chooses the TLS library, through reqwest's features, and reqwest cannot be asked whether it has one.
/// But without one it refuses an https URL before it looks the host up. Nothing reaches the network either way.
fn has_tls() -> bool {
    let resolver = Arc::new(NoHosts::default());
    let client = Client::builder().no_proxy().dns_resolver(Arc::clone(&resolver)).build();
    let _refused = client.and_then(|client| client.head("https://tls.invalid").send());
    resolver.was_asked.load(SeqCst)
}

#[derive(Default)]
struct NoHosts {
    was_asked: AtomicBool,
}

impl Resolve for NoHosts {
    fn resolve(&self, _: Name) -> Resolving {
        self.was_asked.store(true, SeqCst);
        Box::pin(async { Err("no hosts".into()) })
    }
}
