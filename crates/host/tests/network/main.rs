//! Taps, bridges and passt, against the real kernel, iproute2, Open vSwitch and passt.

mod passt;
mod tap;
mod vlan;

use std::fmt::Display;
use std::thread;

use rustix::thread::{Gid, Uid, set_thread_groups, set_thread_res_gid, set_thread_res_uid};

const NOBODY: u32 = 65534;

/// Runs `work` on a thread without privileges, or skips it where there is no other user to be.
fn as_nobody(work: impl FnOnce() + Send) {
    let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    let drop_privileges = || {
        set_thread_groups(&[])?;
        set_thread_res_gid(group, group, group)?;
        set_thread_res_uid(user, user, user)
    };
    thread::scope(|scope| {
        scope.spawn(|| match drop_privileges() {
            Ok(()) => work(),
            Err(error) => stent_testkit::skip(&format!("only root can change users: {error}")),
        });
    });
}

#[track_caller]
fn assert_refused<T>(result: Result<T, impl Display>, words: &str) {
    let message = result.err().expect("it should fail").to_string();
    assert!(message.contains(words), "{message}");
}
