//! The TPM of an imported VM.

use stent_host::Swtpm;
use stent_import::{Definition, FileName, MAX_TPM_VOLUME, Source, Tpm, tpm_state};

use super::medium;
use crate::Error;
use crate::new_vm::{Draft, bytes};

const DIRECTORY: &str = "tpm";
const RECOVERY: &str = "suspend BitLocker before the move, or have the recovery key or passphrase \
    of whatever the TPM unlocks";

/// swtpm's state, if the source's can be read.
pub(super) fn state(source: &Source, vm: &mut Definition) -> Option<Vec<u8>> {
    let state = match vm.tpm.as_ref()? {
        Tpm::State(file) => read(source, file),
        Tpm::Sealed => Err("only its old hypervisor can read it".into()),
    };
    match &state {
        Ok(_) => vm.omit(
            "what the TPM measured of the old firmware, though its keys come over",
            RECOVERY,
        ),
        Err(cause) => vm.omit(
            "its TPM's state, so it gets a new TPM",
            format_args!("{RECOVERY} ({cause})"),
        ),
    }
    state.ok()
}

fn read(source: &Source, file: &FileName) -> Result<Vec<u8>, String> {
    // swtpm's own file is not whole sectors, and so is no image.
    let bytes = match file.format.as_deref() {
        Some("raw") => (source.find(None, &file.name))
            .and_then(|it| it.read_at_most(MAX_TPM_VOLUME))
            .map_err(|error| format!("cannot import {}: {error}", file.name))?,
        _ => medium::open(source, file)
            .and_then(|it| bytes::read(&it, 0, MAX_TPM_VOLUME as usize))
            .map_err(|error| error.to_string())?,
    };
    Ok(tpm_state(&bytes)?.into())
}

pub(super) fn write(state: &[u8], draft: &mut Draft) -> Result<(), Error> {
    draft.subdirectory(DIRECTORY)?;
    draft.write(&format!("{DIRECTORY}/{}", Swtpm::STATE_FILE), state)
}
