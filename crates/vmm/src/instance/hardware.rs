//! A real machine, as its lifecycle drives it.

use std::thread;
use std::time::{Duration, Instant};

use crate::lifecycle::{Halt, Hardware, Loss};
use crate::machine::Machine;
use crate::resources::Drives;
use crate::vcpu::Vcpu;
use crate::{Error, ErrorKind};

/// How long the disks get to fall idle.
const DISK_PATIENCE: Duration = Duration::from_secs(2);
/// Time for a device to pick up the guest's last requests.
const DISK_POLL: Duration = Duration::from_millis(10);

pub(super) struct RealHardware<'a> {
    pub machine: &'a mut Machine,
    pub drives: &'a Drives,
}

impl Hardware for RealHardware<'_> {
    fn leave(&mut self) {
        self.machine.threads.leave();
    }

    fn enter(&mut self) {
        self.machine.threads.enter();
    }

    fn halt(&mut self, reason: Halt) {
        self.machine.threads.halter.halt(reason);
    }

    fn halt_reason(&self) -> Option<Halt> {
        self.machine.threads.halter.reason()
    }

    fn reboot(&mut self) -> Option<Result<Halt, Error>> {
        let halt = self.machine.threads.halter.take_reboot()?;
        Some(self.machine.reboot().map(|()| halt))
    }

    fn stop_clocks(&mut self) -> Result<(), Error> {
        let Machine {
            clocks, threads, ..
        } = &mut *self.machine;
        (clocks.stop(&threads.vcpus)).map_err(Error::host("read the clocks"))
    }

    fn hold_clocks(&mut self) {
        self.machine.clocks.hold();
    }

    fn start_clocks(&mut self) -> Result<(), Error> {
        let Machine {
            clocks, threads, ..
        } = &mut *self.machine;
        (clocks.go_on(&threads.vcpus)).map_err(Error::host("set the clocks"))?;
        threads.vcpus.iter().for_each(Vcpu::tell_of_pause);
        Ok(())
    }

    fn quiesce(&mut self) {
        self.machine.devices.quiesce();
    }

    fn resume_devices(&mut self) {
        self.machine.threads.halter.forget_disk_failures();
        self.machine.devices.resume();
    }

    fn attempt(&self) -> u64 {
        self.machine.threads.halter.attempt()
    }

    fn disks_fall_idle(&mut self) -> bool {
        let (start, activity) = (Instant::now(), &self.machine.platform.activity);
        while start.elapsed() < DISK_PATIENCE {
            thread::sleep(DISK_POLL);
            if activity.disks().iter().all(|it| it.in_flight == 0) {
                return true;
            }
        }
        false
    }

    fn check_reservations(&mut self) -> Result<(), Loss> {
        self.drives.check_reservations()
    }

    fn recover_reservations(&mut self) -> Result<bool, Loss> {
        self.drives.recover_reservations()
    }

    fn is_pause_wanted(&self) -> bool {
        self.machine.threads.halter.is_pause_wished()
    }

    /// It tries a guest of its own, which a vCPU's thread may not.
    fn blame(&self, what: &str) -> Error {
        match stent_host::stock_kernel_support() {
            Err(unsupported) => Error::new(ErrorKind::Host, format_args!("{what}: {unsupported}")),
            Ok(()) => Error::new(
                ErrorKind::Guest,
                format_args!(
                    "{what}; it has probably jumped outside memory, so check its kernel and its \
                     serial output"
                ),
            ),
        }
    }
}
