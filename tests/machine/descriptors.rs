//! Files that an embedder has opened, and that have no path.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use stent::{Cdrom, Config, Disk, Net, Vm};
use stent_guests::TEST_GUEST;

use crate::harness::{MIB, assert_same_bytes, noise, scenario};

fn nameless(contents: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents).unwrap();
    file
}

#[test]
fn a_guest_boots_from_and_copies_between_files_without_paths() {
    let (image, copy) = (noise(3, MIB), nameless(&[0; MIB]));
    // The least that passes for ISO 9660: the signature of its primary volume descriptor.
    let mut disc = vec![0; MIB];
    disc[0x8000..][..6].copy_from_slice(b"\x01CD001");
    let copier = scenario!("copy-disks bytes={MIB}").configure(|config| {
        (config.kernel_file(nameless(TEST_GUEST), "guest"))
            .initrd_file(nameless(b"unused"), "initrd")
            .disk(Disk::from_file(nameless(&image), "a.raw").readonly(true))
            .disk(Disk::from_file(copy.try_clone().unwrap(), "b.raw"))
            .cdrom(Cdrom::from_file(nameless(&disc), "c.iso"))
    });
    copier.pass();
    let mut found = vec![0; MIB];
    copy.read_exact_at(&mut found, 0).unwrap();
    assert_same_bytes(&found, &image);
}

#[test]
fn an_unfit_descriptor_or_a_second_use_is_refused() {
    if !stent_testkit::require_kvm() {
        return;
    }
    let config = || {
        Config::builder()
            .kernel_file(nameless(TEST_GUEST), "guest")
            .cmdline("spin")
    };
    let refusal = |config: Config| Vm::start(config).unwrap_err().to_string();
    let read_only = File::open(std::env::current_exe().unwrap()).unwrap();
    let unwritable = config().disk(Disk::from_file(read_only, "a.raw"));
    assert!(refusal(unwritable.build()).contains("readonly"));
    let no_tap = config().net(Net::from_tap(vec![nameless(b"").into()], [2; 6]));
    assert!(refusal(no_tap.build()).contains("IFF_VNET_HDR"));

    let once = config().build();
    let _first = Vm::start(once.clone()).unwrap();
    assert!(refusal(once).contains("open it anew"));
}
