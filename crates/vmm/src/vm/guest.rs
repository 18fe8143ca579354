//! A guest's screen, keyboard, power button and agent.

use std::sync::{Arc, Weak};

use stent_devices::chipset::Chipset;
use stent_vnc::Screen;
use stent_vnc::keyboard::{self, KeyError, KeyEvent};

use super::Vm;
use crate::agent::AgentChannel;
use crate::machine::Keyboard;
use crate::{Agent, Error};

impl Vm {
    /// The screen as a PNG file. After the VM has ended, it is the last picture.
    pub fn screenshot(&self) -> Result<Vec<u8>, Error> {
        let screen = self
            .overview()
            .handles
            .get::<Arc<dyn Screen>>()
            .ok_or_else(|| {
                Error::config("the VM has no screen; set `display`, for instance to 1280x800")
            })?;
        Ok(stent_vnc::screenshot_png(&**screen))
    }

    /// Presses and releases keys together, as in `ctrl-alt-delete`, `enter` or `f2`, and waits until
    /// the guest has read them.
    pub fn press_keys(&self, chord: &str) -> Result<(), Error> {
        self.play(keyboard::chord(chord))
    }

    /// Like [`Vm::press_keys`] for each chord in turn. If one has an unknown key, none is pressed.
    pub fn press_chords(&self, chords: &[impl AsRef<str>]) -> Result<(), Error> {
        let chords = chords.iter().map(|chord| keyboard::chord(chord.as_ref()));
        let events = chords.collect::<Result<Vec<_>, _>>();
        self.play(events.map(|events| events.concat()))
    }

    /// Types text on a US keyboard, as fast as the guest reads it.
    pub fn type_text(&self, text: &str) -> Result<(), Error> {
        self.play(keyboard::text(text))
    }

    fn play(&self, events: Result<Vec<KeyEvent>, KeyError>) -> Result<(), Error> {
        let keyboard = self.overview().handles.get::<Keyboard>();
        keyboard.ok_or_else(Error::ended)?.play(events)
    }

    /// Asks the guest to shut down, and returns at once.
    pub fn press_power_button(&self) {
        if let Some(chipset) = self
            .overview()
            .handles
            .get()
            .and_then(Weak::<Chipset>::upgrade)
        {
            chipset.press_power_button();
        }
    }

    /// The guest's agent. It is an error unless the VM has the `agent` setting.
    pub fn agent(&self) -> Result<Agent<'_>, Error> {
        let channel = self
            .overview()
            .handles
            .get::<AgentChannel>()
            .ok_or_else(|| {
                Error::config(
                    "the VM has no channel for a guest agent; set `agent`, and restart it",
                )
            })?;
        Ok(channel.agent())
    }
}
