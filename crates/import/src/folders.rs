//! Which of the host's files a definition may name.
//!
//! A definition may come from anyone, so its paths are only hints. It gets the disks that lie beside
//! it, and what is in the folders that the user has named. Whatever else lies beside it, as in a
//! home directory, stays out of reach.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use crate::{Refusal, Window, extension};

/// Where Hyper-V's export puts them.
const HYPER_V_DISKS: &str = "Virtual Hard Disks";
const EXTENSIONS: &str = "vmdk vhdx avhdx vhd avhd vhds qcow2 raw img iso fd nvram permall";
/// No real path is deeper, and each step costs a look into each folder.
const MAX_STEPS: usize = 32;

const MISSING: &str = "it is not beside the definition, or in a folder that `--search` names; copy \
    it there, or add `--search FOLDER` if you trust the definition with all that is in that folder";

/// Its paths are without links.
pub struct Folders {
    beside: [PathBuf; 2],
    searched: Vec<PathBuf>,
}

impl Folders {
    pub fn new(home: &Path, searched: &[PathBuf]) -> Result<Self, Refusal> {
        let resolve = |folder: &PathBuf| {
            let resolved = folder.canonicalize().ok().filter(|it| it.is_dir());
            resolved.ok_or_else(|| {
                Refusal::new(format_args!(
                    "can't have its files in {}, which is no folder; check `--search`",
                    folder.display()
                ))
            })
        };
        Ok(Self {
            beside: [home.into(), home.join(HYPER_V_DISKS)],
            searched: searched.iter().map(resolve).collect::<Result<_, _>>()?,
        })
    }

    /// Takes a relative `name` from the file `by`. Failing that, it takes the file whose path ends
    /// most like the name.
    pub fn find(&self, by: &Path, name: &str) -> io::Result<Window> {
        let is_relative = !name.starts_with(['/', '\\']) && !name.contains(':');
        let as_written = is_relative.then(|| by.with_file_name(name.replace('\\', "/")));
        if let Some(path) = as_written.and_then(|it| self.allowed(&it)) {
            return Window::open(&path);
        }
        // From the last one back.
        let steps = name
            .rsplit(['/', '\\'])
            .filter(|it| !["", "."].contains(it));
        let steps = Vec::from_iter(steps.take_while(|it| *it != "..").take(MAX_STEPS));
        let ends = (1..=steps.len()).map(|count| PathBuf::from_iter(steps[..count].iter().rev()));
        let searched = ends.flat_map(|end| self.searched.iter().map(move |it| it.join(&end)));
        let last = steps.first().into_iter();
        let beside = last.flat_map(|last| self.beside.iter().map(move |it| it.join(last)));
        let rank = |path: PathBuf| {
            let pairs = path.iter().rev().zip(&steps);
            (pairs.take_while(|(one, other)| one == *other).count(), path)
        };
        let found = searched.chain(beside).filter_map(|it| self.allowed(&it));
        let mut found = BTreeSet::from_iter(found.map(rank));
        let (likeness, best) = found
            .pop_last()
            .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, MISSING))?;
        let is_rival = |(its, path): &&(usize, PathBuf)| {
            *its == likeness && path.canonicalize().ok() != best.canonicalize().ok()
        };
        match found.iter().find(is_rival) {
            Some((_, rival)) => Err(io::Error::other(format!(
                "it may be {} or {}; write the right one's path in a copy of the definition",
                best.display(),
                rival.display()
            ))),
            None => Window::open(&best),
        }
    }

    /// Returns it with its folder's true name, and its own.
    fn allowed(&self, path: &Path) -> Option<PathBuf> {
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        let target = path.canonicalize().ok().filter(|it| !it.is_dir())?;
        let is_searched = |path: &Path| self.searched.iter().any(|it| path.starts_with(it));
        let is_beside = self.beside.iter().any(|it| Some(&**it) == target.parent());
        // A volume's name is a link out of its group's folder, which only root can have made.
        let is_volume = || {
            let is_device = target
                .metadata()
                .is_ok_and(|it| it.file_type().is_block_device());
            is_device && path.starts_with("/dev") && is_searched(&path)
        };
        (is_searched(&target) || is_beside && is_a_disks_name(&target) || is_volume())
            .then_some(path)
    }
}

fn is_a_disks_name(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_proxmox_volume =
        ["vm-", "base-"].iter().any(|it| name.starts_with(it)) && name.contains("-disk-");
    // A piece's number and `.gz` come after the extension.
    let whole = name
        .trim_end_matches(|it: char| it.is_ascii_digit())
        .strip_suffix('.');
    let whole = whole.unwrap_or(&name).trim_end_matches(".gz");
    let extension = extension(whole.as_ref());
    is_proxmox_volume || EXTENSIONS.split(' ').any(|it| it == extension)
}
