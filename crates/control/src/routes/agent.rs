//! The guest's agent.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Route;
use crate::{Client, ClientError};

/// Above all that the VM may wait for the agent, behind another's request.
const WORK: Duration = Duration::from_secs(300);

/// What the guest's agent says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Agent {
    /// The agent's version.
    pub version: String,
    /// Whether the guest's file systems are frozen.
    pub frozen: bool,
    /// The guest's clock, in RFC 3339 and UTC. A frozen guest doesn't tell.
    pub time: Option<String>,
}

/// A network interface of the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Interface {
    /// The guest's name for it.
    pub name: String,
    /// Its hardware address.
    pub mac: Option<String>,
    /// As in `192.0.2.7/24`, or without the prefix if the guest doesn't know it.
    pub addresses: Vec<String>,
}

/// What a freeze or a thaw changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FileSystems {
    /// How many of them.
    pub file_systems: u32,
}

pub const AGENT: Route<(), Agent> = Route::get(
    "/v1/agent",
    "Asks the guest's agent how it is.",
    |call, ()| {
        let agent = call.vm().agent()?;
        let (version, frozen) = (agent.version()?, agent.is_frozen()?);
        let time = agent
            .time()
            .ok()
            .and_then(|it| Timestamp::try_from(it).ok());
        Ok(Agent {
            version,
            frozen,
            time: time.map(|time| format!("{time:.3}")),
        })
    },
);

pub const INTERFACES: Route<(), Vec<Interface>> = Route::get(
    "/v1/agent/interfaces",
    "Lists the guest's network interfaces and addresses.",
    |call, ()| {
        let interfaces = call.vm().agent()?.interfaces()?.into_iter();
        Ok(Vec::from_iter(interfaces.map(|it| Interface {
            addresses: it.addresses.iter().map(ToString::to_string).collect(),
            name: it.name,
            mac: it.mac,
        })))
    },
);

pub const SET_CLOCK: Route<(), ()> = Route::post(
    "/v1/agent/set-clock",
    "Sets the guest's clock to the host's.",
    |call, ()| Ok(call.vm().agent()?.set_clock()?),
);

pub const FREEZE: Route<(), FileSystems> = Route::post(
    "/v1/agent/freeze",
    "Freezes the guest's file systems. A Linux guest then can't write until they are thawed.",
    |call, ()| {
        let file_systems = call.vm().agent()?.freeze()?;
        Ok(FileSystems { file_systems })
    },
);

pub const THAW: Route<(), FileSystems> = Route::post(
    "/v1/agent/thaw",
    "Thaws the guest's file systems.",
    |call, ()| {
        let file_systems = call.vm().agent()?.thaw()?;
        Ok(FileSystems { file_systems })
    },
);

pub const SHUTDOWN: Route<(), ()> = Route::post(
    "/v1/agent/shutdown",
    "Has the agent power the guest off. It answers once the agent has been told.",
    |call, ()| Ok(call.vm().agent()?.shutdown()?),
);

impl Client {
    /// Asks the guest's agent how it is.
    pub fn agent(&self) -> Result<Agent, ClientError> {
        self.call_taking(&AGENT, &(), WORK)
    }

    /// The guest's network interfaces, from its agent.
    pub fn interfaces(&self) -> Result<Vec<Interface>, ClientError> {
        self.call_taking(&INTERFACES, &(), WORK)
    }

    /// Has the agent set the guest's clock to the host's.
    pub fn set_clock(&self) -> Result<(), ClientError> {
        self.call_taking(&SET_CLOCK, &(), WORK)
    }

    /// Has the agent freeze the guest's file systems, until [`Client::thaw`].
    pub fn freeze(&self) -> Result<FileSystems, ClientError> {
        self.call_taking(&FREEZE, &(), WORK)
    }

    /// Has the agent let the guest write again.
    pub fn thaw(&self) -> Result<FileSystems, ClientError> {
        self.call_taking(&THAW, &(), WORK)
    }

    /// Has the agent power the guest off, and returns once it has been told.
    pub fn agent_shutdown(&self) -> Result<(), ClientError> {
        self.call_taking(&SHUTDOWN, &(), WORK)
    }
}
