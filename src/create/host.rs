//! What a request needs of this host.

use std::fmt::Display;

use stent_cpu::{Plan, PlanError, Wishes};

use crate::{Error, ErrorKind, Size};

pub(super) fn check_memory(memory: Size) -> Result<(), Error> {
    match stent_host::memory_bytes().filter(|&host| memory.bytes() > host) {
        Some(host) => Err(Error::config(format_args!(
            "{memory} of memory is more than this host's {} MiB of RAM and swap; give `--memory` \
             less",
            host >> 20
        ))),
        None => Ok(()),
    }
}

pub(super) fn check_nesting() -> Result<(), Error> {
    let refuse = |why: &dyn Display| {
        let message = format!("`--vbs` can't work here: {why}");
        Error::new(ErrorKind::Host, message)
    };
    let facts = stent_host::open_kvm().and_then(|kvm| stent_host::cpu_facts(&kvm));
    let facts = facts.map_err(|error| refuse(&error))?;
    let wishes = Wishes {
        nested: true,
        ..Wishes::default()
    };
    match Plan::new(&facts, &wishes) {
        Ok(_) => Ok(()),
        Err(PlanError::NoNesting) => Err(refuse(
            &"this host's KVM offers no nested virtualisation; load kvm_intel or kvm_amd with \
             nested=1, or leave out `--vbs`",
        )),
        Err(error) => Err(refuse(&error)),
    }
}
