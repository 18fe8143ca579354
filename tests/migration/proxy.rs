//! A go-between that knows the protocol's framing, so that it can hold back one kind of message.
//!
//! It has its own copy of the numbers, which also pins both versions of the protocol.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use crate::harness::Site;

pub const GREETING: &[u8] = b"stentmig\x01\0\0\0\x02\0\0\0";
const GREETING_OF_VERSION_1: &[u8] = b"stentmig\x01\0\0\0\x01\0\0\0";
const PAGE: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Message {
    Offer = 1,
    Blueprint = 2,
    Accept = 3,
    Pages = 4,
    Sync = 5,
    Synced = 6,
    State = 7,
    Ready = 8,
    Go = 9,
    Running = 10,
    Refusal = 11,
    Blocks = 12,
    Zeros = 13,
    Flush = 14,
}

/// Gets the kind and the body of each message, and may change the body.
type Tamper = dyn Fn(u32, &mut Vec<u8>) + Send + Sync;

/// Leads from `proxy.sock` to `in.sock`.
pub struct Proxy {
    ends: Arc<OnceLock<[UnixStream; 2]>>,
    held: Receiver<()>,
    release: Sender<()>,
}

impl Proxy {
    pub fn holding(site: &Site, message: Message) -> Self {
        let ((hold, held), (release, released)) = (mpsc::channel(), mpsc::channel());
        let released = Mutex::new(Some(released));
        let ends = Self::start(site, move |kind, _| {
            let turn = (kind == message as u32).then(|| released.lock().unwrap().take());
            if let Some(released) = turn.flatten() {
                _ = hold.send(());
                _ = released.recv();
            }
        });
        Self {
            ends,
            held,
            release,
        }
    }

    pub fn start(
        site: &Site,
        tamper: impl Fn(u32, &mut Vec<u8>) + Send + Sync + 'static,
    ) -> Arc<OnceLock<[UnixStream; 2]>> {
        Self::greeting_with(site, GREETING, tamper)
    }

    /// Each side takes the other for a release that speaks only version 1, and hangs up on more.
    pub fn of_version_1(site: &Site) {
        Self::greeting_with(site, GREETING_OF_VERSION_1, |kind, _| {
            assert!(kind <= Message::Refusal as u32);
        });
    }

    fn greeting_with(
        site: &Site,
        greeting: &'static [u8],
        tamper: impl Fn(u32, &mut Vec<u8>) + Send + Sync + 'static,
    ) -> Arc<OnceLock<[UnixStream; 2]>> {
        let (path, target) = (site.path("proxy.sock"), site.path("in.sock"));
        let listener = UnixListener::bind(&path).unwrap();
        let ends = Arc::new(OnceLock::new());
        let shared = ends.clone();
        thread::spawn(move || {
            let source = listener.accept().unwrap().0;
            std::fs::remove_file(path).unwrap();
            let [source, destination] =
                shared.get_or_init(|| [source, UnixStream::connect(target).unwrap()]);
            let carry = |from: &UnixStream, to: &UnixStream| {
                _ = forward(from, to, greeting, &tamper);
                _ = to.shutdown(Shutdown::Write);
                _ = from.shutdown(Shutdown::Read);
            };
            thread::scope(|scope| {
                scope.spawn(|| carry(source, destination));
                carry(destination, source);
            });
        });
        ends
    }

    #[track_caller]
    pub fn wait_for_the_message(&self) {
        self.held.recv_timeout(Duration::from_secs(60)).unwrap();
    }

    pub fn deliver(&self) {
        self.release.send(()).unwrap();
    }

    /// A message that is held can still be delivered.
    pub fn cut_off_the_source(&self) {
        _ = self.ends.get().unwrap()[0].shutdown(Shutdown::Write);
    }

    /// The message that is held never arrives.
    pub fn cut(&self) {
        for end in self.ends.get().unwrap() {
            _ = end.shutdown(Shutdown::Both);
        }
        self.deliver();
    }
}

fn forward(
    mut from: &UnixStream,
    mut to: &UnixStream,
    told: &[u8],
    tamper: &Tamper,
) -> io::Result<()> {
    let mut greeting = [0; GREETING.len()];
    from.read_exact(&mut greeting)?;
    assert_eq!(greeting, GREETING);
    to.write_all(told)?;
    loop {
        let mut head = [[0; 4]; 2];
        from.read_exact(head.as_flattened_mut())?;
        let [kind, length] = head.map(u32::from_le_bytes);
        let mut body = vec![0; length as usize];
        from.read_exact(&mut body)?;
        let contents = match kind {
            _ if kind == Message::Pages as u32 => pages_in(&body) * PAGE,
            _ if kind == Message::Blocks as u32 => u64::from_le_bytes(*body.last_chunk().unwrap()),
            _ => 0,
        };
        tamper(kind, &mut body);
        head[1] = (body.len() as u32).to_le_bytes();
        to.write_all(&[head.as_flattened(), &body].concat())?;
        io::copy(&mut from.take(contents), &mut to)?;
    }
}

pub fn pages_in(list: &[u8]) -> u64 {
    let count = |run: &[u8]| u64::from(u32::from_le_bytes(*run.last_chunk().unwrap()));
    list[4..].chunks(12).map(count).sum()
}
