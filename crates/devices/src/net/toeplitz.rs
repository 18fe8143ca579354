//! The Toeplitz hash: each set bit of the input adds the 32 bits of the key that start at its place.

pub const KEY_SIZE: usize = 40;

/// The hash of two addresses, and of two ports unless those are empty.
pub fn hash_of(key: &[u8; KEY_SIZE], addresses: [&[u8]; 2], ports: [&[u8]; 2]) -> u32 {
    let (mut input, mut length) = ([0; KEY_SIZE], 0);
    for part in [addresses, ports].as_flattened() {
        input[length..][..part.len()].copy_from_slice(part);
        length += part.len();
    }
    hash(key, &input[..length])
}

/// The input is whole words, and at least one shorter than the key.
pub fn hash(key: &[u8; KEY_SIZE], input: &[u8]) -> u32 {
    let (key, input) = (key.as_chunks().0, input.as_chunks().0);
    let mut hash = 0;
    for (&word, window) in input.iter().zip(key.windows(2)) {
        let [word, high, low] = [word, window[0], window[1]].map(u32::from_be_bytes);
        let window = u64::from(high) << 32 | u64::from(low);
        for bit in 0..32 {
            hash ^= (window >> (bit + 1)) as u32 * (word >> bit & 1);
        }
    }
    hash
}
