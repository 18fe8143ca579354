//! The screen, the keyboard and the pointer, as the VNC server sees them.

use std::sync::Arc;

use stent_devices::display::Vga;
use stent_devices::i8042::I8042;
use stent_devices::usb::Tablet;
use stent_vnc::{Input, Screen, Server};

use super::devices::Devices;
use crate::Error;
use crate::resources::screen::explain;

pub(super) fn serve(server: &mut Server, devices: &Devices) -> Result<(), Error> {
    let (Some(vga), Some(tablet)) = (devices.find(), devices.wired.get().cloned()) else {
        return Ok(());
    };
    let keyboard = devices.fixed();
    (server.start(screen(vga), Arc::new(Controls { keyboard, tablet }))).map_err(explain)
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
