//! Reads where to listen. An address with no host is on loopback, so that nothing is exposed by accident.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

/// Completes "use ...".
pub(in crate::setup) const ALLOWED: &str =
    "PORT or HOST:PORT, such as 9400 or 0.0.0.0:9400, with +rank after it for a port for each rank";

/// `None` if `text` is no address, its host is unknown, or the rank takes its port past the last.
pub(in crate::setup) fn parse(text: &str, rank: Option<u32>) -> Option<SocketAddr> {
    let (address, offset) = match text.split_once('+') {
        Some((address, word)) if word.trim().eq_ignore_ascii_case("rank") => (address, rank.unwrap_or(0)),
        Some(_) => return None,
        None => (text, 0),
    };
    let address = address.trim();
    let mut address = match address.strip_prefix(':').unwrap_or(address).parse::<u16>() {
        Ok(port) => (Ipv4Addr::LOCALHOST, port).into(),
        // Clients that are given a name try IPv4 too, while those given 127.0.0.1 try nothing else.
        Err(_) => address.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)?,
    };
    if address.port() != 0 {
        address.set_port(address.port().checked_add(offset.try_into().ok()?)?);
    }
    Some(address)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_port_alone_is_on_loopback_and_a_rank_is_added_on_request() {
        let cases = [
            ("9400", Some(3), "127.0.0.1:9400"),
            (":9400", None, "127.0.0.1:9400"),
            ("localhost:9400", None, "127.0.0.1:9400"),
            ("[::1]:9400", None, "[::1]:9400"),
            ("9400+rank", None, "127.0.0.1:9400"),
            ("0.0.0.0:9400 + RANK", Some(3), "0.0.0.0:9403"),
            ("0+rank", Some(3), "127.0.0.1:0"),
        ];
        for (text, rank, address) in cases {
            assert_eq!(parse(text, rank), address.parse().ok(), "{text}");
        }
        for text in ["", "65536", "65535+rank", "9400+1", "127.0.0.1", "-1"] {
            assert_eq!(parse(text, Some(1)), None, "{text}");
        }
    }
}
