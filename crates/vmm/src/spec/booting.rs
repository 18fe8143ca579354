//! How a spec boots.

use std::path::Path;

use super::boot::{BIOS, is_firmware_word};
use super::{BootKind, BootOrder, DiskSpec, Spec};

impl Spec {
    /// Keeps `boot` naming the same disks, now that some of those from `before` have gone or moved.
    pub fn follow_disks(&mut self, before: &[DiskSpec]) {
        let Some(BootOrder(entries)) = &mut self.boot else {
            return;
        };
        entries.retain_mut(|entry| {
            let (BootKind::Disk, Some(position)) = (entry.kind, entry.position) else {
                return true;
            };
            let is_it = |it: &DiskSpec| before.get(position).is_some_and(|was| was.path == it.path);
            if !self.disks.get(position).is_some_and(is_it) {
                entry.position = self.disks.iter().position(is_it);
            }
            entry.position.is_some()
        });
        self.boot.take_if(|order| order.0.is_empty());
    }

    pub fn boots_bios(&self) -> bool {
        self.kernel.is_none() && self.firmware.as_deref() == Some(BIOS.as_ref())
    }

    pub fn boots_uefi(&self) -> bool {
        self.kernel.is_none() && !self.boots_bios()
    }

    /// The UEFI firmware that it names, unless that is left to the host.
    pub fn firmware_file(&self) -> Option<&Path> {
        (self.firmware.as_deref()).filter(|path| !is_firmware_word(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_names_the_same_disks_after_one_is_removed() {
        let disk = |path: &str| DiskSpec {
            path: path.into(),
            ..DiskSpec::default()
        };
        for (before, after) in [
            ("disk2,net1,disk1,disk0,disk", Some("disk1,net1,disk0,disk")),
            ("disk1", None),
        ] {
            let mut spec = Spec {
                disks: vec![disk("a"), disk("c")],
                boot: before.parse().ok(),
                ..Spec::default()
            };
            spec.follow_disks(&["a", "b", "c"].map(disk));
            assert_eq!(spec.boot.map(|it| it.to_string()).as_deref(), after);
        }
    }
}
