//! Which host CPUs a VM's threads may run on.

use super::host::Host;
use crate::spec::Spec;
use crate::{Error, IdList};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    /// For each vCPU.
    pub vcpus: Vec<Vec<usize>>,
    /// For every other thread.
    pub io: Vec<usize>,
    /// No vCPU shares a core with anything but its siblings in the guest.
    pub exclusive_cores: bool,
}

impl Placement {
    /// `None` if the settings leave it all to the scheduler.
    pub fn choose(spec: &Spec, host: &impl Host) -> Result<Option<Self>, Error> {
        let count = spec.cpus.vcpus() as usize;
        let pinned = spec.pin_vcpus.as_ref().map(|list| list.0.as_slice());
        let one_each = pinned.filter(|cpus| cpus.len() == count);
        if spec.dedicated_cores && one_each.is_none() {
            return Err(Error::config(format_args!(
                "`dedicated-cores` needs a host CPU for each vCPU; name {count} in `pin-vcpus`"
            )));
        }
        if (&spec.pin_vcpus, &spec.pin_io, &spec.numa_nodes) == (&None, &None, &None) {
            return Ok(None);
        }

        let (allowed, inherited) = (host.allowed_cpus(), host.affinity());
        for (key, list) in [("pin-vcpus", &spec.pin_vcpus), ("pin-io", &spec.pin_io)] {
            if let Some(cpu) = list
                .iter()
                .flat_map(|list| &list.0)
                .find(|cpu| !allowed.contains(cpu))
            {
                return Err(Error::config(format_args!(
                    "`{key}` names CPU {cpu}, which is absent or not this process's; choose from {}",
                    IdList(allowed)
                )));
            }
        }
        let unpinned = match &spec.numa_nodes {
            Some(nodes) => near(nodes, host, inherited)?,
            None => inherited,
        };
        let vcpus = match (one_each, pinned) {
            (Some(cpus), _) => cpus.iter().map(|&cpu| vec![cpu]).collect(),
            (None, shared) => vec![shared.unwrap_or(&unpinned).to_vec(); count],
        };

        let dedicated = one_each
            .filter(|_| spec.dedicated_cores)
            .unwrap_or_default();
        let io = match &spec.pin_io {
            Some(list) => list.0.clone(),
            None => unpinned
                .into_iter()
                .filter(|cpu| !dedicated.contains(cpu))
                .collect(),
        };
        // A vCPU that never leaves the guest would hold up any thread that shared its CPU.
        if io.is_empty() || io.iter().any(|cpu| dedicated.contains(cpu)) {
            return Err(Error::config(
                "`dedicated-cores` leaves the I/O threads no CPU of their own; name others in `pin-io`",
            ));
        }
        let exclusive = |core: &[usize]| {
            let is_ours = |siblings: Vec<usize>| siblings.iter().all(|cpu| core.contains(cpu));
            core.iter()
                .all(|&cpu| host.siblings(cpu).is_some_and(is_ours))
        };
        let mut guest_cores = dedicated.chunks(spec.cpus.threads() as usize);
        Ok(Some(Self {
            vcpus,
            io,
            exclusive_cores: spec.dedicated_cores && guest_cores.all(exclusive),
        }))
    }
}

/// Those of `cpus` that are on the nodes, or all of them if none is: a node may have only memory.
fn near(nodes: &IdList, host: &impl Host, cpus: Vec<usize>) -> Result<Vec<usize>, Error> {
    let mut near = Vec::new();
    for &node in &nodes.0 {
        near.extend(host.cpus_of_node(node).ok_or_else(|| {
            Error::config(format_args!(
                "this host has no NUMA node {node}; `lscpu` lists its nodes"
            ))
        })?);
    }
    near.retain(|cpu| cpus.contains(cpu));
    Ok(if near.is_empty() { cpus } else { near })
}
