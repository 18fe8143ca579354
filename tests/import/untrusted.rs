//! A definition gets no file that the user has not handed over with it.

use crate::scene::scene;

const REMEDY: &[&str] = &["--search"];

#[test]
fn no_name_link_or_image_leads_to_another_file() {
    let scene = scene!();
    scene.disk("private/patients.raw", "raw");
    scene.shell(
        "cp private/patients.raw old/id_rsa; mkdir old/below; cp private/patients.raw old/below
         ln -s ../private/patients.raw old/link.raw; ln -s ../private old/folder
         ln -s ../private 'old/Virtual Hard Disks'; mkfifo old/pipe.raw
         qemu-img create -f qcow2 -F raw -b $PWD/private/patients.raw old/overlay.qcow2
         qemu-img create -f qcow2 -F raw -b id_rsa old/beside.qcow2
         qemu-img create -f vmdk -o subformat=monolithicFlat old/flat.vmdk 4M",
    );
    scene.edit("old/flat.vmdk", "flat-flat.vmdk", "../private/patients.raw");
    let absolute = scene.path("private/patients.raw");
    let elsewhere = [
        absolute.to_str().unwrap(),
        "../private/patients.raw",
        "patients.raw",
    ];
    let through = [
        "link.raw",
        "folder/patients.raw",
        "overlay.qcow2",
        "flat.vmdk",
    ];
    let nearby = ["id_rsa", "below/patients.raw", "beside.qcow2"];
    for name in elsewhere.iter().chain(&through).chain(&nearby) {
        scene.write("old/a.conf", format!("sata0: local:{name}\n"));
        scene.expect_refusal("a.conf", REMEDY);
        if !nearby.contains(name) {
            scene.import("a.conf --search private");
            scene.expect_disks(&["patients.raw"]);
        }
    }
    // A folder that is handed over has no more reach through its links.
    scene.write("old/a.conf", "sata0: local:link.raw\n");
    scene.expect_refusal("a.conf --search old", REMEDY);
    scene.write("old/a.conf", "sata0: local:pipe.raw\n");
    scene.expect_refusal("a.conf", &["not a file"]);
}

#[test]
fn an_ova_gets_only_its_own_members() {
    let scene = scene!("ehr.ovf");
    scene.ovf_disks();
    let beside = scene.path("old/data.vmdk");
    for name in [
        beside.to_str().unwrap(),
        "../old/data.vmdk",
        "data.vmdk",
        "link.vmdk",
    ] {
        let text = crate::scene::fixture("ehr.ovf").replace("data.vmdk", name);
        scene.write("old/ehr.ovf", text);
        scene.shell(
            "cd old; ln -sf data.vmdk link.vmdk; tar -cf ehr.ova ehr.ovf system.vmdk link.vmdk",
        );
        scene.expect_refusal("ehr.ova --search old", &["in the archive"]);
    }
}

#[test]
fn a_definition_chooses_no_bridge_and_its_text_stays_text() {
    let scene = scene!();
    let forged = "x|0A[[net]]|0Abridge = |22br0|22|1B[2J";
    let keys = [
        "displayName",
        "serialNumber",
        "ethernet0.networkName",
        "sata0:0.fileName",
    ];
    let text = String::from_iter(keys.map(|key| format!("{key} = \"{forged}\"\n")));
    let rest = "memSize = 512\nethernet0.present = TRUE\nsata0:0.present = TRUE\nsata0:0.deviceType = cdrom-image";
    scene.write("old/a.vmx", text + rest);
    let output = scene.run("a.vmx");
    assert!(
        output.status.success() && !output.stdout.contains(&0x1B),
        "{output:?}"
    );
    scene.expect_settings("#net=1\nnet.0.bridge=\ncdrom.0.path=");
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let scene = scene!();
    let disks = String::from_iter((0..300).map(|it| format!("scsi{it}: local:{it}.raw\n")));
    let entities = "<!DOCTYPE domain [<!ENTITY a SYSTEM 'old/a.xml'>]><domain>&a;</domain>";
    for (name, text, cause) in [
        ("a.conf", disks, "more than 255"),
        ("a.vmx", "#\n".repeat(3 << 20), "over 4 MiB"),
        ("a.xml", "<domain>".repeat(100_000), "levels"),
        ("a.xml", entities.into(), "DTD"),
        ("a.vmcx", String::new(), "describe-vm.ps1"),
    ] {
        scene.write(&format!("old/{name}"), text);
        scene.expect_refusal(name, &[cause]);
    }
}

#[test]
fn a_disk_that_its_old_vm_still_writes_is_refused() {
    let scene = scene!();
    scene.disk("old/a.qcow2", "qcow2");
    scene.write("old/a.conf", "sata0: local:a.qcow2\n");
    let mut qemu = std::process::Command::new("qemu-io");
    qemu.arg(scene.path("old/a.qcow2"))
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::piped());
    let mut qemu = stent_testkit::Process(qemu.spawn().unwrap());
    // Its prompt comes once the image is open.
    std::io::Read::read_exact(qemu.0.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let output = scene.run("a.conf");
    assert_eq!(output.status.code(), Some(5), "{output:?}");
}
