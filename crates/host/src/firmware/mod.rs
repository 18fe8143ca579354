//! Finds firmware on this host: UEFI and the variable store that goes with it, or a BIOS.

mod boot_entries;
mod build;
mod certificates;
mod container;
mod descriptor;
mod enrol;
mod error;
mod image;
mod journal;
mod load_option;
mod rom;
mod store;
mod variables;
mod volume;

use std::fs::{self};
use std::io;
use std::path::{Path, PathBuf};

use kvm_bindings::KVM_CAP_X86_SMM;
use kvm_ioctls::Kvm;

pub use boot_entries::with_boot_entry;
use build::Build;
pub use certificates::{Certificate, Trusted};
pub use descriptor::descriptor_directories;
pub use enrol::CertificateUpdate;
pub use error::FirmwareError;
pub use journal::finish_compaction;
pub use load_option::{BootCard, GptPartition};
pub use rom::{Rom, RomImage};
pub use store::VariableStore;
use variables::Variables;

/// The flash has the 16 MiB below 4 GiB.
const MAX_FLASH_SIZE: usize = 16 << 20;

/// What a VM asks for.
#[derive(Clone, Copy, Debug, Default)]
pub struct FirmwareRequest<'a> {
    /// A descriptor or a code file. Without it, the first suitable descriptor in `directories`.
    pub file: Option<&'a Path>,
    /// Usually [`descriptor_directories`].
    pub directories: &'a [PathBuf],
    pub secure_boot: bool,
    /// Where the variables last from one run to the next. It need not exist yet.
    pub store: Option<&'a Path>,
    /// What a new store starts as, instead of the firmware's own template.
    pub template: Option<&'a Path>,
}

/// What a boot will try, which decides what becomes of the guest's own boot entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BootedDisks {
    All,
    NotAll,
}

/// Firmware, with variables that fit it.
pub struct Firmware {
    build: Build,
    variables: Variables,
    store: Option<PathBuf>,
    secure_boot: bool,
    /// Whether the variables are the firmware's own template, and not a store or the user's.
    is_stock: bool,
    booted: Option<(BootedDisks, Vec<BootCard>)>,
    directories: Vec<PathBuf>,
}

impl Firmware {
    /// Chooses, reads and checks. It changes nothing on disk and takes no lock.
    pub fn find(request: &FirmwareRequest<'_>) -> Result<Self, FirmwareError> {
        let given = match (request.store, request.template) {
            (Some(store), _) if store::exists(store) => Some(Variables::read_store(store)?),
            (_, template) => template.map(Variables::read_template).transpose()?,
        };
        let build = match request.file {
            Some(file) => Build::named(file, request)?,
            None => Build::installed(request, given.as_ref())?,
        };
        let is_stock = given.is_none();
        let variables = given.or_else(|| build.template.clone());
        let no_template = || FirmwareError::NoTemplate {
            code: build.path.clone(),
        };
        let this = Self {
            variables: variables.ok_or_else(no_template)?,
            build,
            store: request.store.map(Path::to_owned),
            secure_boot: request.secure_boot,
            is_stock,
            booted: None,
            directories: request.directories.into(),
        };
        this.check_variables()?;
        Ok(this)
    }

    /// Fails if this KVM can't run the firmware.
    pub fn check_kvm(&self, kvm: &Kvm) -> Result<(), FirmwareError> {
        if self.requires_smm() && kvm.check_extension_raw(KVM_CAP_X86_SMM.into()) <= 0 {
            let code = self.path().into();
            return Err(FirmwareError::NoSmm { code });
        }
        Ok(())
    }

    /// Gives a new Secure Boot store both generations of Microsoft's certificates, which may take
    /// running `virt-fw-vars`. A store that exists and the user's own template stay as they are.
    pub fn complete_certificates(&mut self) -> Result<(), FirmwareError> {
        if self.secure_boot && self.is_stock {
            let wanted = Trusted::by(&self.variables).absent_relatives();
            enrol::enrol(&mut self.variables, wanted, &self.directories)?;
        }
        Ok(())
    }

    /// Has [`Self::claim_store`] keep the guest's boot entries through a boot that leaves out a disk,
    /// and add entries for the `cards` that iPXE drives.
    pub fn will_boot(&mut self, disks: BootedDisks, cards: Vec<BootCard>) {
        self.booted = Some((disks, cards));
    }

    /// Makes the store if it is new, and opens it for writing.
    /// [`Self::variables`] is then what the file holds, which may need [`finish_compaction`].
    pub fn claim_store(&mut self) -> Result<Option<VariableStore>, FirmwareError> {
        // What the template has still boots most systems, which is better than no VM.
        if let Err(error) = self.complete_certificates() {
            tracing::warn!("{error}. Then stop the VM and run `stent update-certificates`");
        }
        let Some(path) = &self.store else {
            self.tend_boot_entries();
            return Ok(None);
        };
        let store = VariableStore::claim(path, self.variables.bytes())?;
        // Another VM may have had the store since we first read it.
        self.variables = Variables::read_store(path)?;
        self.is_stock = false;
        self.check_variables()?;
        let path = path.clone();
        // The flash writes its file in place, so that must be raw.
        if self.tend_boot_entries() | container::is_qcow2(&path) {
            return store.replace(&path, self.variables.bytes()).map(Some);
        }
        Ok(Some(store))
    }

    /// Returns whether the variables have changed.
    fn tend_boot_entries(&mut self) -> bool {
        let Some((disks, cards)) = &self.booted else {
            return false;
        };
        let kept = match disks {
            BootedDisks::All => boot_entries::put_back(&mut self.variables),
            BootedDisks::NotAll => boot_entries::set_aside(&mut self.variables),
        };
        let outcomes = [kept, boot_entries::choose_pxe(&mut self.variables, cards)];
        let warn = |error: &_| tracing::warn!("the guest may lack boot entries: {error}");
        outcomes
            .map(|it| it.inspect_err(warn).unwrap_or(false))
            .contains(&true)
    }

    /// The code's file.
    pub fn path(&self) -> &Path {
        &self.build.path
    }

    pub fn code(&self) -> &[u8] {
        &self.build.code
    }

    pub fn variables(&self) -> &[u8] {
        self.variables.bytes()
    }

    /// Whether the machine must have SMM, and flash that only SMM can write.
    pub fn requires_smm(&self) -> bool {
        self.build.requires_smm
    }

    fn check_variables(&self) -> Result<(), FirmwareError> {
        self.build.check_fit(&self.variables)?;
        if self.secure_boot {
            self.variables.check_secure_boot()?;
        }
        Ok(())
    }
}

/// The variables of another hypervisor's store, as a store for the firmware that `auto` finds here.
///
/// `bytes` are what its flash held, with any padding. `name` is for messages.
pub fn adopt_variables(
    name: &Path,
    bytes: &[u8],
    secure_boot: bool,
) -> Result<Vec<u8>, FirmwareError> {
    let foreign = Variables::foreign(name, bytes.into())?;
    if secure_boot {
        foreign.check_secure_boot()?;
    }
    let here = Firmware::find(&FirmwareRequest {
        directories: &descriptor_directories(),
        secure_boot,
        ..FirmwareRequest::default()
    });
    let mut adopted = here?.variables;
    adopted.path = name.into();
    adopted.fill(foreign.list())?;
    Ok(adopted.bytes().into())
}

/// Reads a file that the user named, which may be anything at all.
fn read_file(path: &Path) -> Result<Vec<u8>, FirmwareError> {
    let read = || {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        if metadata.len() > MAX_FLASH_SIZE as u64 {
            return Err(io::Error::other("it is larger than a flash chip's 16 MiB"));
        }
        crate::read_at_most(path, metadata.len())
    };
    read().map_err(|error| FirmwareError::Unreadable {
        path: path.into(),
        error,
    })
}
