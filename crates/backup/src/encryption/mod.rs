//! Encryption to age recipients, so that the host needs only public keys.

mod chunks;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use age::secrecy::zeroize::Zeroizing;
use age::stream::{StreamReader, StreamWriter};
use age::{DecryptError, Decryptor, Encryptor, IdentityFile};

use crate::Error;
use crate::error::invalid;
pub(crate) use chunks::Chunks;

const MAGIC: &[u8] = b"age-encryption.org/";
pub(crate) const MAX_RECIPIENTS: usize = 64;
/// The parser's time grows with the square of a header's length.
const MAX_HEADER: u64 = 16 << 10;
/// Room for the stanza of random length that the crate adds to each header.
const MAX_GREASE: u64 = 2600;
const MAX_KEY_FILE: u64 = 1 << 20;

/// Whether a file that begins with these bytes, at least 19 of them, is an age file.
pub fn is_encrypted(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

/// Public keys to encrypt to. There is at least one.
#[derive(Clone)]
pub struct Recipients(BTreeMap<String, Key>);

type Key = Arc<dyn age::Recipient + Send + Sync>;

impl fmt::Debug for Recipients {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Recipients({:?})", self.keys())
    }
}

impl PartialEq for Recipients {
    fn eq(&self, other: &Self) -> bool {
        self.0.keys().eq(other.0.keys())
    }
}

impl Eq for Recipients {}

impl Recipients {
    /// From `age1...` strings. It opens no file.
    pub fn parse(keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        let mut found = BTreeMap::new();
        for key in keys {
            let text = key.as_ref().trim();
            let key =
                parse_key(text).map_err(|why| Error::config(format_args!("a recipient {why}")))?;
            found.insert(text.to_lowercase(), key);
            if found.len() > MAX_RECIPIENTS {
                return Err(Error::config(format_args!(
                    "there are more than {MAX_RECIPIENTS} recipients; name fewer"
                )));
            }
        }
        let this = Self(found);
        let trial = this.encrypt(Vec::new()).and_then(Encrypting::finish);
        Err(Error::config(match trial {
            _ if this.0.is_empty() => "there is no recipient; name a public key from `age-keygen`",
            Ok(file) if file.len() as u64 <= MAX_HEADER - MAX_GREASE => return Ok(this),
            Ok(_) => "there are more than 8 post-quantum recipients; name fewer",
            Err(_) => "post-quantum recipients can't be mixed with others; name one kind",
        }))
    }

    /// Each argument is an `age1...` string, or else a file with one on each line.
    pub fn from_arguments(
        arguments: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> Result<Self, Error> {
        let mut keys = Vec::new();
        for argument in arguments {
            let path = argument.as_ref();
            let text = path.to_string_lossy();
            let is_key = ["age1", "AGE1", "AGE-", "ssh-"].map(|it| text.trim().starts_with(it));
            if is_key.contains(&true) && (parse_key(text.trim()).is_ok() || !path.exists()) {
                keys.push(text.into_owned());
                continue;
            }
            let (text, before) = (read_lines(path)?, keys.len());
            for (number, line) in (1..).zip(text.lines()) {
                if !line.is_empty() && !line.starts_with('#') {
                    parse_key(line).map_err(|why| {
                        Error::config(format_args!("line {number} of {} {why}", path.display()))
                    })?;
                    keys.push(line.into());
                }
            }
            if keys.len() == before {
                return Err(Error::config(format_args!(
                    "{} has no recipient; put a public key from `age-keygen` on each line",
                    path.display()
                )));
            }
        }
        Self::parse(keys)
    }

    /// In order, and each once.
    pub fn keys(&self) -> Vec<String> {
        self.0.keys().cloned().collect()
    }

    /// Writes the header at once.
    pub fn encrypt<W: Write>(&self, output: W) -> io::Result<Encrypting<W>> {
        let encryptor = Encryptor::with_recipients(self.iter()).map_err(io::Error::other)?;
        encryptor.wrap_output(output).map(Encrypting)
    }

    fn iter(&self) -> impl Iterator<Item = &dyn age::Recipient> {
        self.0.values().map(|it| it.as_ref() as _)
    }
}

/// The complaint never quotes the text, which may be a secret.
fn parse_key(text: &str) -> Result<Key, &'static str> {
    #[expect(deprecated, reason = "Debian's age knows no other kind")]
    let classic = text
        .parse()
        .map(|it: age::x25519::Recipient| Arc::new(it) as Key);
    let key = classic.or_else(|_| {
        text.parse()
            .map(|it: age::pq::Recipient| Arc::new(it) as Key)
    });
    key.map_err(|_| match text.starts_with("AGE-") {
        true => "is a secret key; give the public one, which `age-keygen -y FILE` prints",
        false => "is no age public key; give the `age1...` that `age-keygen -y FILE` prints",
    })
}

/// As any editor saves it, with each line trimmed. It may be a pipe, as a secret store's is.
fn read_lines(path: &Path) -> Result<Zeroizing<String>, Error> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(4096));
    let read = File::open(path).and_then(|it| it.take(MAX_KEY_FILE + 1).read_to_end(&mut bytes));
    let refuse = |why: &dyn fmt::Display| Error::config(format_args!("{} {why}", path.display()));
    if read.map_err(|error| Error::unreadable(path, &error))? as u64 > MAX_KEY_FILE {
        return Err(refuse(&"is larger than 1 MiB; name a file of age keys"));
    }
    if is_encrypted(&bytes) || bytes.starts_with(b"-----BEGIN AGE") {
        return Err(refuse(&"is itself encrypted; pass `<(age -d FILE)`"));
    }
    let text = stent_host::text::decode(&bytes).map(Zeroizing::new);
    let text = text.map_err(|why| refuse(&format_args!("{why}; save the keys as UTF-8")))?;
    let lines = text.lines().flat_map(|it| it.split('\r')).map(str::trim);
    Ok(Zeroizing::new(Vec::from_iter(lines).join("\n")))
}

/// Secret keys to decrypt with.
#[derive(Clone)]
pub struct Identities {
    keys: Arc<Vec<Box<dyn age::Identity + Send + Sync>>>,
    public: Vec<String>,
}

impl fmt::Debug for Identities {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Identities({:?})", self.public)
    }
}

impl Identities {
    /// From a file as `age-keygen` writes it.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::parse(&read_lines(path)?).map_err(|why| {
            Error::config(format_args!(
                "{} is no age key file ({why}); name one that `age-keygen -o FILE` wrote",
                path.display()
            ))
        })
    }

    /// From the text of such a file.
    pub fn parse(text: &str) -> io::Result<Self> {
        let (file, mut public) = (IdentityFile::from_buffer(text.as_bytes())?, Vec::new());
        (file.write_recipients_file(&mut public)).map_err(|_| invalid("it has no key"))?;
        let public = String::from_utf8_lossy(&public);
        Ok(Self {
            keys: Arc::new(file.into_identities().map_err(invalid)?),
            public: public.lines().map(Into::into).collect(),
        })
    }

    /// The recipients that these are the keys of.
    pub fn public_keys(&self) -> &[String] {
        &self.public
    }

    /// Reads the header. The error is [`io::ErrorKind::InvalidInput`] if none of the keys fits, and
    /// [`io::ErrorKind::InvalidData`] for damage, here and in any later read.
    pub fn decrypt<R: Read>(&self, input: R) -> io::Result<Decrypting<R>> {
        let explain = |error| match error {
            DecryptError::Io(error) if error.kind() != io::ErrorKind::UnexpectedEof => error,
            DecryptError::NoMatchingKeys => io::Error::new(
                io::ErrorKind::InvalidInput,
                "it is not encrypted to any key in the identity file",
            ),
            _ => invalid("its age header is damaged"),
        };
        let is_open = Arc::new(std::sync::OnceLock::new());
        let input = HeaderLimit {
            input,
            left: MAX_HEADER,
            is_lifted: is_open.clone(),
        };
        let decryptor = Decryptor::new_buffered(BufReader::new(input)).map_err(explain)?;
        _ = is_open.set(());
        let keys = self.keys.iter().map(|it| it.as_ref() as _);
        decryptor.decrypt(keys).map(Decrypting).map_err(explain)
    }
}

/// Ends early until the limit is lifted.
struct HeaderLimit<R> {
    input: R,
    left: u64,
    is_lifted: Arc<std::sync::OnceLock<()>>,
}

impl<R: Read> Read for HeaderLimit<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_lifted.get().is_some() {
            return self.input.read(buffer);
        }
        let count = self.input.by_ref().take(self.left).read(buffer)?;
        self.left -= count as u64;
        Ok(count)
    }
}

impl<R: Seek> Seek for HeaderLimit<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.input.seek(to)
    }
}

/// An age file that is being written. Without [`Self::finish`] it can't be decrypted.
pub struct Encrypting<W>(StreamWriter<W>);

impl<W: Write> Encrypting<W> {
    pub fn finish(self) -> io::Result<W> {
        self.0.finish()
    }
}

impl<W: Write> Write for Encrypting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The plain text of an age file. Each chunk is authenticated before any of it is given out.
pub struct Decrypting<R>(StreamReader<BufReader<HeaderLimit<R>>>);

impl<R: Read> Read for Decrypting<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R: Read + Seek> Seek for Decrypting<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}
