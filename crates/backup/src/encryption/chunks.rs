//! An age file whose first chunk is written last.
//!
//! A qcow2 header comes first, and names tables whose place is known only at the end. age seals each
//! 64 KiB of its payload by itself, with the chunk's number as the nonce, so the order of writing
//! doesn't show in the file. The `age` crate makes the keys and the header, and reads the file, but
//! its writer goes only forwards. So the chunks are sealed here, as age-encryption.org/v1 says.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::io;

use age::secrecy::ExposeSecret;
use age::secrecy::zeroize::Zeroizing;
use age::{EncryptError, Encryptor};
use age_core::format::{FileKey, Stanza};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf::{HKDF_SHA256, Salt};

use super::Recipients;
use crate::CLUSTER;
use crate::error::invalid;

const TAG: u64 = 16;
/// It follows the header.
const SALT: usize = 16;

pub(crate) struct Chunks {
    key: LessSafeKey,
    start: u64,
}

/// Stands in for a recipient, to learn the file's key.
struct KeyTaker<'a> {
    recipient: &'a dyn age::Recipient,
    file_key: &'a OnceCell<Zeroizing<[u8; 16]>>,
}

impl age::Recipient for KeyTaker<'_> {
    fn wrap_file_key(&self, key: &FileKey) -> Result<(Vec<Stanza>, HashSet<String>), EncryptError> {
        _ = self.file_key.set(Zeroizing::new(*key.expose_secret()));
        self.recipient.wrap_file_key(key)
    }
}

impl Chunks {
    pub const SEALED_SIZE: usize = (CLUSTER + TAG) as usize;

    /// With the bytes that the file begins with.
    pub fn new(recipients: &Recipients) -> io::Result<(Self, Vec<u8>)> {
        let (file_key, mut header) = (&OnceCell::new(), Vec::new());
        let takers = (recipients.iter()).map(|recipient| KeyTaker {
            recipient,
            file_key,
        });
        let takers = Vec::from_iter(takers);
        let recipients = takers.iter().map(|it| it as _);
        let encryptor = Encryptor::with_recipients(recipients).map_err(io::Error::other)?;
        encryptor.wrap_output(&mut header)?;
        let file_key = file_key.get().expect("every recipient is given the key");
        let secret = Salt::new(HKDF_SHA256, &header[header.len() - SALT..]).extract(&**file_key);
        let key = secret.expand(&[b"payload"], &CHACHA20_POLY1305);
        let this = Self {
            key: LessSafeKey::new(key.expect("a key is short enough for HKDF").into()),
            start: header.len() as u64,
        };
        Ok((this, header))
    }

    /// Where a chunk lies in the file.
    pub fn offset(&self, index: u64) -> u64 {
        self.start + index * (CLUSTER + TAG)
    }

    /// No index may be sealed twice, as that would use its nonce again.
    pub fn seal(&self, index: u64, is_last: bool, chunk: &mut Vec<u8>) {
        (self.key)
            .seal_in_place_append_tag(nonce(index, is_last), Aad::empty(), chunk)
            .expect("a chunk is short enough to seal");
    }

    /// Undoes [`Self::seal`], for any chunk but the last.
    pub fn open(&self, index: u64, chunk: &mut Vec<u8>) -> io::Result<()> {
        let opened = (self.key).open_in_place(nonce(index, false), Aad::empty(), chunk);
        opened.map_err(|_| invalid("what was written reads back differently"))?;
        chunk.truncate(CLUSTER as usize);
        Ok(())
    }
}

fn nonce(index: u64, is_last: bool) -> Nonce {
    let mut bytes = [0; NONCE_LEN];
    bytes[3..11].copy_from_slice(&index.to_be_bytes());
    bytes[11] = is_last.into();
    Nonce::assume_unique_for_key(bytes)
}
