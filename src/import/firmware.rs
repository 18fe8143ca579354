//! The UEFI variables of an imported VM.

use stent_host::{Firmware, FirmwareError, FirmwareRequest, adopt_variables, with_boot_entry};
use stent_import::{Definition, FileName, Source};
use stent_sandbox::launch;

use super::medium;
use crate::new_vm::bytes;
use crate::{Error, ErrorKind};

/// A larger volume is padding from there on.
const MAX_STORE: u64 = 1 << 20;

/// The source's, or else new ones that start with `boot_entry`. The source's own decide whether the
/// VM has Secure Boot.
pub(super) fn variables(
    source: &Source,
    vm: &mut Definition,
    boot_entry: Option<&[u8]>,
) -> Result<Vec<u8>, Error> {
    let carried = vm.uefi_vars.as_ref().map(|file| adopt(source, file));
    let store = match carried {
        Some(Ok((store, is_enforcing))) => {
            vm.secure_boot = is_enforcing;
            store
        }
        unusable => {
            let cause = match unusable {
                Some(Err(error)) => format!(" ({error})"),
                _ => String::new(),
            };
            let remedy = match boot_entry {
                Some(_) => "it starts the loader on its first disk",
                None => "if it doesn't boot, choose its loader in the firmware's boot manager",
            };
            let keys = match vm.secure_boot {
                true => ". It trusts Microsoft's keys, so enrol any of your own again",
                false => "",
            };
            vm.omit("its UEFI variables", format_args!("{remedy}{keys}{cause}"));
            new_store(vm.secure_boot, boot_entry)
                .map_err(|error| Error::new(ErrorKind::Host, error))?
        }
    };
    // Turning Secure Boot off would be a choice, and not ours.
    if let (Ok(firmware), Ok(kvm)) = (find(vm.secure_boot), launch(stent_host::open_kvm))
        && let Err(error) = launch(|| firmware.check_kvm(&kvm))
    {
        vm.omit("Secure Boot is set, and this host can't run it", error);
    }
    Ok(store)
}

fn adopt(source: &Source, file: &FileName) -> Result<(Vec<u8>, bool), Error> {
    let image = medium::open(source, file)?;
    let bytes = bytes::read(&image, 0, image.size().min(MAX_STORE) as usize)?;
    let adopt = |is_secure| {
        adopt_variables(file.name.as_ref(), &bytes, is_secure).map(|it| (it, is_secure))
    };
    match adopt(true) {
        Err(FirmwareError::NotEnforcing { .. }) => adopt(false),
        adopted => adopted,
    }
    .map_err(Error::config)
}

fn find(secure_boot: bool) -> Result<Firmware, FirmwareError> {
    Firmware::find(&FirmwareRequest {
        directories: &stent_host::descriptor_directories(),
        secure_boot,
        ..FirmwareRequest::default()
    })
}

fn new_store(secure_boot: bool, boot_entry: Option<&[u8]>) -> Result<Vec<u8>, FirmwareError> {
    let mut firmware = find(secure_boot)?;
    firmware.complete_certificates()?;
    let store = firmware.variables().to_vec();
    match boot_entry {
        Some(entry) => with_boot_entry(store, entry),
        None => Ok(store),
    }
}
