//! fw_cfg's DMA: the guest leaves a request in its memory, and finds the outcome in its place.

use vm_memory::{Bytes, GuestAddress};
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{FwCfg, State};

const ERROR: u32 = 1 << 0;
const READ: u32 = 1 << 1;
const SKIP: u32 = 1 << 2;
/// The selector is in the upper half of the control word.
const SELECT: u32 = 1 << 3;
const WRITE: u32 = 1 << 4;

/// Bounds the host memory that a read of any length takes.
const CHUNK: usize = 64 << 10;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct DmaRequest {
    control: U32,
    length: U32,
    address: U64,
}

impl FwCfg {
    pub(super) fn serve_request(&self, state: &mut State, address: u64) {
        let address = GuestAddress(address);
        let mut request = DmaRequest::new_zeroed();
        let fetched = self.memory.read_slice(request.as_mut_bytes(), address);
        let done = fetched.ok().and_then(|()| self.transfer(state, &request));
        let control = if done.is_some() { 0 } else { ERROR };
        // A request outside memory has no place for an answer either.
        _ = self.memory.write_slice(&control.to_be_bytes(), address);
    }

    fn transfer(&self, state: &mut State, request: &DmaRequest) -> Option<()> {
        let (control, length) = (request.control.get(), request.length.get() as usize);
        if control & SELECT != 0 {
            self.select(state, (control >> 16) as u16);
        }
        if control & READ != 0 {
            self.copy_to_guest(state, request.address.get(), length)
        } else if control & WRITE != 0 {
            self.copy_from_guest(state, request.address.get(), length)
        } else {
            state.skip(if control & SKIP != 0 { length } else { 0 });
            Some(())
        }
    }

    fn copy_to_guest(&self, state: &mut State, address: u64, length: usize) -> Option<()> {
        let mut buffer = vec![0; length.min(CHUNK)];
        for done in (0..length).step_by(CHUNK) {
            let chunk = &mut buffer[..CHUNK.min(length - done)];
            state.read(chunk);
            let address = GuestAddress(address.checked_add(done as u64)?);
            self.memory.write_slice(chunk, address).ok()?;
        }
        Some(())
    }

    fn copy_from_guest(&self, state: &mut State, address: u64, length: usize) -> Option<()> {
        let position = state.position;
        state.skip(length);
        let file = state.file().filter(|file| file.writable)?;
        let target = file.contents.get_mut(position..)?.get_mut(..length)?;
        self.memory.read_slice(target, GuestAddress(address)).ok()
    }
}
