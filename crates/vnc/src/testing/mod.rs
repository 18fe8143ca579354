//! A real VNC client for tests: libvncclient, behind a few lines of C that are built on the spot.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::{Address, Screen};

const PATIENCE: Duration = Duration::from_secs(300);

/// X11 key symbols. That of a printable ASCII character is its code.
pub mod keysym {
    pub const TAB: u32 = 0xFF09;
    pub const ENTER: u32 = 0xFF0D;
    pub const ESCAPE: u32 = 0xFF1B;
    pub const DOWN: u32 = 0xFF54;
    pub const SHIFT: u32 = 0xFFE1;
    pub const CONTROL: u32 = 0xFFE3;
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// In libvncclient's words, such as `zrle` or `raw`.
    pub encodings: &'static str,
    /// 8, 16 or 32.
    pub bits_per_pixel: u8,
    /// The PEM certificate to trust.
    pub authority: PathBuf,
    pub password: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            encodings: "zrle",
            bits_per_pixel: 32,
            authority: PathBuf::new(),
            password: String::new(),
        }
    }
}

/// The built client.
pub struct Program(TempDir);

impl Program {
    /// Skips the test if the compiler or the library is missing.
    pub fn build() -> Option<Self> {
        let compiler = stent_testkit::require_program("cc", "gcc")?;
        if fs::metadata("/usr/include/rfb/rfbclient.h").is_err() {
            stent_testkit::skip("libvncclient is missing; install libvncserver-dev");
            return None;
        }
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("viewer.c"), include_str!("viewer.c")).unwrap();
        let status = Command::new(compiler)
            .args(["-O1", "-o", "viewer", "viewer.c", "-lvncclient"])
            .current_dir(&directory)
            .status();
        assert!(status.unwrap().success(), "the viewer doesn't build");
        Some(Self(directory))
    }

    /// Returns once the viewer has the whole screen, or with libvncclient's log if it can't.
    pub fn connect(&self, address: &Address, settings: &Settings) -> Result<Viewer, String> {
        let mut command = Command::new(self.0.path().join("viewer"));
        match address {
            Address::Unix(path) => command.arg(path).arg("0"),
            Address::Tcp(address) => {
                command.args([address.ip().to_string(), address.port().to_string()])
            }
        };
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut child = command
            .args([settings.encodings, &settings.bits_per_pixel.to_string()])
            .arg(&settings.authority)
            .arg(&settings.password)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut viewer = Viewer {
            child,
            answers,
            log,
        };
        viewer.try_picture("full")?;
        Ok(viewer)
    }
}

/// Its methods panic if the connection fails. Dropping it cuts the connection.
pub struct Viewer {
    child: Child,
    answers: BufReader<ChildStdout>,
    log: tempfile::NamedTempFile,
}

impl Viewer {
    pub fn key(&mut self, keysym: u32, down: bool) {
        self.ask(&format!("key {keysym} {}", u8::from(down)))
            .unwrap();
    }

    pub fn press(&mut self, keysym: u32) {
        self.key(keysym, true);
        self.key(keysym, false);
    }

    /// Sends each character's symbol, and leaves Shift to the server.
    pub fn type_text(&mut self, text: &str) {
        for character in text.chars() {
            match character {
                '\n' => self.press(keysym::ENTER),
                _ => self.press(character.into()),
            }
        }
    }

    /// Sends QEMU's key event. `number` is a set 1 make code, plus 0x80 for an extended key.
    pub fn scan_code(&mut self, number: u8, down: bool) {
        self.ask(&format!("scan {number} {}", u8::from(down)))
            .unwrap();
    }

    /// The bits of `mask` are left, middle, right, wheel up and wheel down.
    pub fn pointer(&mut self, x: u16, y: u16, mask: u8) {
        self.ask(&format!("pointer {x} {y} {mask}")).unwrap();
    }

    /// Asks for the whole screen afresh.
    pub fn picture(&mut self) -> Picture {
        self.try_picture("full").unwrap()
    }

    /// Follows incremental updates until the picture is as wanted.
    #[track_caller]
    pub fn wait_for(&mut self, mut wanted: impl FnMut(&Picture) -> bool) -> Picture {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let picture = self.try_picture("poll").unwrap();
            if wanted(&picture) {
                return picture;
            }
            assert!(Instant::now() < deadline, "the picture never came");
        }
    }

    /// What libvncclient has said so far.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    fn try_picture(&mut self, command: &str) -> Result<Picture, String> {
        let (width, height) = self.ask(command)?;
        let mut bytes = vec![0; 4 * usize::from(width) * usize::from(height)];
        self.answers.read_exact(&mut bytes).unwrap();
        let pixels = bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes);
        Ok(Picture {
            width,
            height,
            pixels: pixels.collect(),
        })
    }

    fn ask(&mut self, command: &str) -> Result<(u16, u16), String> {
        // If the viewer has gone, the missing answer says so.
        _ = writeln!(self.child.stdin.as_ref().unwrap(), "{command}");
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        let (width, height) = answer.trim().split_once(' ').ok_or_else(|| self.log())?;
        Ok((width.parse().unwrap(), height.parse().unwrap()))
    }
}

impl Drop for Viewer {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// As a [`Screen`], it can go to [`crate::screenshot_png`].
#[derive(Clone, PartialEq, Eq)]
pub struct Picture {
    pub width: u16,
    pub height: u16,
    /// `0xRRGGBB`, row by row.
    pub pixels: Vec<u32>,
}

impl Screen for Picture {
    fn size(&self) -> (u16, u16) {
        (self.width, self.height)
    }

    fn read_rows(&self, top: u16, width: u16, pixels: &mut [u32]) {
        pixels.fill(0);
        let visible = usize::from(width.min(self.width));
        let rows = self.pixels.chunks(self.width.into()).skip(top.into());
        for (target, row) in pixels.chunks_mut(width.into()).zip(rows) {
            target[..visible].copy_from_slice(&row[..visible]);
        }
    }
}
