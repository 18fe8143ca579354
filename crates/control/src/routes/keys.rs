//! Typing on the guest's keyboard.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stent_vmm::ErrorKind;

use super::{Call, Route};
use crate::api::{Code, Problem};
use crate::{Client, ClientError};

/// The most characters or chords in one request.
pub const MAX_KEYS: usize = 4096;

/// What to type.
// Not `Debug`, as it may hold a password.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Keys {
    /// Keys that are held together, as in `ctrl-alt-delete`, one chord after another.
    Chords(Vec<String>),
    /// Text, for a US keyboard.
    Text(String),
}

pub const KEYS: Route<Keys, ()> = Route::post(
    "/v1/keys",
    "Types on the keyboard. It answers once the guest has read the keys.",
    type_keys,
);

fn type_keys(call: &Call<'_>, keys: Keys) -> Result<(), Problem> {
    let count = match &keys {
        Keys::Chords(chords) => chords.len(),
        Keys::Text(text) => text.len(),
    };
    if count > MAX_KEYS {
        let message = format!("there are too many keys; send at most {MAX_KEYS} at a time");
        return Err(Code::BodyTooLarge.because(message));
    }
    let _turn = call.routes.keyboard.try_lock().ok_or_else(|| {
        Code::KeyboardBusy.because("earlier keys are still being typed; wait, and try again")
    })?;
    let typed = match &keys {
        Keys::Chords(chords) => call.vm().press_chords(chords),
        Keys::Text(text) => call.vm().type_text(text),
    };
    typed.map_err(|error| match error.kind() {
        ErrorKind::Config => Code::UnknownKey.because(error),
        ErrorKind::Ended => {
            Code::NotRunning.because("the VM ended before it had read all the keys")
        }
        _ => Code::KeyboardNotRead.because(error),
    })
}

impl Client {
    /// Types, and returns once the guest has read the keys.
    pub fn keys(&self, keys: &Keys) -> Result<(), ClientError> {
        self.call_taking(&KEYS, keys, Duration::from_secs(MAX_KEYS as u64))
    }
}
