//! Microsoft's certificates in the VMs' variable stores.

use stent_host::Certificate;

use crate::doctor::finding::{Known, Unreadable};
use crate::doctor::{Facts, Finding};

pub(super) fn certificates(facts: &Facts) -> Known<Finding> {
    let vms = &facts.probes.vms;
    let (mut outdated, mut lacking, mut unread) = (Vec::new(), Vec::new(), Vec::new());
    for vm in vms {
        match &vm.lacking_certificates {
            Ok(none) if none.is_empty() => {}
            Ok(some) => {
                outdated.push(vm.directory.as_str());
                lacking.extend(some.iter().copied());
            }
            Err(why) => unread.push(format!("{} can't be checked: {why}.", vm.directory)),
        }
    }
    let (directory, subject) = match outdated[..] {
        [] if vms.is_empty() => return Ok(Finding::not_applicable("No VM was found.")),
        [] if unread.is_empty() => {
            let seen = "No VM that was found depends on Microsoft's 2011 certificates alone.";
            return Ok(Finding::ok(seen));
        }
        [] => return Err(Unreadable(unread.join(" "))),
        [only] => (only, format!("The VM in {only} lacks")),
        _ => ("DIR", format!("The VMs in {} lack", outdated.join(", "))),
    };
    let lacking = Certificate::ALL
        .iter()
        .copied()
        .filter(|it| lacking.contains(it));
    let lacking = Certificate::list(&Vec::from_iter(lacking));
    unread.insert(0, format!("{subject} {lacking}."));
    Ok(Finding::warn(
        unread.join(" "),
        "Microsoft's 2011 certificates have expired. A boot loader or a revocation list that is \
         signed only with their successors is refused.",
        format!(
            "Suspend BitLocker in the guest, shut it down, and run \
             `stent update-certificates {directory}`."
        ),
    ))
}
