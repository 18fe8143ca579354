//! What comes over from each hypervisor.

use stent_testkit::assert_has;

use crate::scene::{Scene, expect_omissions, scene};

pub fn vmware_disks(scene: &Scene) {
    scene.disk("old/ehr.vmdk", "vmdk -o subformat=monolithicFlat");
    scene.disk("old/logs.vmdk", "vmdk");
    let id = "ddb.uuid = \"60 00 C2 91 02 03 04 05-06 07 08 09 0a 0b 0c 0d\"\nddb.adapterType";
    scene.edit("old/ehr.vmdk", "ddb.adapterType", id);
}

#[test]
fn a_vmx_keeps_its_identity_its_order_and_its_networks() {
    let scene = scene!("ehr.vmx");
    vmware_disks(&scene);
    let report = scene.import("ehr.vmx --bridge br0 --bridge Backup=br1,vlan=7");
    assert_eq!(report["name"], "Chart \"DB\"");
    scene.expect_disks(&["ehr.vmdk", "logs.vmdk"]);
    // The generation id is the one that virt-v2v's author read in such a guest.
    scene.expect_settings(
        "uuid=03020142-0504-0706-0809-0a0b0c0d0e0f
         system-serial=VMware-42 01 02 03 04 05 06 07-08 09 0a 0b 0c 0d 0e 0f
         generation-id=09512cc5-940a-8987-b950-f54f631015e8
         cpus=sockets=2,cores=2,threads=1
         memory=1G
         tpm=true
         rtc=local
         boot=net1,disk0,disk
         #disk=2
         disk.0.bus=sata
         disk.0.sector-size=512n
         disk.0.serial=6000c29102030405060708090a0b0c0d
         disk.0.wwn=6000c29102030405060708090a0b0c0d
         #cdrom=1
         cdrom.0.path=
         #net=2
         net.0.mac=00:50:56:81:00:01
         net.0.model=e1000e
         net.0.bridge=br0
         net.1.mac=00:50:56:01:00:03
         net.1.bridge=br1
         net.1.vlan=7",
    );
    let omitted = [
        "vcpu.hotadd",
        "pcipassthru0",
        "guestinfo.password",
        "unheard.of",
        "tools.iso",
        "card 1, which was not connected",
        "any VLAN of card 0's network `Clinical`",
        "gets a new TPM",
        "UEFI variables",
        "NewDiskPolicy",
    ];
    expect_omissions(&report, &omitted);
    for absent in ["hunter2", "mem.hotadd", "synctime", "removed.vmdk"] {
        assert!(!report.to_string().contains(absent), "{absent}");
    }
    scene.expect_refusal(
        "ehr.vmx --bridge Backpu=br1",
        &["`Backpu`", "`Backup`, `Clinical`"],
    );
}

#[test]
fn linux_on_old_vmware_hardware_keeps_the_uuid_that_it_printed() {
    let scene = scene!("ehr.vmx");
    vmware_disks(&scene);
    scene.edit("old/ehr.vmx", "windows2019srv-64", "rhel6-64");
    scene.edit("old/ehr.vmx", "\"19\"", "\"11\"");
    scene.edit("old/ehr.vmx", "firmware = \"efi\"", "");
    scene.import("ehr.vmx");
    scene.expect_settings(
        "uuid=42010203-0405-0607-0809-0a0b0c0d0e0f
         firmware=bios
         rtc=utc
         disk.0.bus=scsi
         net.0.model=virtio
         net.0.bridge=",
    );
}

#[test]
fn a_snapshot_is_flattened_and_a_disc_comes_along() {
    let scene = scene!("ehr.vmx");
    vmware_disks(&scene);
    scene.edit("old/ehr.vmx", "\"ehr.vmdk\"", "\"ehr-000001.vmdk\"");
    scene.shell(
        "qemu-img create -f vmdk -F vmdk -b ehr.vmdk old/ehr-000001.vmdk
         qemu-io -c 'write -P 7 1200k 600k' old/ehr-000001.vmdk
         qemu-io -f raw -c 'write -P 7 1200k 600k' twins/ehr.vmdk
         genisoimage -quiet -o old/tools.iso old/ehr.vmx",
    );
    scene.import("ehr.vmx");
    scene.expect_disks(&["ehr.vmdk", "logs.vmdk"]);
    scene.shell("cmp old/tools.iso vm/cdrom0.iso; rm old/ehr.vmdk");
    scene.expect_refusal("ehr.vmx", &["ehr.vmdk"]);
}

#[test]
fn two_datastores_namesakes_are_never_taken_for_one_disk() {
    let scene = scene!("ehr.vmx");
    vmware_disks(&scene);
    scene.edit("old/ehr.vmx", "logs.vmdk", "ehr.vmdk");
    scene.expect_refusal("ehr.vmx", &["is another of the VM's disks", "--search"]);
    scene.shell("mkdir -p stores/fast/ehr; mv old/logs.vmdk stores/fast/ehr/ehr.vmdk");
    scene.import("ehr.vmx --search stores");
    scene.expect_disks(&["ehr.vmdk", "logs.vmdk"]);
}

#[test]
fn libvirt_brings_its_disks_in_order_with_their_sectors_and_ids() {
    let scene = scene!("libvirt.xml");
    scene.disk("libvirt/images/base.raw", "raw");
    scene.disk("libvirt/images/data.img", "raw");
    scene.shell("qemu-img create -f qcow2 -F raw -b $PWD/libvirt/images/base.raw libvirt/images/system.qcow2");
    scene.expect_refusal("libvirt.xml", &["system.qcow2", "--search"]);
    let report = scene.import("libvirt.xml --search libvirt/images --bridge br0");
    scene.expect_disks(&["base.raw", "data.img"]);
    scene.expect_settings(
        "uuid=3f2b8c1e-5d47-4a90-b6e3-7c1d9a0e4f58
         generation-id=7e0f1a52-93c4-4b6d-8a21-5c3d9e7f0b14
         system-serial=WARD-7
         cpus=sockets=1,cores=1,threads=2
         memory=768M
         rtc=utc
         boot=disk0
         disk.0.bus=scsi
         disk.0.sector-size=512n
         disk.1.sector-size=512e
         disk.1.serial=patients
         disk.1.wwn=5000c50015ea71ac
         net.0.mac=52:54:00:12:34:56
         net.0.model=virtio
         net.0.vlan=120",
    );
    expect_omissions(
        &report,
        &[
            "manufacturer",
            "<filesystem>",
            "ehr_VARS.fd",
            "tpm2-00.permall",
        ],
    );
}

pub fn proxmox_disks(scene: &Scene) {
    scene.disk("old/vm-104-disk-1", "raw");
    scene.disk("old/vm-104-disk-2.qcow2", "qcow2");
}

#[test]
fn proxmox_brings_its_present_settings_and_not_a_snapshots() {
    let scene = scene!("proxmox.conf");
    proxmox_disks(&scene);
    let report = scene.import("proxmox.conf --bridge vmbr0=br0");
    scene.expect_disks(&["vm-104-disk-2.qcow2", "vm-104-disk-1"]);
    scene.expect_settings(
        "uuid=9c1d2e3f-4a5b-4c6d-8e7f-0a1b2c3d4e5f
         generation-id=1b2c3d4e-5f60-4718-92a3-b4c5d6e7f809
         system-serial=RX-1
         cpus=2
         memory=1G
         boot=disk1,cdrom,net
         disk.0.bus=scsi
         disk.0.serial=drugs-1
         disk.1.bus=sata
         net.0.mac=bc:24:11:00:00:01
         net.0.model=e1000e
         net.0.vlan=30",
    );
    expect_omissions(
        &report,
        &["`before-upgrade`", "net0: firewall", "x86-64-v2-AES"],
    );
}

#[test]
fn version_1_of_a_hyper_v_description_imports_from_an_export() {
    let scene = scene!("hyper-v-1.json");
    scene.disk("old/Virtual Hard Disks/data.vhdx", "vhdx");
    scene.disk("old/Virtual Hard Disks/lab_1F.avhdx", "vhdx");
    let report = scene.import("hyper-v-1.json --bridge br0");
    scene.expect_disks(&["data.vhdx", "lab_1F.avhdx"]);
    scene.expect_settings(
        "uuid=5a6b7c8d-9e0f-4a1b-8c2d-3e4f5a6b7c8d
         system-serial=1234-5678-90
         cpus=sockets=1,cores=2,threads=2
         boot=disk1,disk,net
         rtc=local
         tpm=true
         disk.0.bus=sata
         net.0.mac=00:15:5d:01:02:03
         net.0.model=e1000e
         net.0.vlan=40",
    );
    expect_omissions(
        &report,
        &["physical disk at SCSI 0:0", "checkpoints", "dynamic memory"],
    );

    // Hyper-V shows the first and the last six bytes of the image's page 83 data.
    let image = std::fs::read(scene.path("old/Virtual Hard Disks/data.vhdx")).unwrap();
    let page_83 = uuid::uuid!("BECA12AB-B2E6-4523-93EF-C309E000C746").to_bytes_le();
    let entry = image.windows(16).position(|it| it == page_83).unwrap();
    let offset = u32::from_le_bytes(image[entry + 16..][..4].try_into().unwrap());
    let id = &image[(entry & !0xFFFF) + offset as usize..][..16];
    let digits = String::from_iter(
        id[..6]
            .iter()
            .chain(&id[10..])
            .map(|it| format!("{it:02x}")),
    );
    scene.expect_settings(&format!("disk.0.wwn=60022480{digits}"));

    scene.edit("old/hyper-v-1.json", "\"version\": 1", "\"version\": 2");
    scene.expect_refusal("hyper-v-1.json", &["version 1", "describe-vm.ps1"]);
}

#[test]
fn a_dry_run_lists_everything_and_makes_nothing() {
    let scene = scene!("ehr.vmx");
    let output = scene.run("ehr.vmx --dry-run");
    assert_eq!(output.status.code(), Some(2));
    assert_has(&output.stdout, &["Not carried over", "vcpu.hotadd"]);
    assert_has(&output.stderr, &["ehr.vmdk", "logs.vmdk"]);
    vmware_disks(&scene);
    let dry = scene.import("ehr.vmx --dry-run");
    assert!(!scene.path("vm").exists());
    assert_eq!(dry, scene.import("ehr.vmx"));
}

#[test]
fn what_cannot_run_here_is_refused_with_its_cause() {
    for (name, old, new, cause) in [
        ("ehr.vmx", "unheard.of", "checkpoint.vmState", "suspended"),
        ("ehr.vmx", "memSize", "encryption.keySafe", "encrypted"),
        ("ehr.vmx", "\"4\"", "\"four\"", "`four` for `numvcpus`"),
        ("ehr.vmx", "\"4\"", "\"4000\"", "at most 255"),
        ("libvirt.xml", "x86_64", "aarch64", "aarch64"),
        ("libvirt.xml", ">hvm<", ">exe<", "container"),
        ("libvirt.xml", "</domain>", "</domain><domain/>", "one VM"),
        (
            "libvirt.xml",
            "<serial>",
            "<encryption/><serial>",
            "encrypted",
        ),
        ("proxmox.conf", "parent:", "vmstate:", "suspended"),
        ("proxmox.conf", "tag=30", "tag=5000", "VLAN"),
        (
            "ehr.ovf",
            "ovf:fileRef=\"f1\"",
            "ovf:parentRef=\"data\"",
            "delta",
        ),
        ("hyper-v-1.json", "\"Off\"", "\"Saved\"", "suspended"),
    ] {
        let scene = scene!(name);
        scene.edit(&format!("old/{name}"), old, new);
        scene.expect_refusal(name, &[cause]);
    }
}

#[test]
fn a_volume_is_never_guessed_among_namesakes() {
    let scene = scene!("proxmox.conf");
    proxmox_disks(&scene);
    scene.edit(
        "old/proxmox.conf",
        "name:",
        "unused0: tank:vm-104-disk-1\nname:",
    );
    scene.expect_refusal("proxmox.conf", &["two storages", "pvesm path"]);
    scene.edit("old/proxmox.conf", "unused0: tank:vm-104-disk-1\n", "");
    scene.disk("tank/vm-104-disk-1", "qcow2");
    scene.shell("mkdir pve; mv old/vm-104-disk-1 pve");
    scene.expect_refusal(
        "proxmox.conf --search tank --search pve",
        &["may be", "tank/vm-104-disk-1"],
    );
    scene.edit(
        "old/proxmox.conf",
        "local-lvm:vm-104-disk-1",
        "/dev/pve/vm-104-disk-1",
    );
    scene.import("proxmox.conf --search tank --search pve");
    scene.expect_disks(&["vm-104-disk-2.qcow2", "vm-104-disk-1"]);
}

#[test]
fn libvirts_buses_stay_in_the_order_of_the_file() {
    let scene = scene!("libvirt.xml");
    scene.disk("old/system.qcow2", "qcow2");
    scene.disk("old/data.img", "raw");
    scene.edit(
        "old/libvirt.xml",
        "dev='sdb' bus='scsi'",
        "dev='sdb' bus='sata'",
    );
    scene.edit(
        "old/libvirt.xml",
        "dev='sda' bus='scsi'",
        "dev='vda' bus='virtio'",
    );
    scene.import("libvirt.xml");
    scene.expect_disks(&["data.img", "system.qcow2"]);
    scene.expect_settings("boot=disk1");
}

#[test]
fn ovirts_boot_disk_and_firmware_come_over_and_a_loose_disk_is_listed() {
    let scene = scene!("ehr.ovf");
    scene.ovf_disks();
    scene.edit(
        "old/ehr.ovf",
        "ovf:diskId=\"data\"",
        "ovf:diskId=\"data\" ovf:boot=\"true\"",
    );
    scene.edit("old/ehr.ovf", "<Name>", "<BiosType>2</BiosType><Name>");
    scene.edit(
        "old/ehr.ovf",
        "</DiskSection>",
        "<Disk ovf:diskId=\"loose\"/></DiskSection>",
    );
    expect_omissions(&scene.import("ehr.ovf"), &["the disk `loose`"]);
    scene.expect_settings("boot=disk1\nfirmware=auto");
}
