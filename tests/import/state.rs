//! UEFI variables and the TPM, judged by virt-fw-vars and tpm2-tools.

use std::fs;

use stent_testkit::{VirtFirmware, assert_has, ovmf, require_program};

use crate::definitions::proxmox_disks;
use crate::scene::{Scene, expect_omissions, scene};

/// Runs tpm2-tools against the state that swtpm's option names.
fn with_tpm(scene: &Scene, state: &str, script: &str) {
    scene.shell(&format!(
        "rm -f socket socket.ctrl
         swtpm socket --tpm2 --tpmstate {state} --flags not-need-init \
             --server type=unixio,path=socket --ctrl type=unixio,path=socket.ctrl 2>swtpm.log &
         trap 'kill $!; wait' EXIT
         export TPM2TOOLS_TCTI=swtpm:path=socket
         for _ in $(seq 600); do tpm2_startup -c 2>/dev/null && break; sleep 0.1; done
         {script}"
    ));
}

const STORE: &str = "tpm2_nvdefine -s 6 0x1500016; printf secret | tpm2_nvwrite -i - 0x1500016";
const FIND: &str = "[ $(tpm2_nvread -s 6 0x1500016) = secret ]";

fn tools() -> Option<VirtFirmware> {
    require_program("swtpm", "swtpm")?;
    require_program("tpm2_nvread", "tpm2-tools")?;
    ovmf::require()?;
    VirtFirmware::require()
}

#[test]
fn proxmoxs_volumes_give_their_variables_and_their_tpm() {
    let scene = scene!("proxmox.conf");
    let Some(tools) = tools() else { return };
    proxmox_disks(&scene);
    let mut add_entry = tools.command();
    add_entry.args([
        "--input",
        ovmf::ENROLLED,
        "--append-boot-filepath",
        "/EFI/ward.efi",
        "--output",
    ]);
    stent_testkit::output(add_entry.arg(scene.path("vars")));
    scene.shell(
        "truncate -s 4M vars old/vm-104-disk-3
         qemu-img convert -f raw -O qcow2 vars old/vm-104-disk-0.qcow2",
    );
    with_tpm(&scene, "backend-uri=file://$PWD/old/vm-104-disk-3", STORE);
    scene.import("proxmox.conf");
    scene.expect_settings("secure-boot=true\ntpm=true");
    assert_has(tools.list(&scene.path("vm/uefi-vars.fd")), &["ward.efi"]);
    with_tpm(&scene, "dir=vm/tpm", FIND);
}

#[test]
fn libvirts_files_come_over_unless_the_tpms_is_encrypted() {
    let scene = scene!("libvirt.xml");
    let Some(_) = tools() else { return };
    scene.disk("lib/images/system.qcow2", "qcow2");
    scene.disk("lib/images/data.img", "raw");
    // Firmware that could check signatures doesn't, without keys.
    scene.edit("old/libvirt.xml", "<loader ", "<loader secure='yes' ");
    scene.write("lib/qemu/nvram/ehr_VARS.fd", fs::read(ovmf::EMPTY).unwrap());
    let state = "lib/swtpm/3f2b8c1e-5d47-4a90-b6e3-7c1d9a0e4f58/tpm2";
    fs::create_dir_all(scene.path(state)).unwrap();
    with_tpm(&scene, &format!("dir={state}"), STORE);
    let report = scene.import("libvirt.xml --search lib");
    assert!(!report.to_string().contains("UEFI variables"), "{report}");
    scene.expect_settings("secure-boot=false");
    with_tpm(&scene, "dir=vm/tpm", FIND);

    scene.shell(&format!("rm {state}/*; echo password >key"));
    with_tpm(&scene, &format!("dir={state} --key pwdfile=key"), STORE);
    expect_omissions(
        &scene.import("libvirt.xml --search lib"),
        &["a new TPM", "it is encrypted"],
    );
    assert!(!scene.path("vm/tpm").exists());
}

#[test]
fn a_disk_that_nothing_describes_gives_its_firmware_its_guest_and_its_loader() {
    let scene = scene!("ehr.ovf");
    let Some(tools) = tools() else { return };
    if require_program("sfdisk", "fdisk")
        .and(require_program("mcopy", "mtools"))
        .is_none()
    {
        return;
    }
    scene.ovf_disks();
    scene.edit("old/ehr.ovf", " vmw:osType=\"debian12_64Guest\"", "");
    scene.shell(
        "truncate -s 8M disk; truncate -s 4M esp; mformat -i esp ::
         mmd -i esp ::EFI ::EFI/almalinux; mcopy -i esp old/ehr.ovf ::EFI/almalinux/shimx64.efi
         printf 'label: gpt\\n1MiB,1MiB,linux\\n2MiB,4MiB,uefi\\n' | sfdisk disk
         dd if=esp of=disk bs=1M seek=2 conv=notrunc
         qemu-img convert -f raw -O vmdk -o subformat=streamOptimized disk old/system.vmdk",
    );
    scene.import("ehr.ovf");
    scene.expect_settings("firmware=auto\nhyperv=off\ndisk.0.bus=scsi");
    let listing = tools.list(&scene.path("vm/uefi-vars.fd"));
    assert_has(listing, &["Partition(nr=2)", r"\EFI\ALMALI~1\SHIMX64.EFI"]);
}
