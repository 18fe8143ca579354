//! What a machine does when its guest has arrived by migration.
//!
//! On one host, a tap, passt's ports and the VNC address are free only once the source has ended.
//! The guest runs without them until then, which is normally a fraction of a second.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Machine, desktop};
use crate::Error;
use crate::spec::{Config, SerialSpec};

const BRISK: Duration = Duration::from_millis(25);
const SLOW: Duration = Duration::from_secs(1);
/// After so many turns, the source is in no hurry.
const BRISK_TURNS: u32 = 200;
/// A card is announced at these turns after it has its backend, as a frame may get lost.
const ANNOUNCEMENTS: [u32; 5] = [0, 2, 6, 14, 30];

pub(super) struct Heir {
    settings: Config,
    turn: u32,
    /// For each network card, the turn at which it had its backend.
    plugged_at: Vec<Option<u32>>,
    ticker: Option<Ticker>,
}

struct Ticker {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Heir {
    pub fn expected(settings: &Config) -> Option<Self> {
        settings.is_incoming().then(|| {
            let mut settings = settings.clone();
            (settings.spec.serial, settings.start.predecessor) = (SerialSpec::None, None);
            settings.close_unused();
            Self {
                plugged_at: vec![None; settings.spec.nets.len()],
                settings,
                turn: 0,
                ticker: None,
            }
        })
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        _ = self.stop.send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Machine {
    /// Takes over the files that the source has given up. The guest must run after this.
    pub fn inherit(&mut self) -> Result<(), Error> {
        let (inbox, (stop, stopped)) = (self.halter().inbox.clone(), mpsc::channel());
        let tick = move || {
            for turn in 0.. {
                inbox.post(Self::settle_in);
                let wait = if turn < BRISK_TURNS { BRISK } else { SLOW };
                if stopped.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
            }
        };
        let thread = thread::Builder::new().name("arrival".into()).spawn(tick);
        let thread = Some(thread.map_err(Error::host("start a thread"))?);
        let ticker = Ticker { stop, thread };
        if let Some(heir) = &mut self.heir {
            heir.ticker = Some(ticker);
        }
        self.take_files()?;
        // Last, as it can't be undone.
        self.backends.install_tpm_state()
    }

    fn settle_in(&mut self) {
        // A guest that has moved on is announced elsewhere. One that stays still needs its backends.
        if self.check_settled().is_err() {
            return;
        }
        let Some(mut heir) = self.heir.take() else {
            return;
        };
        let (mut lacking, mut is_announcing) = (Vec::new(), false);
        let is_running = self.paused().is_none();
        for (index, plugged_at) in heir.plugged_at.iter_mut().enumerate() {
            let card = &*self.devices.cards[index];
            match self.backends.plug(&heir.settings, index, card, is_running) {
                Ok(jack) => {
                    let since = heir.turn - *plugged_at.get_or_insert(heir.turn);
                    if ANNOUNCEMENTS.contains(&since) {
                        jack.announce();
                    }
                    is_announcing |= ANNOUNCEMENTS.iter().any(|&turn| turn > since);
                }
                Err(error) => lacking.push(error),
            }
        }
        lacking.extend(self.serve_screen(&heir.settings).err());
        if heir.turn == 0 {
            self.backends.tidy_tpm_state();
        }
        for error in lacking.iter().filter(|_| heir.turn == BRISK_TURNS) {
            tracing::warn!("the VM still waits for something that its source had: {error}");
        }
        heir.turn = heir.turn.saturating_add(1);
        self.heir = (is_announcing || !lacking.is_empty()).then_some(heir);
    }

    fn serve_screen(&mut self, settings: &Config) -> Result<(), Error> {
        if let (None, Some((vga, tablet))) = (&self._vnc, self.devices.desktop.clone())
            && let Some(mut server) = desktop::listen(settings)?
        {
            desktop::serve(&mut server, vga, self.devices.keyboard.clone(), tablet)?;
            self._vnc = Some(server);
        }
        Ok(())
    }
}
