//! HTTP requests, and the guest agent's answers. They are parsed, and never obeyed.

use std::io::{self, Read, Write};

use stent_control::HttpRequest;

use super::text::edited;
use crate::{Input, tree};

const REQUESTS: [&str; 3] = [
    "POST /v1/keys HTTP/1.1\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n{}",
    "GET /v1/events HTTP/1.0\r\nAccept: application/x-ndjson\r\n\r\n",
    "POST / HTTP/1.1\nTransfer-Encoding: chunked\nContent-Length: 1\nContent-Length: 1\n\n0",
];
const ANSWERS: [&str; 2] = [
    r#"{"return": [{"name": "eth0", "hardware-address": "52:54:00:12:34:56", "ip-addresses":
        [{"ip-address": "fe80::1%12", "prefix": 64}, {"ip-address": "192.0.2.7", "prefix": -1}]}]}"#,
    r#"{"error": {"class": "GenericError", "desc": "no \u001b[2J"}}"#,
];

/// A client whose bytes come so many at a time.
struct Trickle<'a>(&'a [u8], u64);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(self.1).read(buffer)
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

pub fn read_request(input: &mut Input<'_>) {
    let request = input.pick(&REQUESTS);
    let mut bytes = edited(input, request).into_bytes();
    input.damage(4, &mut bytes);
    let request = HttpRequest::read(&mut Trickle(&bytes, input.pick(&[u64::MAX, 1, 37])));
    input.reach_if(
        request.is_ok_and(|it| !it.body.is_empty()),
        "a request's body",
    );
}

pub fn read_answer(input: &mut Input<'_>) {
    let answer = input.pick(&ANSWERS);
    let line = match input.one_in(2) {
        true => tree::damage_json(input, answer.as_bytes()),
        false => edited(input, answer).into(),
    };
    let shown = match stent_vmm::interfaces_in_answer(&line) {
        Ok(interfaces) => {
            input.reach_if(!interfaces.is_empty(), "interfaces");
            let texts = interfaces
                .into_iter()
                .flat_map(|it| [Some(it.name), it.mac]);
            texts.flatten().collect()
        }
        Err(error) => error.to_string(),
    };
    assert!(!shown.contains(char::is_control), "{shown:?}");
}
