//! QEMU's monitor.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub fn new(socket: UnixStream) -> Self {
        let mut this = Self(BufReader::new(socket));
        this.execute("qmp_capabilities", json!({}));
        this
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Value {
        let request = json!({ "execute": command, "arguments": arguments }).to_string();
        self.0.get_ref().write_all(request.as_bytes()).unwrap();
        let answer = self.read_until(|it| it.get("return").or(it.get("error")).is_some());
        assert!(answer.get("error").is_none(), "{answer}");
        answer["return"].clone()
    }

    pub fn read_until(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        let lines = (&mut self.0).lines().map(Result::unwrap);
        let mut messages = lines.map(|line| serde_json::from_str(&line).unwrap());
        messages.find(is_wanted).expect("QEMU answers")
    }
}
