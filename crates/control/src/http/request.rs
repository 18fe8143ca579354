//! Reading and writing a request.

use std::io::{self, ErrorKind, Read, Write};

use super::{JSON, JSON_LINES, MAX_HEAD, MAX_HEADERS, content_length, names_lines, values};
use crate::api::{Code, Problem};

pub(super) const MAX_BODY: usize = 64 << 10;

pub struct Request {
    pub method: String,
    pub path: String,
    pub accepts_lines: bool,
    pub body: Vec<u8>,
}

impl Request {
    pub fn read(stream: &mut (impl Read + Write)) -> Result<Self, Problem> {
        let (mut buffer, mut filled) = (vec![0; MAX_HEAD], 0);
        loop {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut head = httparse::Request::new(&mut headers);
            match head.parse(&buffer[..filled]) {
                Ok(httparse::Status::Complete(end)) => {
                    return Self::read_body(&head, &buffer[end..filled], stream);
                }
                Ok(httparse::Status::Partial) if filled < MAX_HEAD => {}
                Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
                    return Err(Code::HeadersTooLarge.because(format_args!(
                        "the headers are too large; send at most {MAX_HEADERS}, in {MAX_HEAD} bytes"
                    )));
                }
                Err(error) => {
                    let message = format!("the request has an {error}; send HTTP/1.1");
                    return Err(Code::BadRequest.because(message));
                }
            }
            match stream.read(&mut buffer[filled..]) {
                Ok(0) => return Err(incomplete(ErrorKind::UnexpectedEof.into())),
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(incomplete(error)),
            }
        }
    }

    fn read_body(
        head: &httparse::Request<'_, '_>,
        early: &[u8],
        stream: &mut (impl Read + Write),
    ) -> Result<Self, Problem> {
        if values(head.headers, "transfer-encoding").next().is_some() {
            let message = "the body comes in chunks; send it whole, with a Content-Length";
            return Err(Code::LengthRequired.because(message));
        }
        let length = content_length(head.headers).ok_or_else(|| {
            Code::BadRequest.because("the Content-Length is unclear; send one decimal number")
        })?;
        if length > MAX_BODY {
            let message = format!("the body is too large; send at most {MAX_BODY} bytes");
            return Err(Code::BodyTooLarge.because(message));
        }
        if values(head.headers, "expect").any(|it| it.eq_ignore_ascii_case(b"100-continue")) {
            let go_on = stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n");
            go_on.map_err(incomplete)?;
        }
        let mut body = vec![0; length];
        let read = early.chain(stream).read_exact(&mut body);
        read.map_err(incomplete)?;
        Ok(Self {
            method: head.method.unwrap_or_default().into(),
            path: head.path.unwrap_or_default().into(),
            accepts_lines: names_lines(head.headers, "accept"),
            body,
        })
    }

    pub fn write(&self, stream: &mut impl Write) -> io::Result<()> {
        let (method, path, length) = (&self.method, &self.path, self.body.len());
        let accept = if self.accepts_lines {
            JSON_LINES
        } else {
            "*/*"
        };
        let head = format!(
            "{method} {path} HTTP/1.1\r\nHost: stent\r\nAccept: {accept}\r\nContent-Type: {JSON}\r\n\
             Content-Length: {length}\r\nConnection: close\r\n\r\n"
        );
        stream.write_all(&[head.as_bytes(), &self.body].concat())
    }
}

fn incomplete(error: io::Error) -> Problem {
    match error.kind() {
        ErrorKind::WouldBlock => {
            Code::RequestTimeout.because("the request took too long; send it all at once")
        }
        _ => Code::BadRequest.because("the request ended early; send all of it"),
    }
}
