//! Which host CPUs a VM's threads may run on.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::spec::Spec;
use crate::{Error, IdList};

/// What placement needs to know of a host.
pub(crate) trait Topology {
    /// The CPUs that the process may use.
    fn allowed(&self) -> Vec<usize>;

    /// `None` if there is no such node.
    fn cpus_of_node(&self, node: usize) -> Option<Vec<usize>>;

    /// The threads of a CPU's core, itself among them.
    fn siblings(&self, cpu: usize) -> Option<Vec<usize>>;
}

pub(crate) struct ThisHost;

impl Topology for ThisHost {
    fn allowed(&self) -> Vec<usize> {
        // A pinned thread may move to CPUs that it did not inherit, such as isolated ones. Asking
        // for all of them leaves those that the process's cpuset has.
        let (inherited, everything) = (affinity(), Vec::from_iter(0..CpuSet::MAX_CPU));
        _ = pin_this_thread(&everything);
        let allowed = affinity();
        _ = pin_this_thread(&inherited);
        allowed
    }

    fn cpus_of_node(&self, node: usize) -> Option<Vec<usize>> {
        read_list(&format!("/sys/devices/system/node/node{node}/cpulist"))
    }

    fn siblings(&self, cpu: usize) -> Option<Vec<usize>> {
        read_list(&format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        ))
    }
}

fn read_list(path: &str) -> Option<Vec<usize>> {
    let list = fs::read_to_string(path).ok()?.parse();
    Some(list.map_or(Vec::new(), |IdList(ids)| ids))
}

/// The CPUs that the calling thread may run on now.
pub(crate) fn affinity() -> Vec<usize> {
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| set.is_set(cpu))
        .collect()
}

/// The threads that it then starts inherit this.
pub(crate) fn pin_this_thread(cpus: &[usize]) -> Result<(), Error> {
    sched_setaffinity(None, &cpu_set(cpus)).map_err(Error::host("pin a thread"))
}

pub(crate) fn cpu_set(cpus: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    set
}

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
    /// `None` if the settings leave it all to the scheduler. `inherited` is where the VM's owner runs.
    pub fn choose(
        settings: &Spec,
        host: &impl Topology,
        inherited: Vec<usize>,
    ) -> Result<Option<Self>, Error> {
        let count = settings.cpus.vcpus() as usize;
        let pinned = settings.pin_vcpus.as_ref().map(|list| list.0.as_slice());
        let one_each = pinned.filter(|cpus| cpus.len() == count);
        if settings.dedicated_cores && one_each.is_none() {
            return Err(Error::config(format_args!(
                "`dedicated-cores` needs a host CPU for each vCPU; name {count} in `pin-vcpus`"
            )));
        }
        if (&settings.pin_vcpus, &settings.pin_io, &settings.numa_nodes) == (&None, &None, &None) {
            return Ok(None);
        }

        let allowed = host.allowed();
        for (key, list) in [
            ("pin-vcpus", &settings.pin_vcpus),
            ("pin-io", &settings.pin_io),
        ] {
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
        let unpinned = match &settings.numa_nodes {
            Some(nodes) => near(nodes, host, inherited)?,
            None => inherited,
        };
        let vcpus = match (one_each, pinned) {
            (Some(cpus), _) => cpus.iter().map(|&cpu| vec![cpu]).collect(),
            (None, shared) => vec![shared.unwrap_or(&unpinned).to_vec(); count],
        };

        let dedicated = one_each
            .filter(|_| settings.dedicated_cores)
            .unwrap_or_default();
        let io = match &settings.pin_io {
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
        let mut guest_cores = dedicated.chunks(settings.cpus.threads() as usize);
        Ok(Some(Self {
            vcpus,
            io,
            exclusive_cores: settings.dedicated_cores && guest_cores.all(exclusive),
        }))
    }
}

/// Those of `cpus` that are on the nodes, or all of them if none is: a node may have only memory.
fn near(nodes: &IdList, host: &impl Topology, cpus: Vec<usize>) -> Result<Vec<usize>, Error> {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Two nodes of two cores of two threads. CPU 7 belongs to another cpuset.
    struct Server;

    impl Topology for Server {
        fn allowed(&self) -> Vec<usize> {
            (0..7).collect()
        }

        fn cpus_of_node(&self, node: usize) -> Option<Vec<usize>> {
            (node < 2).then(|| (4 * node..4 * node + 4).collect())
        }

        fn siblings(&self, cpu: usize) -> Option<Vec<usize>> {
            Some(vec![cpu & !1, cpu | 1])
        }
    }

    fn place(settings: &str) -> Result<String, String> {
        let settings: Spec = toml::from_str(&settings.replace("; ", "\n")).unwrap();
        match Placement::choose(&settings, &Server, (0..6).collect()) {
            Ok(None) => Ok("free".into()),
            Ok(Some(Placement {
                vcpus,
                io,
                exclusive_cores,
            })) => Ok(format!("{vcpus:?} {io:?} {exclusive_cores}")),
            Err(error) => Err(error.to_string()),
        }
    }

    #[test]
    fn threads_go_where_the_settings_say() {
        let dedicated = "dedicated-cores = true; pin-vcpus = '2,3'";
        for (settings, expected) in [
            ("cpus = 2", "free"),
            (
                "cpus = 2; pin-vcpus = '6,1'; pin-io = 0",
                "[[6], [1]] [0] false",
            ),
            (
                "cpus = 2; pin-vcpus = '1-3'",
                "[[1, 2, 3], [1, 2, 3]] [0, 1, 2, 3, 4, 5] false",
            ),
            ("numa-nodes = 1", "[[4, 5]] [4, 5] false"),
            (
                &format!("cpus = 2; numa-nodes = 0; {dedicated}"),
                "[[2], [3]] [0, 1] false",
            ),
            (
                &format!("cpus = 'threads=2'; {dedicated}"),
                "[[2], [3]] [0, 1, 4, 5] true",
            ),
        ] {
            assert_eq!(place(settings).as_deref(), Ok(expected), "{settings}");
        }
    }

    #[test]
    fn an_impossible_placement_names_its_remedy() {
        for (settings, expected) in [
            (
                "pin-io = 7",
                "`pin-io` names CPU 7, which is absent or not this process's; choose from 0-6",
            ),
            ("numa-nodes = 2", "no NUMA node 2"),
            (
                "cpus = 2; dedicated-cores = true; pin-vcpus = 1",
                "name 2 in `pin-vcpus`",
            ),
            (
                "dedicated-cores = true; pin-vcpus = 1; pin-io = '0-1'",
                "name others in `pin-io`",
            ),
            (
                "cpus = 6; dedicated-cores = true; pin-vcpus = '0-5'",
                "name others in `pin-io`",
            ),
        ] {
            let error = place(settings).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
