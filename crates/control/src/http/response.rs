//! Writing and reading a response: whole, or a line at a time until the connection closes.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::Serialize;

use super::{
    JSON, JSON_LINES, MAX_HEAD, MAX_HEADERS, Timed, content_length, names_lines, to_json, to_line,
};
use crate::api::Problem;

/// Above the largest screenshot.
const MAX_BODY: usize = 256 << 20;
const MAX_LINE: u64 = 1 << 20;

#[derive(Default)]
pub struct Response {
    /// None if the head has already gone out.
    status: Option<&'static str>,
    headers: String,
    body: Vec<u8>,
}

impl Response {
    fn with_status(status: &'static str) -> Self {
        Self {
            status: Some(status),
            ..Self::default()
        }
    }

    pub fn no_content() -> Self {
        Self::with_status("204 No Content")
    }

    pub fn content(media_type: &str, body: Vec<u8>) -> Self {
        let response = Self::with_status("200 OK").header("Content-Type", media_type);
        let response = response.header("Content-Length", &body.len().to_string());
        Self { body, ..response }
    }

    pub fn json(value: &impl Serialize) -> Self {
        Self::content(JSON, to_json(value))
    }

    /// The head of a response whose lines follow.
    pub fn lines() -> Self {
        Self::with_status("200 OK").header("Content-Type", JSON_LINES)
    }

    pub fn last_line(value: &impl Serialize) -> Self {
        Self {
            body: to_line(value),
            ..Self::default()
        }
    }

    pub fn nothing_more() -> Self {
        Self::default()
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub fn write(&self, stream: &mut impl Write) -> io::Result<()> {
        if let (Some(status), headers) = (self.status, &self.headers) {
            let head = format!("HTTP/1.1 {status}\r\n{headers}Connection: close\r\n\r\n");
            stream.write_all(head.as_bytes())?;
        }
        stream.write_all(&self.body)
    }
}

impl From<Problem> for Response {
    fn from(problem: Problem) -> Self {
        Self {
            status: Some(problem.error.http_status()),
            ..Self::json(&problem)
        }
    }
}

/// A success whose head has been read.
pub struct ResponseBody<S = Timed<Arc<UnixStream>>> {
    stream: BufReader<S>,
    length: usize,
    has_lines: bool,
}

impl<S: Read> ResponseBody<S> {
    pub fn read(stream: S) -> io::Result<Result<Self, Problem>> {
        let (mut stream, mut bytes) = (BufReader::new(stream), Vec::new());
        let mut limited = (&mut stream).take(MAX_HEAD as u64);
        while !bytes.ends_with(b"\r\n\r\n") {
            if limited.read_until(b'\n', &mut bytes)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut headers);
        head.parse(&bytes).map_err(io::Error::other)?;
        let length = content_length(head.headers).filter(|&length| length <= MAX_BODY);
        let this = Self {
            stream,
            length: length.ok_or(ErrorKind::InvalidData)?,
            has_lines: names_lines(head.headers, "content-type"),
        };
        Ok(match head.code {
            Some(200..300) => Ok(this),
            _ => Err(serde_json::from_slice(&this.rest()?)?),
        })
    }

    pub fn has_lines(&self) -> bool {
        self.has_lines
    }

    /// The whole body of a response without lines.
    pub fn rest(mut self) -> io::Result<Vec<u8>> {
        let mut body = vec![0; self.length];
        self.stream.read_exact(&mut body)?;
        Ok(body)
    }

    pub fn line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        (&mut self.stream)
            .take(MAX_LINE)
            .read_until(b'\n', &mut line)?;
        Ok((!line.is_empty()).then_some(line))
    }
}
