//! Talking to qemu-guest-agent: a line of JSON each way (QEMU's "Guest Agent Protocol Reference").
//!
//! An earlier exchange may have been cut off anywhere. So each starts with the byte 0xFF, which resets
//! the agent's parser, and a `guest-sync-delimited`, whose answer ends all that is stale.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stent_devices::virtio::serial::{Channel, ChannelError, Connection};
use uuid::Uuid;

use crate::{Error, ErrorKind};

const RESET: u8 = 0xFF;
/// How much of the agent's own words goes into a message.
const MAX_QUOTED: usize = 300;

pub(super) struct Exchange<'a> {
    connection: Connection<'a>,
    /// Until its answer has come.
    sync: Option<u32>,
}

/// The result goes straight to its type, as a [`Value`] can take 90 times the room of its text.
#[derive(Deserialize)]
struct Answer<T> {
    #[serde(rename = "return")]
    result: Option<T>,
    error: Option<AgentError>,
}

#[derive(Deserialize)]
struct AgentError {
    desc: String,
}

impl<'a> Exchange<'a> {
    pub fn begin(channel: &'a Channel) -> Result<Self, Error> {
        // Random, as a restored guest may still owe an answer to another process.
        let id = Uuid::new_v4().as_fields().0;
        let this = Self {
            connection: channel.connect().map_err(explain)?,
            sync: Some(id),
        };
        this.connection.send(&[RESET]).map_err(explain)?;
        this.send("guest-sync-delimited", json!({ "id": id }))?;
        Ok(this)
    }

    /// The agent will obey, however late.
    pub fn send(&self, command: &str, arguments: Value) -> Result<(), Error> {
        let line = format!(
            "{}\n",
            json!({ "execute": command, "arguments": arguments })
        );
        self.connection.send(line.as_bytes()).map_err(explain)
    }

    /// Waits until the agent has caught up with us.
    pub fn wait_until_ready(&mut self, patience: Duration) -> Result<(), Error> {
        let deadline = Instant::now() + patience;
        while let Some(id) = self.sync {
            let line = self.connection.read_line(deadline).map_err(explain)?;
            let mut pieces = line.rsplit(|&byte| byte == RESET);
            let answer = pieces.next().map(serde_json::from_slice::<Answer<u32>>);
            if matches!(answer, Some(Ok(answer)) if answer.result == Some(id)) {
                self.sync = None;
            }
        }
        Ok(())
    }

    /// The answer to the oldest command that has had none.
    pub fn answer<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<T, Error> {
        let deadline = Instant::now() + patience;
        self.wait_until_ready(patience)?;
        let line = self.connection.read_line(deadline).map_err(explain)?;
        parse(&line)
    }
}

pub(super) fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, Error> {
    let garbled = |_| failure("the guest agent's answer makes no sense; restart or upgrade it");
    let answer: Answer<T> = serde_json::from_slice(line).map_err(garbled)?;
    match (answer.error, answer.result) {
        (None, Some(result)) => Ok(result),
        (None, None) => T::deserialize(Value::Null).map_err(garbled),
        (Some(AgentError { desc }), _) => Err(failure(&format!(
            "the guest agent refused, saying \"{}\"; see its log in the guest",
            tame(&desc)
        ))),
    }
}

/// Text from the guest, fit for a log or a terminal.
pub(super) fn tame(text: &str) -> String {
    stent_host::text::printable(&stent_host::text::shorten(text, MAX_QUOTED))
}

/// No agent runs, or the one that was asked has died.
pub(super) fn absent() -> Error {
    explain(ChannelError::Closed)
}

fn failure(message: &str) -> Error {
    Error::new(ErrorKind::Guest, message)
}

fn explain(error: ChannelError) -> Error {
    failure(match error {
        ChannelError::Closed => {
            "no guest agent is running; install qemu-guest-agent in the guest, and start it"
        }
        ChannelError::Full | ChannelError::TimedOut => {
            "the guest agent did not answer in time; check that the guest is not paused or \
             overloaded, and restart the agent"
        }
        ChannelError::TooLong => "the guest agent's answer is over 1 MiB; restart or upgrade it",
    })
}

#[cfg(test)]
mod tests {
    use serde::de::IgnoredAny;

    use super::*;

    #[test]
    fn an_answer_is_a_result_a_short_inert_refusal_or_nonsense() {
        assert_eq!(parse(br#"{"return": 3}"#), Ok(3));
        assert!(parse::<IgnoredAny>(br#"{"return": {}}"#).is_ok());
        let complaint = |line: &str| parse::<u32>(line.as_bytes()).unwrap_err().to_string();
        for nonsense in ["{}", r#"{"return": "3"}"#, "3"] {
            assert!(complaint(nonsense).contains("makes no sense"));
        }
        let words = format!("a\n\x1b{}", "x".repeat(9000));
        let refusal = complaint(&json!({ "error": { "desc": words } }).to_string());
        assert!(refusal.contains(r"a\n\u{1b}x") && refusal.len() < 2 * MAX_QUOTED);
    }
}
