//! `stent run --incoming`.

use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use stent::{Config, Credentials, Incoming, MigrationAddress, Vm};

use crate::failure::Failure;
use crate::progress::Bar;
use crate::signals::Signals;
use crate::systemd;

const SOURCE_POLL: Duration = Duration::from_millis(20);
const SOURCE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[group(id = "arrival")]
pub struct Arguments {
    /// Wait for the guest from `stent migrate`, at unix:PATH, or at HOST:PORT with --tls
    #[arg(long, value_name = "ADDRESS", conflicts_with = "restore")]
    pub incoming: Option<MigrationAddress>,
    /// The directory with ca.pem, cert.pem and key.pem
    #[arg(long, value_name = "DIR", requires = "incoming")]
    tls: Option<PathBuf>,
    /// Let the source copy its disks to those that the settings name. Each must be missing, a blank
    /// device, or a stale copy that the guest left
    #[arg(long, requires = "incoming")]
    copy_disks: bool,
}

impl Arguments {
    /// Any of the `signals` calls it off, until the handover.
    pub fn receive(
        &self,
        address: &MigrationAddress,
        config: Config,
        signals: &mut Signals,
    ) -> Result<Vm, Failure> {
        let credentials = self.tls.as_ref().map(Credentials::load).transpose()?;
        let incoming = Incoming::listen(address, credentials)?.copy_disks(self.copy_disks);
        let address = incoming.address().unwrap_or(address);
        tracing::info!("waiting for the guest at {address}");
        systemd::status(&format!("Waiting for the guest at {address}"));
        let (mut bar, mut signalled, mut starting) = (None, None, systemd::still_starting());
        let vm = stent::control::receive(incoming, config, |now| {
            starting();
            if now.total > 0 {
                let bar = bar.get_or_insert_with(Bar::of_bytes);
                bar.show(now.step, now.done, now.total);
            }
            signalled = signalled.or(signals.take());
            signalled.map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(()))
        })?;
        systemd::status("Running");
        wait_for_the_socket(&vm, || {
            signalled = signalled.or(signals.take());
            signalled.is_some()
        });
        // It came too late to cancel, so it is for the guest.
        if let Some(signal) = signalled {
            _ = signal_hook::low_level::raise(signal);
        }
        Ok(vm)
    }
}

/// A source in the same directory has the control socket until it ends, and it may be waiting for
/// `--settle`.
fn wait_for_the_socket(vm: &Vm, mut is_signalled: impl FnMut() -> bool) {
    let Some(socket) = vm.directory().map(|it| it.join(stent_control::SOCKET_NAME)) else {
        return;
    };
    let mut start = Some(Instant::now());
    while UnixStream::connect(&socket).is_ok()
        && !is_signalled()
        && vm.wait_timeout(SOURCE_POLL) == Ok(None)
    {
        if start.take_if(|it| it.elapsed() > SOURCE_PATIENCE).is_some() {
            tracing::warn!(
                "the source still has the control socket; end it with `stent migrate DIR --settle \
                 there`"
            );
        }
    }
}
