//! The guest's balloon.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stent_vmm::Size;

use super::Route;
use crate::{Client, ClientError};

/// How a guest's memory stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Balloon {
    /// Whether the guest has a driver for the balloon. Without one, nothing changes.
    pub has_driver: bool,
    /// All of the guest's RAM.
    pub memory_bytes: u64,
    /// What the guest is asked to keep.
    pub target_bytes: u64,
    /// What it keeps now, by its own word.
    pub actual_bytes: u64,
    /// What of that it could use without swapping, if it says.
    pub available_bytes: Option<u64>,
    /// What of that holds nothing, if it says.
    pub free_bytes: Option<u64>,
    /// All that it has reported as free since the VM started. It may have used some again.
    pub reported_bytes: u64,
}

/// How much of its memory a guest should keep.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BalloonTarget {
    /// At most the guest's RAM, which empties the balloon.
    target_bytes: u64,
}

pub const BALLOON: Route<(), Balloon> = Route::get(
    "/v1/balloon",
    "Tells how much of its memory the guest keeps and needs.",
    |call, ()| {
        let balloon = call.vm().balloon()?;
        Ok(Balloon {
            has_driver: balloon.has_driver,
            memory_bytes: call.vm().memory().bytes(),
            target_bytes: balloon.target,
            actual_bytes: balloon.actual,
            available_bytes: balloon.available,
            free_bytes: balloon.free,
            reported_bytes: balloon.reported,
        })
    },
);

pub const SET_BALLOON: Route<BalloonTarget, ()> = Route::post(
    "/v1/balloon/target",
    "Asks the guest to keep only so much of its memory. It answers before the guest has done so.",
    |call, body| Ok(call.vm().set_balloon(Size::from_bytes(body.target_bytes))?),
);

impl Client {
    /// Tells how much of its memory the guest keeps and needs.
    pub fn balloon(&self) -> Result<Balloon, ClientError> {
        self.call(&BALLOON, &())
    }

    /// Asks the guest to keep only `target` of its memory, and returns at once.
    pub fn set_balloon(&self, target: Size) -> Result<(), ClientError> {
        let target_bytes = target.bytes();
        self.call(&SET_BALLOON, &BalloonTarget { target_bytes })
    }
}
