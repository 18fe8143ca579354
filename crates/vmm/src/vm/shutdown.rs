//! Asking a guest to shut down, and insisting.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use crate::lifecycle::{Halt, Inbox, Request};
use crate::{Error, ErrorKind, Exit, Pause, Vm};

/// A guest that is still booting, or whose screen is asleep, ignores a press.
const BUTTON_INTERVAL: Duration = Duration::from_secs(5);
/// How long a VM may take to end once its power is cut.
const CLOSING: Duration = Duration::from_secs(30);
/// How often the caller may call it off.
const TICK: Duration = Duration::from_millis(100);

impl Vm {
    /// The `stop-timeout` setting: how long the guest should get in [`Vm::shutdown`].
    pub fn stop_timeout(&self) -> Duration {
        self.overview().config.lock().spec.stop_timeout()
    }

    /// Presses the power button every five seconds until the guest ends. From the second press, or
    /// halfway if that is sooner, it asks the guest's [agent](Vm::agent) too. Only after `timeout`
    /// does it cut the power, and the result is then [`Exit::Stopped`].
    ///
    /// A guest that was paused on request or for a disk is resumed, so that it can answer. One in a
    /// [`Pause::Unsettled`] may not run, so its power is cut at once. If hung storage then keeps the
    /// VM from ending, the result is an [`ErrorKind::Busy`], and [`Vm::wait`] tells when it has.
    pub fn shutdown(&self, timeout: Duration) -> Result<Exit, Error> {
        self.shutdown_unless(timeout, || ControlFlow::Continue(()))
    }

    /// Like [`Vm::shutdown`], but it calls `go_on` ten times a second. If that breaks, the power
    /// stays on, and the result is an [`ErrorKind::Cancelled`].
    pub fn shutdown_unless(
        &self,
        timeout: Duration,
        mut go_on: impl FnMut() -> ControlFlow<()>,
    ) -> Result<Exit, Error> {
        let (start, mut presses, mut asked) = (Instant::now(), 0, false);
        while let Some(left) = timeout
            .checked_sub(start.elapsed())
            .filter(|it| !it.is_zero())
        {
            if self.paused() == Some(Pause::Unsettled) {
                break;
            }
            if start.elapsed() >= BUTTON_INTERVAL * presses {
                self.wake_and_press();
                presses += 1;
            }
            // This never waits, so an agent that is absent or stuck costs no time.
            if !asked && start.elapsed() >= BUTTON_INTERVAL.min(timeout / 2) {
                asked = self.agent().is_ok_and(|agent| agent.try_shutdown());
            }
            if let Some(exit) = self.wait_timeout(left.min(TICK))? {
                return Ok(exit);
            }
            if go_on().is_break() {
                let message = "the shutdown was called off, and the power stays on";
                return Err(Error::new(ErrorKind::Cancelled, message));
            }
        }
        self.supervisor.halter.halt(Halt::Stop);
        let cut = Instant::now();
        loop {
            if let Some(exit) = self.wait_timeout(TICK)? {
                return Ok(exit);
            }
            // Freeing a large guest's memory takes a while, with nothing wrong.
            if cut.elapsed() > CLOSING || self.stuck().iter().any(|it| it.disk.is_some()) {
                self.check_supervisor("the power is cut, but the VM's files are not free yet")?;
            }
        }
    }

    fn wake_and_press(&self) {
        // Without waiting, as the deadline holds however busy the supervisor is.
        self.supervisor.queue.post(Request::Wake);
        self.press_power_button();
    }
}
