//! A server with a screen to paint and an input that records.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
pub use stent_testkit::wait_until;
use stent_vnc::testing::Picture;
use stent_vnc::{Address, Input, Options, Screen, Server, TlsFiles};
use tempfile::TempDir;

pub const PATIENCE: Duration = Duration::from_secs(120);
pub const SIZE: (u16, u16) = (333, 131);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Down(u16),
    Up(u16),
    Pointer(u16, u16, u8, i8),
}

pub struct Machine {
    pub picture: Mutex<Picture>,
    /// How often the server has read pixels.
    pub reads: AtomicUsize,
    events: Mutex<Vec<Event>>,
}

impl Machine {
    /// Waits for so many events.
    #[track_caller]
    pub fn take_events(&self, count: usize) -> Vec<Event> {
        wait_until(|| self.events.lock().len() >= count);
        std::mem::take(&mut self.events.lock())
    }
}

impl Screen for Machine {
    fn size(&self) -> (u16, u16) {
        self.picture.lock().size()
    }

    fn read_rows(&self, top: u16, width: u16, pixels: &mut [u32]) {
        self.reads.fetch_add(1, Ordering::Relaxed);
        self.picture.lock().read_rows(top, width, pixels);
        pixels.iter_mut().for_each(|pixel| *pixel |= 0xA5 << 24);
    }
}

impl Input for Machine {
    fn key(&self, code: u16, down: bool) {
        let event = if down { Event::Down } else { Event::Up };
        self.events.lock().push(event(code));
    }

    fn pointer(&self, x: u16, y: u16, buttons: u8, wheel: i8) {
        let event = Event::Pointer(x, y, buttons, wheel);
        self.events.lock().push(event);
    }
}

pub struct Fixture {
    pub server: Server,
    pub machine: Arc<Machine>,
    _directory: TempDir,
}

impl Fixture {
    /// On a Unix socket, without security.
    pub fn new() -> Self {
        Self::with(|_, _| {})
    }

    pub fn with(configure: impl FnOnce(&mut Options, &Path)) -> Self {
        let directory = TempDir::new().unwrap();
        let mut options = options(directory.path());
        configure(&mut options, directory.path());
        let machine = Arc::new(Machine {
            picture: Mutex::new(pattern(SIZE)),
            reads: AtomicUsize::new(0),
            events: Mutex::default(),
        });
        let mut server = Server::bind(&options).unwrap();
        server.start(machine.clone(), machine.clone()).unwrap();
        Self {
            server,
            machine,
            _directory: directory,
        }
    }
}

pub fn options(directory: &Path) -> Options {
    Options {
        address: Address::Unix(directory.join("vnc.sock")),
        name: "test".into(),
        tls: None,
        password_file: None,
    }
}

pub fn free_loopback_port() -> Address {
    "localhost::0".parse().unwrap()
}

pub fn set_password(options: &mut Options, directory: &Path, contents: impl AsRef<[u8]>) {
    let path = directory.join("password");
    std::fs::write(&path, contents).unwrap();
    options.password_file = Some(path);
}

/// A self-signed certificate for loopback, made as the manual says.
pub fn certificate(directory: &Path) -> Option<TlsFiles> {
    let openssl = stent_testkit::require_program("openssl", "openssl")?;
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
        -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1 -keyout vnc.key -out vnc.crt";
    let mut command = Command::new(openssl);
    command.args(arguments.split(' ')).current_dir(directory);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    Some(TlsFiles {
        certificate: directory.join("vnc.crt"),
        key: directory.join("vnc.key"),
    })
}

/// Neighbouring 64-pixel columns suit different forms of ZRLE's tiles, and some are black.
pub fn pattern((width, height): (u16, u16)) -> Picture {
    let scramble = |seed: u32| (seed ^ seed >> 7).wrapping_mul(0x9E37_79B1) >> 8;
    let pixel = |x: u32, y: u32| {
        let (noise, position) = (scramble(scramble(y << 16 | x)), y * 64 + x % 64);
        scramble(match (x / 64 + y / 32) % 10 {
            0 => 0,
            1 => 1,
            2 => noise % 2,
            3 => noise % 4,
            4 => noise % 16,
            5 => noise % 127,
            6 => noise,
            7 => position / 3,
            8 => position / 256,
            _ => position / 5 % 40,
        })
    };
    let rows = (0..height.into()).flat_map(|y| (0..width.into()).map(move |x| pixel(x, y)));
    Picture {
        width,
        height,
        pixels: rows.collect(),
    }
}

/// Whether each channel is within `tolerance` of the original.
pub fn resembles(picture: &Picture, original: &Picture, tolerance: u8) -> bool {
    let close = |(left, right): (&u32, &u32)| {
        let mut channels = left.to_le_bytes().into_iter().zip(right.to_le_bytes());
        channels.all(|(left, right)| left.abs_diff(right) <= tolerance)
    };
    picture.size() == original.size() && picture.pixels.iter().zip(&original.pixels).all(close)
}

pub fn decode_png(file: &[u8]) -> Picture {
    let decoder = png::Decoder::new(std::io::Cursor::new(file));
    let mut reader = decoder.read_info().unwrap();
    let mut bytes = vec![0; reader.output_buffer_size().unwrap()];
    let frame = reader.next_frame(&mut bytes).unwrap();
    let pixels = bytes.chunks(frame.color_type.samples());
    Picture {
        width: frame.width as u16,
        height: frame.height as u16,
        pixels: (pixels.map(|rgb| u32::from_be_bytes([0, rgb[0], rgb[1], rgb[2]]))).collect(),
    }
}
