//! What the stock qemu-guest-agent does for us.

mod clock;
mod interfaces;
mod protocol;
mod vss;

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use stent_devices::virtio::serial::Channel;

pub(crate) use clock::ClockSetter;
pub use interfaces::{Address, Interface};

use crate::{Error, ErrorKind};
use protocol::Exchange;

/// For an agent to answer at all.
const PATIENCE: Duration = Duration::from_secs(15);
/// Windows gives its applications a minute to get ready for a freeze.
const FREEZE_PATIENCE: Duration = Duration::from_secs(65);
/// How often to look for an agent that is restarting.
const RETRY: Duration = Duration::from_millis(100);

/// The way to a VM's agent. The lock keeps two callers' exchanges apart.
#[derive(Clone)]
pub(crate) struct AgentChannel(Arc<Mutex<Weak<Channel>>>);

impl AgentChannel {
    pub fn new(channel: &Arc<Channel>) -> Self {
        Self(Arc::new(Mutex::new(Arc::downgrade(channel))))
    }

    pub fn agent(&self) -> Agent<'_> {
        Agent { channel: self }
    }
}

/// The stock qemu-guest-agent, if the guest runs one. Without it, each call fails at once with
/// [`ErrorKind::Guest`]. What it says is only as true as the guest is honest.
///
/// ```no_run
/// # let vm = stent::Vm::start(stent::Config::load("ehr1")?)?;
/// for interface in vm.agent()?.interfaces()? {
///     println!("{}: {:?}", interface.name, interface.addresses);
/// }
/// # Ok::<(), stent::Error>(())
/// ```
#[derive(Clone, Copy, derive_more::Debug)]
#[debug("Agent {{ .. }}")]
pub struct Agent<'a> {
    channel: &'a AgentChannel,
}

impl Agent<'_> {
    /// The agent's version, which shows that it answers.
    pub fn version(&self) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Info {
            version: String,
        }
        let info: Info = self.call("guest-info", json!({}), PATIENCE)?;
        Ok(protocol::tame(&info.version))
    }

    /// The guest's network interfaces, with their addresses.
    pub fn interfaces(&self) -> Result<Vec<Interface>, Error> {
        let listed = self.call("guest-network-get-interfaces", json!({}), PATIENCE);
        listed.map(interfaces::read)
    }

    /// What the guest's clock says.
    pub fn time(&self) -> Result<SystemTime, Error> {
        let nanoseconds: i64 = self.call("guest-get-time", json!({}), PATIENCE)?;
        let since = Duration::from_nanos(nanoseconds.max(0).unsigned_abs());
        Ok(SystemTime::UNIX_EPOCH + since)
    }

    /// Sets the guest's clock to the host's.
    pub fn set_clock(&self) -> Result<(), Error> {
        self.when_ready(|exchange| {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            exchange.send("guest-set-time", json!({ "time": now.as_nanos() as u64 }))?;
            exchange.answer(PATIENCE).map(|IgnoredAny| ())
        })
    }

    /// Whether the guest's file systems are frozen.
    pub fn is_frozen(&self) -> Result<bool, Error> {
        let status: String = self.call("guest-fsfreeze-status", json!({}), PATIENCE)?;
        Ok(status == "frozen")
    }

    /// Has the guest write out its file systems and hold all writes, and returns how many it froze.
    /// Windows makes a copy-only VSS backup, and thaws by itself after ten seconds. If this fails, a
    /// thaw follows.
    pub fn freeze(&self) -> Result<u32, Error> {
        self.freeze_and_warn(|warning| tracing::warn!("{warning}"))
    }

    pub(crate) fn freeze_and_warn(&self, warn: impl FnOnce(String)) -> Result<u32, Error> {
        if self.is_frozen()? {
            let message = "the guest's file systems are already frozen; thaw them first";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        if let Some(warning) = vss::choose_copy_only(*self) {
            warn(warning);
        }
        let mut owes_thaw = false;
        let frozen = self.when_ready(|exchange| {
            exchange.send("guest-fsfreeze-freeze", json!({}))?;
            // An agent that is only slow would otherwise freeze later, for good.
            exchange.answer(FREEZE_PATIENCE).inspect_err(|_| {
                owes_thaw = exchange.send("guest-fsfreeze-thaw", json!({})).is_err();
            })
        });
        // What an agent froze before it died stays frozen.
        if owes_thaw {
            _ = self.thaw_patiently();
        }
        frozen
    }

    /// Lets the guest write again, and returns how many file systems were still frozen. If the agent
    /// doesn't answer, as in a paused guest, it still thaws when it next runs.
    pub fn thaw(&self) -> Result<u32, Error> {
        self.with_channel(|channel| {
            let mut exchange = Exchange::begin(channel)?;
            exchange.send("guest-fsfreeze-thaw", json!({}))?;
            exchange.answer(FREEZE_PATIENCE)
        })
    }

    /// Like [`Agent::thaw`], but an agent that has died gets time to be started again.
    pub(crate) fn thaw_patiently(&self) -> Result<u32, Error> {
        let start = Instant::now();
        loop {
            let thawed = self.thaw();
            if thawed != Err(protocol::absent()) || start.elapsed() > PATIENCE {
                return thawed;
            }
            thread::sleep(RETRY);
        }
    }

    /// Asks the guest to power off, and returns once the agent has been told. Unlike the power
    /// button, this closes Windows' open programs without asking.
    pub fn shutdown(&self) -> Result<(), Error> {
        self.when_ready(|exchange| send_shutdown(exchange))
    }

    /// The same without any waiting. It returns whether the request is on its way.
    pub(crate) fn try_shutdown(&self) -> bool {
        let channel = self.channel.0.try_lock();
        let upgraded = channel.as_ref().and_then(|channel| channel.upgrade());
        upgraded.is_some_and(|it| {
            Exchange::begin(&it)
                .and_then(|it| send_shutdown(&it))
                .is_ok()
        })
    }

    fn call<T: DeserializeOwned>(
        &self,
        command: &str,
        arguments: Value,
        patience: Duration,
    ) -> Result<T, Error> {
        self.when_ready(|exchange| {
            exchange.send(command, arguments)?;
            exchange.answer(patience)
        })
    }

    /// Sends nothing to an agent that is stuck, which would obey at some unknown time.
    fn when_ready<T>(
        &self,
        talk: impl FnOnce(&mut Exchange<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.with_channel(|channel| {
            let mut exchange = Exchange::begin(channel)?;
            exchange.wait_until_ready(PATIENCE)?;
            talk(&mut exchange)
        })
    }

    fn with_channel<T>(&self, work: impl FnOnce(&Channel) -> Result<T, Error>) -> Result<T, Error> {
        let turn = self.channel.0.lock();
        work(&*turn.upgrade().ok_or_else(Error::ended)?)
    }
}

/// What [`Agent::interfaces`] makes of a line from the guest, for the fuzz target.
pub fn interfaces_in_answer(line: &[u8]) -> Result<Vec<Interface>, Error> {
    protocol::parse(line).map(interfaces::read)
}

/// It has no answer.
fn send_shutdown(exchange: &Exchange<'_>) -> Result<(), Error> {
    // A frozen guest's agent refuses all else.
    exchange.send("guest-fsfreeze-thaw", json!({}))?;
    exchange.send("guest-shutdown", json!({ "mode": "powerdown" }))
}
