//! The endpoint that Prometheus scrapes.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::exposition::MEDIA_TYPE;
use crate::api::Code;
use crate::http::{Clients, Request, Response};

/// After running out of descriptors, say.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Answers `GET /metrics` for ever.
pub fn serve(listener: &TcpListener) -> ! {
    // One survey at a time, as each takes a descriptor for every VM.
    let turn = Mutex::new(());
    let mut clients = Clients::new("metrics", move |request, _| answer(request, &turn));
    loop {
        match listener.accept() {
            Ok((client, _)) => clients.admit(client),
            Err(_) => thread::sleep(ACCEPT_RETRY),
        }
    }
}

fn answer(request: &Request, turn: &Mutex<()>) -> Response {
    if request.method != "GET" || request.path.split('?').next() != Some("/metrics") {
        return Code::NotFound
            .because("there is no such route; GET /metrics")
            .into();
    }
    let _turn = turn.lock();
    Response::content(MEDIA_TYPE, super::gather().into())
}
