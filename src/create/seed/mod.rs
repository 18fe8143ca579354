//! The disc that gives a prepared system its own name at its first boot.

mod cloud_init;

use std::os::unix::fs::FileExt;
use std::path::Path;

use stent_block::Image;
use stent_vmm::SEED_DISCS;
use uuid::Uuid;

use super::answers;
use super::disc::{self, Disc, Files};
use crate::Error;
use crate::new_vm::{Directory, Draft, Report, bytes, names};

const WINDOWS_LABEL: &str = "STENT_NAME";
/// After Sysprep, Setup looks at the top of each CD. Microsoft's pages differ on whether it takes
/// both names, or only the first.
const ANSWER_FILES: [&str; 2] = [answers::NAME, "unattend.xml"];
/// Where FAT16, FAT32 and ISO 9660 have their labels.
const LABEL_PLACES: [u64; 3] = [43, 71, 32808];
const SIZE_LIMIT: usize = 8 << 20;
/// Most of a small disc is zeros.
const HOLE: usize = 4096;

pub(crate) enum Seed {
    /// With NoCloud's files, other than `meta-data`.
    CloudInit(Files),
    /// With an answer file.
    Windows(String),
}

impl Seed {
    /// `is_shared` says that it is for clones, which it must not name itself.
    pub fn cloud_init(user_data: &Path, is_shared: bool) -> Result<Self, Error> {
        cloud_init::from_file(user_data, is_shared).map(Self::CloudInit)
    }

    pub fn windows(answers: Option<&Path>, report: &mut Report) -> Result<Self, Error> {
        answers::for_sysprep(answers, report).map(Self::Windows)
    }

    /// Whether this is such a disc: one of ours, or anyone's for NoCloud.
    pub fn is_on(disc: &Disc) -> Result<bool, Error> {
        let label = disc.label()?;
        Ok(label == WINDOWS_LABEL || label.eq_ignore_ascii_case(cloud_init::LABEL))
    }

    /// Whether a whole disk has NoCloud's label.
    pub fn is_on_disk(image: &Image) -> Result<bool, Error> {
        let wanted = format!("{:11}", cloud_init::LABEL);
        for offset in LABEL_PLACES {
            if bytes::read(image, offset, wanted.len())?.eq_ignore_ascii_case(wanted.as_bytes()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// What other VMs can share of one.
    pub fn read(disc: &Disc, report: &mut Report) -> Result<Self, Error> {
        if disc.label()? != WINDOWS_LABEL {
            return cloud_init::from_disc(disc, report).map(Self::CloudInit);
        }
        let text = read(disc, answers::NAME)?.unwrap_or_default();
        Ok(Self::Windows(String::from_utf8_lossy(&text).into()))
    }

    pub fn file_name(&self) -> &'static str {
        let [cloud_init, windows] = SEED_DISCS;
        match self {
            Self::CloudInit(_) => cloud_init,
            Self::Windows(_) => windows,
        }
    }

    /// Cloud kernels have no driver for SATA, and Windows may have none for virtio-scsi.
    pub fn bus(&self, is_system_on_sata: bool) -> &'static str {
        match self {
            Self::CloudInit(_) if !is_system_on_sata => "scsi",
            _ => "sata",
        }
    }

    /// What the guest in `directory` will call itself.
    pub fn name(&self, directory: &Directory) -> String {
        let limit = match self {
            Self::CloudInit(_) => names::LONG,
            Self::Windows(_) => names::SHORT,
        };
        names::fit(&directory.last_name(), limit)
    }

    /// The disc's files for one VM.
    pub fn files(&self, name: &str, uuid: Uuid) -> Result<Files, Error> {
        Ok(match self {
            Self::CloudInit(files) => cloud_init::with_meta_data(files, name, uuid),
            Self::Windows(text) => {
                let text = answers::with_computer_name(text, name)?.into_bytes();
                Files::from(ANSWER_FILES.map(|file| (file.into(), text.clone().into())))
            }
        })
    }

    pub fn write(&self, files: &Files, draft: &mut Draft) -> Result<(), Error> {
        let label = match self {
            Self::CloudInit(_) => cloud_init::LABEL,
            Self::Windows(_) => WINDOWS_LABEL,
        };
        draft.file(self.file_name(), |file| {
            let mut image = Vec::new();
            disc::write(label, files, &mut image, |_, _| Ok(()))?;
            file.set_len(image.len() as u64)?;
            let blocks = (0..).step_by(HOLE).zip(image.chunks(HOLE));
            (blocks.filter(|(_, block)| !stent_block::is_zero(block)))
                .try_for_each(|(offset, block)| file.write_all_at(block, offset))
        })
    }
}

fn read(disc: &Disc, name: &str) -> Result<Option<Vec<u8>>, Error> {
    match disc.find(name)? {
        Some(file) if file.size() > SIZE_LIMIT as u64 => Err(Error::config(format_args!(
            "{name} on {} is larger than 8 MiB; give the clones a smaller one",
            disc.path().display()
        ))),
        file => file.map(|file| disc.read(&file, 0, SIZE_LIMIT)).transpose(),
    }
}
