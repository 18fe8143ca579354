//! Reading small files: the user's, and those in which the kernel describes itself.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

/// The start of a file, which may be a pipe or a device without an end.
pub fn read_at_most(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The first value of this name in a file such as `/proc/cpuinfo`, without any quotes around it.
pub fn file_field(path: &str, name: &str, separator: char) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(separator));
    let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
    Some(value.trim().trim_matches('"').into())
}

/// Nothing, if the directory can't be read.
pub fn names_in(directory: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// Those of each KVM module, as `module.parameter`, with the values that this user may read.
pub fn kvm_parameters() -> BTreeMap<String, Option<String>> {
    let mut parameters = BTreeMap::new();
    for module in names_in("/sys/module").filter(|name| name.starts_with("kvm")) {
        let directory = format!("/sys/module/{module}/parameters");
        for name in names_in(&directory) {
            let value = fs::read_to_string(format!("{directory}/{name}"));
            parameters.insert(format!("{module}.{name}"), value.ok());
        }
    }
    parameters
}
