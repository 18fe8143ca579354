//! Who can connect, and what the user is told when a server can't start.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use stent_vnc::testing::{Program, Settings};
use stent_vnc::{Address, Error, Options, Server, TlsFiles};
use tempfile::TempDir;

use crate::support::{
    Event, Fixture, SIZE, certificate, free_loopback_port, options, pattern, set_password,
    wait_until,
};
use crate::wire::Wire;

#[track_caller]
fn assert_refused(options: &Options, words: &str) {
    let message = Server::bind(options).err().unwrap().to_string();
    assert!(message.contains(words), "{message}");
}

fn with_password(password: &str) -> Settings {
    Settings {
        password: password.into(),
        ..Settings::default()
    }
}

#[test]
fn other_hosts_need_both_tls_and_a_password() {
    let directory = TempDir::new().unwrap();
    // The files don't exist, and the refusal comes before anything is opened or bound.
    let file = directory.path().join("absent");
    let tls = TlsFiles {
        certificate: file.clone(),
        key: file.clone(),
    };
    for address in ["0.0.0.0::0", "[::]::0"] {
        for (tls, password_file, missing) in [
            (None, None, "its key and a password file"),
            (Some(tls.clone()), None, "needs a password file"),
            (None, Some(file.clone()), "needs a TLS certificate"),
        ] {
            let options = Options {
                address: address.parse().unwrap(),
                tls,
                password_file,
                ..options(directory.path())
            };
            assert_refused(&options, missing);
        }
    }
}

#[test]
fn tls_carries_a_session_and_checks_the_whole_password() {
    let directory = TempDir::new().unwrap();
    let (Some(program), Some(tls)) = (Program::build(), certificate(directory.path())) else {
        return;
    };
    for password in [None, Some("short"), Some("correct horse battery stäple")] {
        let fixture = Fixture::with(|options, directory| {
            (options.address, options.tls) = (free_loopback_port(), Some(tls.clone()));
            password.inspect(|password| set_password(options, directory, password));
        });
        let connect = |password| {
            let settings = Settings {
                authority: tls.certificate.clone(),
                ..with_password(password)
            };
            program.connect(fixture.server.address(), &settings)
        };
        let mut viewer = connect(password.unwrap_or_default()).unwrap();
        assert!(viewer.log().contains("TLS handshake done"));
        assert!(viewer.picture() == pattern(SIZE));
        let larger = pattern((640, 200));
        *fixture.machine.picture.lock() = larger.clone();
        viewer.wait_for(|picture| *picture == larger);
        viewer.key('a'.into(), true);
        assert_eq!(fixture.machine.take_events(1), [Event::Down(0x1E)]);

        if let Some(password) = password {
            let log = connect(&password[..password.len() - 1]).err().unwrap();
            assert!(log.contains("wrong password"), "{log}");
        }
    }
}

#[test]
fn a_viewer_cannot_choose_less_security() {
    let directory = TempDir::new().unwrap();
    let Some(tls) = certificate(directory.path()) else {
        return;
    };
    let fixture = Fixture::with(|options, directory| {
        options.tls = Some(tls);
        set_password(options, directory, "nine bytes");
    });
    let mut old = Wire::open(&fixture);
    old.send(b"RFB 003.003\n");
    assert!(old.rest().contains("needs TLS"));

    let offer = || {
        let mut wire = Wire::open(&fixture);
        wire.send(b"RFB 003.008\n");
        wire.expect(&[1, 19]);
        wire
    };
    for kind in [1, 2] {
        let mut wire = offer();
        wire.send(&[kind]);
        assert_eq!(wire.rest(), "");
    }
    for subtype in [1u32, 256, 260, 261] {
        let mut wire = offer();
        wire.send(&[19, 0, 2]);
        wire.expect(&[0, 2, 0, 1, 0, 0, 1, 6]);
        wire.send(&subtype.to_be_bytes());
        assert_eq!(wire.rest(), "\0");
    }
}

#[test]
fn a_password_file_works_however_it_was_saved() {
    let Some(program) = Program::build() else {
        return;
    };
    let utf16 = "\u{FEFF}a secret\r\n".encode_utf16();
    for contents in [
        b"a secret".to_vec(),
        b"a secret\n\n".to_vec(),
        "\u{FEFF}a secret\r\n".into(),
        utf16.flat_map(u16::to_le_bytes).collect(),
    ] {
        let fixture = Fixture::with(|options, path| set_password(options, path, contents));
        let viewer = program.connect(fixture.server.address(), &with_password("a secret"));
        assert!(viewer.unwrap().picture() == pattern(SIZE));
    }
}

#[test]
fn a_wrong_password_delays_the_next_attempt() {
    let Some(program) = Program::build() else {
        return;
    };
    let fixture = Fixture::with(|options, path| set_password(options, path, "right"));
    let connect = |password| program.connect(fixture.server.address(), &with_password(password));
    let start = Instant::now();
    assert!(connect("wrong").err().unwrap().contains("wrong password"));
    assert!(connect("right").is_ok());
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_bad_password_file_names_its_remedy() {
    let directory = TempDir::new().unwrap();
    let mut options = options(directory.path());
    for (contents, remedy) in [
        (&b" \r\n"[..], "it is empty"),
        (b"one\ntwo", "leave only the password"),
        (b"nine byte", "only 8 bytes"),
        (b"\xDB\xD8\x3C\xFD\x72\x7A\x14\x58", "UTF-8"),
        (&[b'x'; 1025], "1024 bytes"),
    ] {
        set_password(&mut options, directory.path(), contents);
        assert_refused(&options, remedy);
    }
    options.password_file = Some(directory.path().join("absent"));
    assert_refused(&options, "absent as the VNC password file");
}

#[test]
fn tls_files_are_checked_at_the_start() {
    let [ours, theirs] = [(); 2].map(|()| TempDir::new().unwrap());
    let (Some(tls), Some(other)) = (certificate(ours.path()), certificate(theirs.path())) else {
        return;
    };
    let with = |certificate: &_, key: &_| Options {
        tls: Some(TlsFiles {
            certificate: Clone::clone(certificate),
            key: Clone::clone(key),
        }),
        ..options(ours.path())
    };
    assert_refused(&with(&tls.key, &tls.key), "give a PEM certificate");
    assert_refused(&with(&tls.certificate, &tls.certificate), "private key");
    assert_refused(&with(&tls.certificate, &other.key), "give the key");

    let both = ours.path().join("both.pem");
    let [key, certificate] = [tls.key, tls.certificate].map(|it| fs::read_to_string(it).unwrap());
    let text = format!("\u{FEFF}{key}\nA comment\n{certificate}").replace('\n', "\r\n");
    fs::write(&both, text).unwrap();
    Server::bind(&with(&both, &both)).unwrap();
}

#[test]
fn a_busy_port_names_its_remedy() {
    let directory = TempDir::new().unwrap();
    let mut options = options(directory.path());
    options.address = free_loopback_port();
    let first = Server::bind(&options).unwrap();
    options.address = first.address().clone();
    assert_refused(&options, "in use; stop the VM or program");
}

#[test]
fn a_socket_is_private_and_replaces_only_a_stale_one() {
    let directory = TempDir::new().unwrap();
    let (mut options, path) = (options(directory.path()), directory.path().join("vnc.sock"));
    drop(UnixListener::bind(&path).unwrap());
    // A child that another test is just starting may have the socket for a moment.
    wait_until(|| UnixStream::connect(&path).is_err());
    let server = Server::bind(&options).unwrap();
    let mode = fs::metadata(&path).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert!(matches!(Server::bind(&options), Err(Error::Busy(_))));
    UnixStream::connect(&path).unwrap();
    drop(server);
    assert!(!path.exists());

    fs::write(&path, "precious").unwrap();
    assert_refused(&options, "not a socket");
    assert_eq!(fs::read(&path).unwrap(), b"precious");
    options.address = Address::Unix(directory.path().join("x".repeat(108)));
    assert_refused(&options, "at most 107 bytes");
    options.address = Address::Unix(directory.path().join("absent/vnc.sock"));
    assert_refused(&options, "a directory that exists");
}
