//! The files and disks that an OVF's hardware refers to.

use std::collections::{BTreeSet, HashMap};

use roxmltree::Node;

use super::{sections, unit};
use crate::xml::Element;
use crate::{Disk, FileName, Refusal, value};

/// Both by their ids.
pub struct Catalogue<'a> {
    files: HashMap<&'a str, Node<'a, 'a>>,
    disks: HashMap<&'a str, Node<'a, 'a>>,
}

impl<'a> Catalogue<'a> {
    pub fn of(envelope: Node<'a, 'a>) -> Self {
        let files = envelope.all("References").flat_map(|it| it.all("File"));
        let disks = sections(envelope, "DiskSection").flat_map(|it| it.all("Disk"));
        Self {
            files: files.filter_map(|it| Some((it.get("id")?, it))).collect(),
            disks: disks
                .filter_map(|it| Some((it.get("diskId")?, it)))
                .collect(),
        }
    }

    /// `resource` is such as `ovf:/disk/ID` or `ovf:/file/ID`.
    pub fn disk(&self, resource: &str) -> Result<Disk, Refusal> {
        let id = id(resource);
        let Some(disk) = self.disks.get(id).filter(|_| !resource.contains("/file/")) else {
            let file = Some(self.file(id, None)?);
            return Ok(Disk {
                file,
                ..Disk::default()
            });
        };
        if disk.get("parentRef").is_some() {
            return Err(Refusal::new(
                "has a disk that is the difference from another; export it without delta disks",
            ));
        }
        let format = disk.get("format").unwrap_or_default().to_ascii_lowercase();
        let file = disk
            .get("fileRef")
            .map(|id| self.file(id, Some(&format)))
            .transpose()?;
        let unit = unit(
            "a disk's unit",
            disk.get("capacityAllocationUnits").unwrap_or("byte"),
        )?;
        let capacity = value::bytes(
            "a disk's capacity",
            disk.get("capacity").unwrap_or_default(),
            unit,
        );
        // It may be a property's value, where an image has a size of its own.
        let capacity = if file.is_some() {
            capacity.ok()
        } else {
            Some(capacity?)
        };
        Ok(Disk {
            file,
            capacity,
            ..Disk::default()
        })
    }

    /// Whether oVirt boots from it.
    pub fn boots(&self, resource: &str) -> bool {
        self.disks
            .get(id(resource))
            .is_some_and(|it| it.get("boot") == Some("true"))
    }

    /// The ids of the disks that no VM's hardware refers to.
    pub fn unattached(&self, envelope: Node<'a, 'a>) -> BTreeSet<&'a str> {
        let mut ids = BTreeSet::from_iter(self.disks.keys().copied());
        for resource in envelope
            .descendants()
            .filter(|it| it.name() == "HostResource")
        {
            ids.remove(id(resource.content().unwrap_or_default()));
        }
        ids
    }

    /// `format` is the address of its specification.
    fn file(&self, id: &str, format: Option<&str>) -> Result<FileName, Refusal> {
        let file = self.files.get(id).filter(|it| it.get("href").is_some());
        let file =
            file.ok_or_else(|| value::bad("a disk or a file", id, "the id of one that it lists"))?;
        let is_gzipped = match file.get("compression") {
            None | Some("identity") => false,
            Some("gzip") => true,
            Some(other) => {
                return Err(value::bad("a file's compression", other, "`gzip`, or none"));
            }
        };
        let is_stream_optimized = format.is_some_and(|it| it.ends_with("streamoptimized"));
        let is_named = |key: &&str| format.is_some_and(|it| it.contains(key));
        let format = ["vmdk", "vhdx", "vhd", "qcow", "raw"]
            .into_iter()
            .find(is_named);
        let format = format.map(|it| if it == "qcow" { "qcow2" } else { it });
        Ok(FileName {
            is_stream_optimized,
            is_gzipped,
            is_chunked: file.get("chunkSize").is_some(),
            length: file.get("size").and_then(|it| it.parse().ok()),
            ..FileName::new(file.get("href").unwrap_or_default(), format)
        })
    }
}

fn id(resource: &str) -> &str {
    resource.rsplit('/').next().unwrap_or_default()
}
