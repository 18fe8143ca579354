//! The size of the pages under guest RAM.

use super::{boot_with, without_extensions, write_to};
use crate::doctor::facts::{Extension, path};
use crate::doctor::finding::{Known, Unreadable};
use crate::doctor::{Facts, Finding, Observation};

const COST: &str = "Each 4 KiB that the guest first touches takes an exit, and TLB misses are \
    more frequent and slower.";
/// A guest has some small pages whatever the host does, as around its firmware.
const ENOUGH_BYTES: f64 = (64 << 20) as f64;

pub(super) fn huge_pages(facts: &Facts) -> Known<Finding> {
    let on_hugetlbfs = (facts.vm.iter()).any(|vm| vm.later.description.hugetlbfs);
    if !on_hugetlbfs {
        let (global, for_2_mib) = (facts.file(path::THP)?, facts.file(path::THP_2_MIB));
        let for_2_mib = for_2_mib.unwrap_or("[inherit]");
        if !stent_host::huge_pages_follow_advice(global, for_2_mib, "") {
            let decisive = match for_2_mib.contains("[inherit]") {
                true => path::THP,
                false => path::THP_2_MIB,
            };
            let seen = "Transparent huge pages are off.";
            return Ok(Finding::warn(seen, COST, write_to("madvise", decisive)));
        }
    }
    // It reads `never` too, which is off for good.
    if facts.parameter("kvm", "nx_huge_pages")? == "Y" {
        return Ok(Finding::warn(
            "KVM splits each huge page that a guest runs code from.",
            COST,
            boot_with("kvm.nx_huge_pages=off"),
        )
        .weakening("A hostile guest can then stop the host, through the iTLB multihit erratum."));
    }
    Ok(Finding::ok(match on_hugetlbfs {
        true => "The VM's RAM is from hugetlbfs.",
        false => "Guests can have transparent huge pages.",
    }))
}

pub(super) fn mapped_pages(facts: &Facts, vm: &Observation) -> Known<Finding> {
    if facts.extension()? == Extension::Neither {
        return Ok(without_extensions());
    }
    let bytes = |counter: &str, page_bytes: u32| {
        let pages = vm.later.vm.get(counter);
        let pages = pages.ok_or_else(|| Unreadable(format!("KVM gives no count of {counter}.")))?;
        Ok(*pages as f64 * f64::from(page_bytes))
    };
    let huge = bytes("pages_2m", 2 << 20)? + bytes("pages_1g", 1 << 30)?;
    let all = huge + bytes("pages_4k", 4 << 10)?;
    if all < ENOUGH_BYTES {
        return Ok(Finding::unknown(
            "The guest has touched too little to tell.",
        ));
    }
    let (percent, mebibytes) = (100.0 * huge / all, all / f64::from(1 << 20));
    let seen = format!("{percent:.0}% of the {mebibytes:.0} MiB that KVM maps is in huge pages.");
    let remedy = "If the check huge-pages is ok, the host's memory is fragmented. Reserve pages \
        at boot with `hugepages=N`, and give the VM `hugepages = \"2M\"`.";
    Ok(match percent >= 50.0 {
        true => Finding::ok(seen),
        false => Finding::warn(seen, COST, remedy),
    })
}
