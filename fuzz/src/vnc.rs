//! The VNC server on a Unix socket: the handshakes, with and without TLS, and a viewer's messages.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::{fs, mem};

use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use stent_vnc::{Address, Options, POINTER_MAX, Screen, Server, TlsFiles};

use crate::{Input, scratch};

const PASSWORD: &[u8] = b"secret";
const VERSIONS: [&[u8]; 3] = [b"RFB 003.008\n", b"RFB 003.007\n", b"RFB 003.003\n"];
const X509_NONE: u32 = 260;
const X509_VNC: u32 = 261;
const X509_PLAIN: u32 = 262;
const ENCODINGS: [i32; 6] = [16, 0, -223, -258, -308, 7];
const SIZES: [(u16, u16); 5] = [(70, 66), (8, 1), (130, 17), (1, 200), (64, 64)];
const FULL_UPDATE: [u8; 10] = [3, 0, 0, 0, 0, 0, 0xFF, 0xFF, 0xFF, 0xFF];

/// A key with its certificate, and a client that trusts that.
static TLS: LazyLock<(Vec<u8>, Arc<ClientConfig>)> = LazyLock::new(|| {
    let request = "req -x509 -newkey ed25519 -nodes -keyout - -subj /CN=stent \
                   -addext subjectAltName=DNS:stent -addext basicConstraints=CA:FALSE";
    let mut openssl = Command::new("openssl");
    let pem = openssl
        .args(request.split_whitespace())
        .output()
        .unwrap()
        .stdout;
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(&pem).unwrap())
        .unwrap();
    #[expect(deprecated, reason = "the server has the same provider")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = config.with_root_certificates(roots).with_no_client_auth();
    (pem, config.into())
});

/// A guest whose picture follows the pointer: its size, its number of colours and its runs.
#[derive(Default)]
struct Desktop {
    pointer: Mutex<Option<(u16, u16)>>,
    /// Those that are down, once any has been.
    keys: Mutex<Option<BTreeSet<u16>>>,
}

impl Screen for Desktop {
    fn size(&self) -> (u16, u16) {
        let (x, _) = self.pointer.lock().unwrap_or_default();
        SIZES[usize::from(x) % SIZES.len()]
    }

    fn read_rows(&self, top: u16, width: u16, pixels: &mut [u32]) {
        let (x, y) = self.pointer.lock().unwrap_or_default();
        let colours = [1, 2, 4, 16, 100, 5000][usize::from(y) % 6];
        let run = [1, 3, 300][usize::from(x / 8) % 3];
        for (index, pixel) in (u32::from(top) * u32::from(width)..).zip(pixels) {
            *pixel = (index / run % colours).wrapping_mul(0x0035_A7C9);
        }
    }
}

impl stent_vnc::Input for Desktop {
    fn key(&self, code: u16, down: bool) {
        let mut keys = self.keys.lock();
        match down {
            true => keys.get_or_insert_default().insert(code),
            false => keys.get_or_insert_default().remove(&code),
        };
    }

    fn pointer(&self, x: u16, y: u16, _: u8, _: i8) {
        assert!(x.max(y) <= POINTER_MAX);
        *self.pointer.lock() = Some((x, y));
    }
}

pub fn run(input: &mut Input<'_>) {
    let directory = scratch::directory();
    let path = |name| directory.path().join(name);
    let (has_tls, has_password) = (input.one_in(8), input.one_in(4));
    let write = |name, contents| {
        fs::write(path(name), contents)
            .map(|()| path(name))
            .unwrap()
    };
    let options = Options {
        address: Address::Unix(path("socket")),
        name: "stent".into(),
        tls: has_tls.then(|| TlsFiles {
            certificate: write("tls.pem", &TLS.0[..]),
            key: path("tls.pem"),
        }),
        password_file: has_password.then(|| write("password", PASSWORD)),
    };
    let (mut server, desktop) = (Server::bind(&options).unwrap(), Arc::<Desktop>::default());
    server.start(desktop.clone(), desktop.clone()).unwrap();

    let mut socket = UnixStream::connect(path("socket")).unwrap();
    _ = match has_tls {
        true => talk_in_tls(input, &mut socket, has_password),
        false => {
            let greeting = greeting(input, 1 + u8::from(has_password));
            let proof = vec![0; 16 * usize::from(has_password)];
            socket.write_all(&[greeting, proof, session(input)].concat())
        }
    };
    _ = socket.shutdown(Shutdown::Write);
    _ = io::copy(&mut socket, &mut io::sink());
    if !has_tls && !has_password {
        check_still_serves(&path("socket"));
    }
    drop(server);

    let (keys, has_moved) = (
        mem::take(&mut *desktop.keys.lock()),
        desktop.pointer.lock().is_some(),
    );
    input.reach_if(keys.is_some(), "a key");
    input.reach_if(has_moved, "a pointer");
    input.reach_if(has_moved && has_tls, "a session in TLS");
    assert!(keys.unwrap_or_default().is_empty(), "a key stays down");
    let is_locked = has_password && !has_tls;
    assert!(!(is_locked && has_moved), "a viewer got past the password");
}

fn greeting(input: &mut Input<'_>, security: u8) -> Vec<u8> {
    let version = input.pick(&[0, 0, 0, 1, 2]);
    let mut bytes = VERSIONS[version].to_vec();
    bytes.extend((version != 2).then_some(security));
    input.damage(16, &mut bytes);
    bytes
}

fn talk_in_tls(
    input: &mut Input<'_>,
    socket: &mut UnixStream,
    has_password: bool,
) -> io::Result<()> {
    let subtype = match has_password {
        true => input.pick(&[X509_PLAIN, X509_PLAIN, X509_VNC]),
        false => X509_NONE,
    };
    let clear = [VERSIONS[0], &[19, 0, 2], &subtype.to_be_bytes()].concat();
    let mut damaged = clear.clone();
    input.damage(8, &mut damaged);
    socket.write_all(&damaged)?;
    if damaged != clear {
        return socket.write_all(input.bytes(64));
    }
    // The version, the security, VeNCrypt's version, the subtypes, and the consent to ours.
    socket.read_exact(&mut vec![
        0;
        12 + 2 + 2 + 6 + 4 * usize::from(has_password) + 1
    ])?;
    let proof = match subtype {
        X509_PLAIN => {
            let lengths = [1, PASSWORD.len() as u32].map(u32::to_be_bytes);
            let mut proof = [lengths.as_flattened(), b"u", PASSWORD].concat();
            input.damage(2, &mut proof);
            proof
        }
        X509_VNC => vec![0; 16],
        _ => Vec::new(),
    };
    let mut tls = ClientConnection::new(TLS.1.clone(), "stent".try_into().unwrap()).unwrap();
    let mut stream = rustls::Stream::new(&mut tls, socket);
    stream.write_all(&[proof, session(input)].concat())?;
    stream.flush()
}

fn session(input: &mut Input<'_>) -> Vec<u8> {
    let mut bytes = vec![1];
    while input.has_more() {
        let mut message = message(input);
        input.damage(64, &mut message);
        bytes.extend(message);
    }
    bytes
}

fn message(input: &mut Input<'_>) -> Vec<u8> {
    let word = |input: &mut Input<'_>| {
        let value = input.below(140);
        (input.usually(value) as u16).to_be_bytes()
    };
    match input.below(16) {
        0 => {
            let formats = [
                [32, 24, 0, 1, 0, 255, 0, 255, 0, 255, 16, 8, 0],
                [32, 24, 1, 1, 0, 255, 0, 255, 0, 255, 24, 16, 8],
                [32, 30, 0, 1, 3, 255, 3, 255, 3, 255, 20, 10, 0],
                [16, 16, 1, 1, 0, 31, 0, 63, 0, 31, 11, 5, 0],
                [8, 8, 0, 1, 0, 7, 0, 7, 0, 3, 0, 3, 6],
                [8, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
            ];
            let mut format = input.pick(&formats);
            input.damage(4, &mut format);
            [&[0; 4][..], &format, &[0; 3]].concat()
        }
        1 | 2 => {
            let count = input.byte() % 5;
            let list = (0..count).flat_map(|_| input.pick(&ENCODINGS).to_be_bytes());
            [2, 0, 0, count].into_iter().chain(list).collect()
        }
        3 => FULL_UPDATE.into(),
        4..7 => [
            [3, input.byte() % 2],
            word(input),
            word(input),
            word(input),
            word(input),
        ]
        .concat(),
        7..11 => {
            let keysym = input.pick(&[0, 0, 0xFF00, 0xFE00, 0x0100_0000]) | input.bits(1) as u32;
            let (down, keysym) = (input.byte() % 2, keysym.to_be_bytes());
            match input.one_in(3) {
                true => [[255, 0, 0, down], keysym, [0, 0, 0, input.byte()]].concat(),
                false => [[4, down, 0, 0], keysym].concat(),
            }
        }
        11..14 => [[5, input.byte()], word(input), word(input)].concat(),
        14 => {
            let text = input.bytes(8);
            [&[6, 0, 0, 0, 0, 0, 0, text.len() as u8], text].concat()
        }
        _ => [&[251, 0, 0, 9, 0, 9, 1, 0][..], &[0; 16]].concat(),
    }
}

fn check_still_serves(path: &Path) {
    let mut socket = UnixStream::connect(path).unwrap();
    (socket.write_all(&[VERSIONS[0], &[1, 1], &FULL_UPDATE].concat())).unwrap();
    // The handshake, the screen's description, and the start of an update with pixels.
    let mut bytes = [0; 18 + 29 + 4];
    socket.read_exact(&mut bytes).unwrap();
    assert!(matches!(bytes, [.., 0, 0, 0, 1..=255]));
}
