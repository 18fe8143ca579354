//! swtpm's state, as its own file or within the volume that Proxmox gives it
//! (`swtpm_nvstore_linear.h`).

/// Proxmox's volume has 4 MiB, and the state is at its start.
pub const MAX_TPM_VOLUME: u64 = 4 << 20;

const VOLUME_MAGIC: [u8; 8] = *b"nilmptws";
/// Where the offset and the length of the permanent state are.
const PERMANENT: usize = 12;
const FLAGS: usize = 4;
const ENCRYPTED: u16 = 1 << 0;
const TOTAL_LENGTH: usize = 6;

/// What swtpm keeps in `tpm2-00.permall`, or why there is none, as a clause.
pub fn tpm_state(bytes: &[u8]) -> Result<&[u8], &'static str> {
    let state = match bytes.starts_with(&VOLUME_MAGIC) {
        true => permanent(bytes).ok_or("it is damaged")?,
        false => bytes,
    };
    if state.iter().all(|&byte| byte == 0) {
        return Err("it was never used");
    }
    let length = field(state, TOTAL_LENGTH).map(u32::from_be_bytes);
    match field(state, FLAGS).map(u16::from_be_bytes) {
        _ if length != u32::try_from(state.len()).ok() => Err("it is damaged, or not swtpm's"),
        Some(flags) if flags & ENCRYPTED != 0 => Err("it is encrypted"),
        _ => Ok(state),
    }
}

fn permanent(volume: &[u8]) -> Option<&[u8]> {
    let number = |at| field(volume, at).map(|it| u32::from_le_bytes(it) as usize);
    volume
        .get(number(PERMANENT)?..)?
        .get(..number(PERMANENT + 4)?)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}
