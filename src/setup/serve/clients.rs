//! A thread for each client, up to a limit. A new client takes the place of one that keeps the server waiting, so
//! silent or slow clients cannot lock the others out.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use super::http::{self, HttpRequest, Response};
use super::routes::Routes;
use crate::shared::lock;

pub(super) const THREAD_NAME: &str = "tracing-cuda-http";
const MAX_CLIENTS: usize = 32;

/// In the order in which clients lose their place.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ConnectionPhase {
    /// It has been sent all of its answer, or has lost its place.
    Done,
    Asking,
    Receiving,
    /// It waits for the server, and keeps its place.
    Waiting,
}

struct Connection {
    socket: TcpStream,
    phase: Mutex<ConnectionPhase>,
}

struct Client {
    connection: Arc<Connection>,
    thread: JoinHandle<io::Result<()>>,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Clients(Vec<Client>);

impl Clients {
    pub(super) fn admit(&mut self, socket: TcpStream, routes: &Arc<Routes>) -> io::Result<()> {
        self.0.retain(|client| !client.thread.is_finished());
        if self.0.len() >= MAX_CLIENTS && !self.make_room() {
            return too_many().send(&socket, None);
        }
        socket.set_nodelay(true)?;
        let connection = Arc::new(Connection { socket, phase: Mutex::new(ConnectionPhase::Asking) });
        let (own, routes) = (Arc::clone(&connection), Arc::clone(routes));
        let thread = std::thread::Builder::new().name(THREAD_NAME.into()).spawn(move || {
            let served = own.serve(&routes);
            // The list holds the socket open until the next client comes.
            own.socket.shutdown(Shutdown::Both).and(served)
        })?;
        self.0.push(Client { connection, thread });
        Ok(())
    }

    fn make_room(&mut self) -> bool {
        let first = (0..self.0.len()).min_by_key(|&index| *lock(&self.0[index].connection.phase));
        let Some(index) = first.filter(|&index| self.0[index].connection.dismiss()) else { return false };
        // With its socket shut, the thread ends at once. Its client's errors concern nobody else.
        drop(self.0.remove(index).thread.join());
        true
    }
}

impl Connection {
    fn serve(&self, routes: &Routes) -> io::Result<()> {
        match HttpRequest::read(&self.socket) {
            Ok(request) => {
                self.advance(ConnectionPhase::Waiting)?;
                let response = routes.answer(&request);
                self.advance(ConnectionPhase::Receiving)?;
                response.send(&self.socket, Some(&request))?;
            }
            Err(refusal) => {
                self.advance(ConnectionPhase::Receiving)?;
                refusal.send(&self.socket, None)?;
            }
        }
        self.advance(ConnectionPhase::Done)?;
        http::close(&self.socket)
    }

    /// Fails if the client has lost its place.
    fn advance(&self, next: ConnectionPhase) -> io::Result<()> {
        let mut phase = lock(&self.phase);
        if *phase == ConnectionPhase::Done {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        *phase = next;
        Ok(())
    }

    /// Returns whether the client has lost its place.
    fn dismiss(&self) -> bool {
        let mut phase = lock(&self.phase);
        // Either call fails only if the client has already gone.
        match *phase {
            ConnectionPhase::Waiting => return false,
            // Nothing has been sent yet, so this fits in the socket's buffer and does not block.
            ConnectionPhase::Asking => drop(too_many().send(&self.socket, None)),
            ConnectionPhase::Receiving | ConnectionPhase::Done => {}
        }
        drop(self.socket.shutdown(Shutdown::Both));
        *phase = ConnectionPhase::Done;
        true
    }
}

fn too_many() -> Response<'static> {
    Response::refusal("503 Service Unavailable", format!("there are over {MAX_CLIENTS} clients: try again"))
}
