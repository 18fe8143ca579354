//! Mapping the guest's RAM.

use std::io;

use stent_devices::memory::{self, HostMemory, Memory};

use crate::{Error, ErrorKind, Size, plan};

pub(super) fn allocate(plan: &plan::Memory) -> Result<Memory, Error> {
    let page = plan.pool.map(|page| page.bytes() as usize);
    let map = |size| {
        let memory = match page {
            _ if plan.is_shared => HostMemory::shared(size, page)?,
            Some(page) => HostMemory::from_pool(size, page)?,
            None => HostMemory::new(size)?,
        };
        if plan.is_merged {
            memory.allow_merging()?;
        }
        if let Some(nodes) = &plan.nodes {
            let (address, size) = memory.whole_pages();
            stent_host::bind_memory(address.addr(), size, &nodes.0)?;
        }
        // The pool's promise of pages holds for no one node, and a fault without one is fatal.
        if page.is_some() {
            memory.populate()?;
        }
        Ok(memory)
    };
    let allocate = || memory::allocate_with(&plan.ram, map).map_err(|error| explain(plan, &error));
    match plan.is_shared || plan.nodes.is_some() {
        // No role may make a file in memory, or bind memory to a node.
        true => stent_sandbox::launch(allocate),
        false => allocate(),
    }
}

fn explain(plan: &plan::Memory, error: &io::Error) -> Error {
    let pool = |page: Size| {
        let pages: u64 = plan
            .ram
            .iter()
            .map(|range| (range.end - range.start).div_ceil(page.bytes()))
            .sum();
        let place = match &plan.nodes {
            Some(nodes) => format!("/sys/devices/system/node/node{}", nodes.0[0]),
            None => "/sys/kernel/mm".into(),
        };
        let kib = page.bytes() >> 10;
        format!(
            "it needs {pages} free pages of {page}, so raise {place}/hugepages/hugepages-{kib}kB/nr_hugepages"
        )
    };
    let remedy = match (plan.pool, &plan.nodes) {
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
