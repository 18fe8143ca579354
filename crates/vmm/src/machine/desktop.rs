//! The screen and the pointer, and the VNC server that shows them.

use std::sync::Arc;

use stent_devices::display::Vga;
use stent_devices::i8042::I8042;
use stent_devices::usb::Tablet;
use stent_vnc::{Address, Input, Options, Screen, Server, TlsFiles};

use crate::spec::{Config, Spec};
use crate::{Error, ErrorKind, Vnc};

const DEFAULT_SIZE: (u16, u16) = (1280, 800);

/// The size that the monitor asks for, if the VM has one.
pub(super) fn screen_size(settings: &Spec) -> Option<(u16, u16)> {
    let wanted = settings.kernel.is_none() || matches!(settings.vnc, Some(Vnc(Some(_))));
    settings
        .display
        .map_or(wanted.then_some(DEFAULT_SIZE), |display| display.0)
}

fn wanted_address(settings: &Config) -> Option<Address> {
    match (&settings.spec.vnc, &settings.directory) {
        (Some(Vnc(address)), _) => address.clone(),
        (None, Some(directory)) if screen_size(&settings.spec).is_some() => {
            Some(Address::Unix(directory.join("vnc.sock")))
        }
        _ => None,
    }
}

/// Where the server listens, or will once a migration's source has ended.
pub(super) fn address(settings: &Config, server: Option<&Server>) -> Option<String> {
    let inherited = || wanted_address(settings).filter(|_| settings.is_incoming());
    let address = server.map(|it| it.address().clone()).or_else(inherited);
    address.as_ref().map(Address::to_string)
}

/// Leaves out a server whose address a migration's source may have. A socket that another host
/// listens on looks dead, and must not be cleared away.
pub(super) fn listen_unless_inherited(settings: &Config) -> Result<Option<Server>, Error> {
    if !settings.is_incoming() {
        return listen(settings);
    }
    if matches!(wanted_address(settings), Some(Address::Unix(path)) if path.exists()) {
        return Ok(None);
    }
    match listen(settings) {
        Err(error) if error.kind() == ErrorKind::Busy => Ok(None),
        other => other,
    }
}

/// Takes the server's address, so that a busy one is found before the guest starts.
pub(super) fn listen(settings: &Config) -> Result<Option<Server>, Error> {
    let Some(address) = wanted_address(settings) else {
        return Ok(None);
    };
    if screen_size(&settings.spec).is_none() {
        return Err(Error::config(
            "VNC has no screen to show; remove `vnc`, or `display = \"none\"`",
        ));
    }
    let tls = match (
        &settings.spec.vnc_tls_certificate,
        &settings.spec.vnc_tls_key,
    ) {
        (Some(certificate), key) => Some(TlsFiles {
            certificate: certificate.clone(),
            key: key.as_ref().unwrap_or(certificate).clone(),
        }),
        (None, Some(_)) => {
            return Err(Error::config(
                "`vnc-tls-key` needs a certificate; set `vnc-tls-certificate`",
            ));
        }
        (None, None) => None,
    };
    let name = settings
        .directory
        .as_ref()
        .and_then(|directory| directory.file_name());
    let options = Options {
        address,
        name: name.map_or("stent".into(), |name| name.to_string_lossy().into()),
        tls,
        password_file: settings.spec.vnc_password_file.clone(),
    };
    match Server::bind(&options) {
        // The directory is read-only or its path too long, and no one asked for VNC.
        Err(error @ stent_vnc::Error::Listen { .. }) if settings.spec.vnc.is_none() => {
            tracing::warn!("the VM runs without VNC until `vnc` is set: {error}");
            Ok(None)
        }
        bound => bound.map(Some).map_err(explain),
    }
}

pub(super) fn serve(
    server: &mut Server,
    vga: Arc<Vga>,
    keyboard: Arc<I8042>,
    tablet: Tablet,
) -> Result<(), Error> {
    server
        .start(screen(vga), Arc::new(Controls { keyboard, tablet }))
        .map_err(explain)
}

fn explain(error: stent_vnc::Error) -> Error {
    let kind = match error {
        stent_vnc::Error::Busy(_) => ErrorKind::Busy,
        stent_vnc::Error::Start(_) => ErrorKind::Host,
        _ => ErrorKind::Config,
    };
    Error::new(kind, error)
}

pub(super) fn screen(vga: Arc<Vga>) -> Arc<dyn Screen> {
    Arc::new(VgaScreen(vga))
}

struct VgaScreen(Arc<Vga>);

impl Screen for VgaScreen {
    fn size(&self) -> (u16, u16) {
        self.0.size()
    }

    fn read_rows(&self, top: u16, width: u16, pixels: &mut [u32]) {
        self.0.read_rows(top, width, pixels);
    }
}

struct Controls {
    keyboard: Arc<I8042>,
    tablet: Tablet,
}

impl Input for Controls {
    fn key(&self, code: u16, down: bool) {
        self.keyboard.key(code, down);
    }

    fn pointer(&self, x: u16, y: u16, buttons: u8, wheel: i8) {
        self.tablet.pointer(x, y, buttons, wheel);
    }
}
