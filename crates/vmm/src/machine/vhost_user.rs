//! Connecting a machine's vhost-user adapters to their backends.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{self, Path};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use stent_boot::firmware::BootDevice;
use stent_devices::Platform;
use stent_devices::virtio::VirtioPci;
use stent_devices::virtio::vhost_user::{self, Backend, Controller, Dialer, MAX_REQUEST_QUEUES};

use super::devices::Devices;
use super::slot;
use crate::spec::{Spec, VhostUserSpec};
use crate::supervisor::Inbox;
use crate::vcpu::Halt;
use crate::{Error, ErrorKind, Vm};

/// The most that every backend takes.
const DEFAULT_QUEUE_SIZE: u16 = 128;
const QUEUE_SIZES: RangeInclusive<u16> = 16..=1024;
/// As many as SPDK has.
const BOOT_TARGETS: u8 = 8;

/// Adapters whose backends have answered.
pub(super) struct Adapters(Vec<Controller>);

impl Adapters {
    pub fn connect(settings: &Spec, inbox: &Inbox) -> Result<Self, Error> {
        let wanted = &settings.vhost_user_scsi;
        if wanted.len() > slot::MAX_VHOST_USER {
            return Err(Error::config(format_args!(
                "a VM can't have {} vhost-user-scsi adapters; keep at most {}",
                wanted.len(),
                slot::MAX_VHOST_USER
            )));
        }
        // A backend may end with its first connection, so it gets none for settings that are wrong.
        wanted.iter().try_for_each(check)?;
        let vcpus = settings.cpus.vcpus();
        let connect = |(index, wanted)| adapter(index, wanted, vcpus, inbox.clone());
        let adapters = wanted.iter().enumerate().map(connect);
        adapters.collect::<Result<_, _>>().map(Self)
    }

    pub fn plug(self, platform: &Platform, devices: &mut Devices) -> Result<(), Error> {
        for (index, adapter) in self.0.into_iter().enumerate() {
            let adapter = VirtioPci::new(platform, slot::vhost_user(index), adapter);
            devices.add(adapter.map_err(Error::host("start vhost-user-scsi"))?);
        }
        Ok(())
    }
}

impl Vm {
    /// `work` is as in "saved".
    pub(crate) fn refuse_vhost_user(&self, work: &str) -> Result<(), Error> {
        if !self.panel.has_vhost_user {
            return Ok(());
        }
        Err(Error::config(format_args!(
            "a VM with a vhost-user-scsi adapter can't be {work}, as its backend has the disks \
             and part of its state; shut the guest down, and copy the disks with the backend's tools"
        )))
    }
}

/// Puts the adapters after the disks and before the CDs. Only a backend knows which targets exist.
pub(super) fn add_to_boot_order(settings: &Spec, mut order: Vec<BootDevice>) -> Vec<BootDevice> {
    let targets = (0..settings.vhost_user_scsi.len()).flat_map(|index| {
        (0..BOOT_TARGETS).map(move |target| BootDevice::Scsi {
            slot: slot::vhost_user(index).slot,
            target,
            lun: 0,
        })
    });
    let after_disks = settings.disks.len().min(order.len());
    order.splice(after_disks..after_disks, targets);
    order
}

fn check(wanted: &VhostUserSpec) -> Result<(), Error> {
    let fits = |size: &u16| size.is_power_of_two() && QUEUE_SIZES.contains(size);
    if let Some(size) = wanted.queue_size.filter(|size| !fits(size)) {
        return Err(Error::config(format_args!(
            "a queue can't have {size} entries; set `queue-size` to a power of two from {} to {}",
            QUEUE_SIZES.start(),
            QUEUE_SIZES.end()
        )));
    }
    match wanted.queues {
        None | Some(1..=MAX_REQUEST_QUEUES) => Ok(()),
        Some(queues) => Err(Error::config(format_args!(
            "vhost-user-scsi can't have {queues} queues; set `queues` to 1 to {MAX_REQUEST_QUEUES}"
        ))),
    }
}

fn adapter(
    index: usize,
    wanted: &VhostUserSpec,
    vcpus: u32,
    inbox: Inbox,
) -> Result<Controller, Error> {
    let name = wanted.path.display().to_string();
    let unreachable = |error: io::Error| {
        let remedy = match error.kind() {
            io::ErrorKind::PermissionDenied => "give this user write access to its socket",
            _ => "start it first, or correct the path",
        };
        Error::config(format_args!(
            "can't connect to the vhost-user backend at {name}: {error}; {remedy}"
        ))
    };
    // The process may change its directory before the backend restarts.
    let path = path::absolute(&wanted.path).map_err(unreachable)?;
    let backend = Backend::connect(connect(&path).map_err(unreachable)?).map_err(|error| {
        let message = format_args!(
            "the vhost-user backend at {name} {error}; check that it is a SCSI backend, and that \
             no other VM uses it"
        );
        Error::new(ErrorKind::Host, message)
    })?;

    let offered = backend.request_queues();
    let request_queues = wanted.queues.unwrap_or(vcpus.min(offered.into()) as u16);
    if request_queues > offered {
        return Err(Error::config(format_args!(
            "the vhost-user backend at {name} can't serve {request_queues} queues; set `queues` \
             to at most {offered}, or remove it"
        )));
    }
    let peril = Error::new(
        ErrorKind::Host,
        format_args!(
            "the guest has reset its adapter while the vhost-user backend at {name} hangs with its \
             requests, which could then corrupt its memory or its disks; kill the backend, and start \
             both again"
        ),
    );
    let supervisor = inbox.clone();
    let end = move || {
        let failure = Halt::Failure(peril.clone());
        supervisor.post(move |machine| machine.halter().halt(failure));
    };
    let settings = vhost_user::Settings {
        index,
        backend_name: name,
        request_queues,
        queue_size: wanted.queue_size.unwrap_or(DEFAULT_QUEUE_SIZE),
    };
    let dialer: Dialer = Box::new(move |answer| {
        let path = path.clone();
        inbox.post(move |_| answer(connect(&path)));
    });
    Ok(Controller::new(settings, backend, dialer).on_unsafe_reset(end))
}

/// Fails at once if the backend's backlog is full.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // An address holds only 108 bytes of a path.
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let address = SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    net::connect(&socket, &address)?;
    let socket = UnixStream::from(socket);
    socket.set_nonblocking(false)?;
    Ok(socket)
}
