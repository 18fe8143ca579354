//! Checking a memory size against the host, and mapping that much.

use std::io;
use std::ops::Range;

use stent_boot::layout::Layout;
use stent_cpu::Plan;
use stent_devices::memory::{self, HostMemory, Memory};

use crate::spec::Spec;
use crate::{Error, ErrorKind, Size, kvm};

pub(super) fn lay_out(
    settings: &Spec,
    plan: &Plan,
    notes: &mut Vec<String>,
) -> Result<Layout, Error> {
    let size = settings.memory();
    if size.bytes() > kvm::MAX_RAM {
        return Err(Error::config(format_args!(
            "{size} of memory is more than KVM can map in one piece; give the VM at most {}",
            Size::from_bytes(kvm::MAX_RAM)
        )));
    }
    if let Some(host) = stent_host::memory_bytes().filter(|&host| size.bytes() > host) {
        return Err(Error::config(format_args!(
            "{size} of memory is more than this host's {} MiB of RAM and swap; give the VM less",
            host >> 20
        )));
    }
    check_reclaiming(settings, notes)?;
    if settings.hugepages.0.is_none() && is_shared(settings) {
        if !stent_host::shared_huge_pages() {
            notes.push(
                "Memory that is shared with a vhost-user backend gets no huge pages on this host, \
                 which slows the guest; set `hugepages` to 2M, or write `advise` to \
                 /sys/kernel/mm/transparent_hugepage/shmem_enabled."
                    .into(),
            );
        }
    } else if settings.hugepages.0.is_none() && !stent_host::transparent_huge_pages() {
        notes.push(
            "Transparent huge pages are off, which slows the guest's memory; write `madvise` to \
             /sys/kernel/mm/transparent_hugepage/enabled."
                .into(),
        );
    }
    Layout::new(size.bytes(), plan.physical_address_bits()).map_err(Error::config)
}

/// The balloon and KSM give pages back to the host, which works only for its ordinary ones.
fn check_reclaiming(settings: &Spec, notes: &mut Vec<String>) -> Result<(), Error> {
    let key = match (settings.balloon, settings.ksm) {
        (true, _) => "balloon",
        (_, true) => "ksm",
        _ => return Ok(()),
    };
    if settings.hugepages.0.is_some() || is_shared(settings) {
        let holder = match is_shared(settings) {
            true => "a vhost-user backend may pin",
            false => "`hugepages` reserves",
        };
        return Err(Error::config(format_args!(
            "`{key}` can't give back memory that {holder}; drop one of the two"
        )));
    }
    match settings.ksm.then(stent_host::merges_pages) {
        Some(None) => {
            let message = "this kernel has no KSM; drop `ksm`, or use one with CONFIG_KSM";
            return Err(Error::new(ErrorKind::Host, message));
        }
        Some(Some(false)) => notes.push(
            "KSM is not running, so none of the guest's pages is merged yet; write 1 to \
             /sys/kernel/mm/ksm/run."
                .into(),
        ),
        _ => {}
    }
    Ok(())
}

pub(super) fn allocate(settings: &Spec, ranges: &[Range<u64>]) -> Result<Memory, Error> {
    let map = |size| {
        let memory = match settings.hugepages.0 {
            page if is_shared(settings) => {
                HostMemory::shared(size, page.map(|page| page.bytes() as usize))?
            }
            Some(page) => HostMemory::from_pool(size, page.bytes() as usize)?,
            None => HostMemory::new(size)?,
        };
        if settings.ksm {
            memory.allow_merging()?;
        }
        if let Some(nodes) = &settings.numa_nodes {
            let (address, size) = memory.whole_pages();
            stent_host::bind_memory(address.addr(), size, &nodes.0)?;
        }
        // The pool's promise of pages holds for no one node, and a fault without one is fatal.
        if settings.hugepages.0.is_some() {
            memory.populate()?;
        }
        Ok(memory)
    };
    memory::allocate_with(ranges, map).map_err(|error| explain(settings, ranges, &error))
}

/// Whether another process maps the guest's RAM.
fn is_shared(settings: &Spec) -> bool {
    !settings.vhost_user_scsi.is_empty()
}

fn explain(settings: &Spec, ranges: &[Range<u64>], error: &io::Error) -> Error {
    let pool = |page: Size| {
        let pages: u64 = ranges
            .iter()
            .map(|range| (range.end - range.start).div_ceil(page.bytes()))
            .sum();
        let place = match &settings.numa_nodes {
            Some(nodes) => format!("/sys/devices/system/node/node{}", nodes.0[0]),
            None => "/sys/kernel/mm".into(),
        };
        let kib = page.bytes() >> 10;
        format!(
            "it needs {pages} free pages of {page}, so raise {place}/hugepages/hugepages-{kib}kB/nr_hugepages"
        )
    };
    let remedy = match (settings.hugepages.0, &settings.numa_nodes) {
        (Some(page), _) => pool(page),
        (None, Some(nodes)) => {
            format!("check that this process may use the memory of NUMA nodes {nodes}")
        }
        (None, None) => "give the VM less, or check `ulimit -v` and vm.overcommit_memory".into(),
    };
    Error::new(
        ErrorKind::Host,
        format_args!("cannot map the guest's memory: {error}; {remedy}"),
    )
}
