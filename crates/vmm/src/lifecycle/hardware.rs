//! What a lifecycle does to a machine. Tests have one without KVM.

use super::request::Halt;
use crate::Error;

pub(crate) trait Hardware {
    /// Brings the vCPUs out of the guest, if they are in it.
    fn leave(&mut self);

    /// Lets them in, if they are out.
    fn enter(&mut self);

    fn halt(&mut self, reason: Halt);

    fn halt_reason(&self) -> Option<Halt>;

    /// Carries out the reboot that the vCPUs have halted for, if any. They are out.
    fn reboot(&mut self) -> Option<Result<Halt, Error>>;

    /// The vCPUs are out, here and for the clocks and devices below.
    fn stop_clocks(&mut self) -> Result<(), Error>;

    /// Keeps the guest's clocks from counting the stop that they are in, however brief.
    fn hold_clocks(&mut self);

    fn start_clocks(&mut self) -> Result<(), Error>;

    /// Waits for the devices' work in flight.
    fn quiesce(&mut self);

    /// They try again what the host has failed.
    fn resume_devices(&mut self);

    /// How often the devices have retried or dropped the disk requests that they held.
    fn attempt(&self) -> u64;

    /// Whether the disks finish their requests within a short while.
    fn disks_fall_idle(&mut self) -> bool;

    /// A guest that is not running meets no error that would tell of a loss.
    fn check_reservations(&mut self) -> Result<(), Loss>;

    /// After a disk's failure: whether a reservation was the cause, and now covers every path.
    fn recover_reservations(&mut self) -> Result<bool, Loss>;

    /// Whether a request for a pause is waiting its turn.
    fn is_pause_wanted(&self) -> bool;

    /// Whose fault it is that KVM could not run the guest on.
    fn blame(&self, what: &str) -> Error;
}

/// What has become of a disk's reservation.
#[derive(Clone, Debug)]
pub(crate) enum Loss {
    /// Another host has taken the disk over.
    Fenced(Error),
    Lapsed {
        serial: String,
        cause: String,
    },
}
