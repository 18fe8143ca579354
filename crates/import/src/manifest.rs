//! An OVF's manifest: a line such as `SHA256(disk.vmdk)= DIGEST` for each file.

use std::collections::BTreeMap;
use std::io::{self, Read};

use data_encoding::HEXLOWER_PERMISSIVE;
use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA384, SHA512};

use crate::Refusal;

/// For each name, in the manifest's own spelling.
pub type Manifest = BTreeMap<String, Digest>;

#[derive(Clone)]
pub struct Digest {
    algorithm: &'static Algorithm,
    value: Vec<u8>,
}

pub fn parse(bytes: &[u8]) -> Result<Manifest, Refusal> {
    let damaged = |number: usize| {
        Refusal::new(format_args!(
            "has a manifest whose line {number} is no SHA-1 or SHA-2 digest; download it again"
        ))
    };
    let text = stent_host::text::decode(bytes).map_err(|error| {
        Refusal::new(format_args!(
            "has a manifest that {error}; download it again"
        ))
    })?;
    let lines = (1..)
        .zip(text.lines())
        .filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(number, line)| entry(line).ok_or_else(|| damaged(number)))
        .collect()
}

fn entry(line: &str) -> Option<(String, Digest)> {
    let (head, digits) = line.rsplit_once('=')?;
    let (algorithm, name) = head.trim_end().strip_suffix(')')?.split_once('(')?;
    // OpenSSL 3 prints the longer names.
    let algorithm = match algorithm.trim().to_ascii_uppercase().as_str() {
        "SHA1" => &SHA1_FOR_LEGACY_USE_ONLY,
        "SHA256" | "SHA2-256" => &SHA256,
        "SHA384" | "SHA2-384" => &SHA384,
        "SHA512" | "SHA2-512" => &SHA512,
        _ => return None,
    };
    let value = HEXLOWER_PERMISSIVE.decode(digits.trim().as_bytes()).ok()?;
    (value.len() == algorithm.output_len()).then(|| (name.into(), Digest { algorithm, value }))
}

/// Fails at its end, unless all that was read has the digest.
pub struct Checked<R> {
    reader: R,
    pending: Option<(Context, Vec<u8>)>,
}

impl<R> Checked<R> {
    pub fn new(reader: R, digest: Option<Digest>) -> Self {
        let pending = digest.map(|it| (Context::new(it.algorithm), it.value));
        Self { reader, pending }
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        if let Some((context, expected)) = &mut self.pending {
            context.update(&buffer[..count]);
            if count == 0 && !buffer.is_empty() && context.clone().finish().as_ref() != expected {
                return Err(io::Error::other(
                    "it does not match the manifest, so it was damaged or changed; download or \
                     export it again",
                ));
            }
        }
        Ok(count)
    }
}
