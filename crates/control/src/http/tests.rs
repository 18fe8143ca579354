use std::os::unix::net::UnixStream;
use std::sync::{Arc, Barrier, mpsc};

use proptest::prelude::*;

use super::clients::GRACE;
use super::request::MAX_BODY;
use super::*;
use crate::api::Code;

/// Delivers its bytes a few at a time.
struct Trickle<'a>(&'a [u8], usize);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len().min(self.1);
        self.0.read(&mut buffer[..count])
    }
}

impl Write for Trickle<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_request_may_reach_each_limit_and_not_pass_it() {
    let refusal = |headers: String, body: usize| {
        let request = format!("POST / HTTP/1.1\r\n{headers}\r\n{}", "x".repeat(body));
        let read = Request::read(&mut Trickle(request.as_bytes(), usize::MAX));
        read.err().map(|problem| problem.error)
    };
    let length = |length| format!("Content-Length: {length}\r\n");
    assert_eq!(refusal(length(MAX_BODY), MAX_BODY), None);
    // Before any of the body has come.
    assert_eq!(refusal(length(MAX_BODY + 1), 0), Some(Code::BodyTooLarge));

    let room = MAX_HEAD - "POST / HTTP/1.1\r\nA: \r\n\r\n".len();
    for (excess, expected) in [(0, None), (1, Some(Code::HeadersTooLarge))] {
        let long = format!("A: {}\r\n", "b".repeat(room + excess));
        let many = "A: b\r\n".repeat(MAX_HEADERS + excess);
        assert_eq!([refusal(long, 0), refusal(many, 0)], [expected; 2]);
    }
}

#[test]
fn one_request_too_many_is_refused_while_the_others_are_worked_on() {
    let ((begin, begun), gate) = (mpsc::channel(), Arc::new(Barrier::new(MAX_CLIENTS + 1)));
    let their_gate = gate.clone();
    let mut clients = Clients::new("client", move |_, _| {
        _ = begin.send(());
        their_gate.wait();
        Response::content(JSON, Vec::new())
    });
    let mut call = || {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        ours.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        clients.admit(theirs);
        ours
    };
    let status = |mut stream: UnixStream| {
        let mut start = [0; 12];
        stream.read_exact(&mut start).map(|()| start).unwrap()
    };
    let admitted = Vec::from_iter((0..MAX_CLIENTS).map(|_| call()));
    assert_eq!(begun.iter().take(MAX_CLIENTS).count(), MAX_CLIENTS);
    let refused = status(call());
    gate.wait();
    assert_eq!(&refused, b"HTTP/1.1 503");
    assert!(
        admitted
            .into_iter()
            .all(|it| &status(it) == b"HTTP/1.1 200")
    );
}

/// What a client reads after a server has ended in the middle of its request.
fn left_by_an_ending_server(delay: Duration, body: usize) -> io::Result<Vec<u8>> {
    let (begin, begun) = mpsc::channel();
    let mut clients = Clients::new("client", move |_, _| {
        _ = begin.send(());
        std::thread::sleep(delay);
        Response::content(JSON, vec![b'7'; body])
    });
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    clients.admit(theirs);
    begun.recv().unwrap();
    drop(clients);
    ResponseBody::read(ours)?.unwrap().rest()
}

#[test]
fn an_ending_server_waits_for_its_own_late_answer_and_not_for_a_deaf_client() {
    let late = left_by_an_ending_server(GRACE * 3 / 2, 1);
    assert_eq!(late.unwrap(), b"7");
    let unread = left_by_an_ending_server(Duration::ZERO, 16 << 20);
    assert_eq!(unread.unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

proptest! {
    #![proptest_config(stent_testkit::seeded(256))]

    #[test]
    fn a_request_arrives_in_any_pieces_and_only_whole(
        body: Vec<u8>, piece in 1..200usize, cut: prop::sample::Index, noise: u8,
    ) {
        let mut bytes = Vec::new();
        let sent = Request { method: "POST".into(), path: "/v1/keys".into(), accepts_lines: true, body };
        sent.write(&mut bytes).unwrap();
        let read = Request::read(&mut Trickle(&bytes, piece)).unwrap();
        prop_assert_eq!((read.method, read.path, read.body), (sent.method, sent.path, sent.body));

        let cut = cut.index(bytes.len());
        prop_assert!(Request::read(&mut Trickle(&bytes[..cut], piece)).is_err());
        bytes[cut] = noise;
        if let Ok(damaged) = Request::read(&mut Trickle(&bytes, piece)) {
            prop_assert!(damaged.body.len() < bytes.len());
        }
    }

    #[test]
    fn a_truncated_response_is_never_a_success(body: Vec<u8>, cut: prop::sample::Index) {
        let mut bytes = Vec::new();
        Response::content("image/png", body.clone()).write(&mut bytes).unwrap();
        let read = |bytes| ResponseBody::read(bytes).and_then(|incoming| incoming.unwrap().rest());
        prop_assert_eq!(read(&bytes[..]).unwrap(), body);
        prop_assert!(read(&bytes[..cut.index(bytes.len())]).is_err());
    }
}
