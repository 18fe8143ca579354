//! OVAs, OVFs and their manifests.

use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;

use stent::ErrorKind;
use stent::import::Request;

use crate::scene::{Scene, expect_omissions, scene};

fn pack(scene: &Scene, digest: &str, format: &str) {
    scene.shell(&format!(
        "cd old; openssl {digest} ehr.ovf *.vmdk > ehr.mf
         tar --format={format} -cf ehr.ova ehr.ovf *.vmdk ehr.mf"
    ));
}

#[test]
fn an_ova_is_imported_whatever_its_tar_and_its_digests() {
    let scene = scene!("ehr.ovf");
    scene.ovf_disks();
    for (digest, format) in [("sha1", "ustar"), ("sha256", "pax"), ("sha512", "gnu")] {
        pack(&scene, digest, format);
        let report = scene.import("ehr.ova");
        scene.expect_disks(&["system.vmdk", "data.vmdk"]);
        expect_omissions(&report, &["Sound card", "other than `small`", "`Clinical`"]);
        assert!(!report.to_string().contains("manifest"), "{report}");
    }
    scene.expect_settings(
        "uuid=03020142-0504-0706-0809-0a0b0c0d0e0f
         firmware=bios
         cpus=2
         memory=512M
         net.0.mac=00:50:56:81:00:01",
    );
    for (name, size) in [("disk0", 4 << 20), ("disk1", 8 << 20), ("disk2", 1 << 30)] {
        let file = scene.path(&format!("vm/{name}.raw")).metadata().unwrap();
        assert_eq!((file.len(), file.mode() & 0o777), (size, 0o600));
        assert!(file.blocks() * 512 < 2 << 20, "{name} is not sparse");
    }
}

#[test]
fn any_file_that_differs_from_the_manifest_is_refused() {
    // A stream is checked as it is copied, and any other image afterwards.
    for (damaged, is_stream) in [("ehr.ovf", true), ("data.vmdk", true), ("data.vmdk", false)] {
        let scene = scene!("ehr.ovf");
        scene.ovf_disks();
        if !is_stream {
            scene.disk("old/data.vmdk", "vmdk");
            scene.edit("old/ehr.ovf", "#streamOptimized", "#sparse");
        }
        pack(&scene, "sha256", "ustar");
        scene.import("ehr.ovf");
        scene.shell(&format!(
            "cd old; head -c 512 /dev/zero | tr '\\0' ' ' >> {damaged}; tar -cf ehr.ova ehr.ovf ehr.mf *.vmdk"
        ));
        for source in ["ehr.ovf", "ehr.ova"] {
            scene.expect_refusal(source, &["does not match the manifest"]);
        }
    }
}

#[test]
fn a_damaged_or_strange_archive_is_refused_with_its_cause() {
    let scene = scene!("ehr.ovf");
    scene.ovf_disks();
    for (script, cause) in [
        (
            "tar -cf a.ova ehr.ovf *.vmdk; truncate -s 20000 a.ova",
            "cut short",
        ),
        ("tar -czf a.ova ehr.ovf *.vmdk", "uncompressed tar"),
        ("tar -cf a.ova *.vmdk", "no .ovf"),
        (
            "tar -cf a.ova ehr.ovf system.vmdk",
            "data.vmdk: it is not in the archive",
        ),
        (
            "tar -cf a.ova ehr.ovf *.vmdk; tar -rf a.ova data.vmdk",
            "one name",
        ),
        ("echo 'MD5(a)= 00' > ehr.mf; tar -cf a.ova ehr.*", "line 1"),
    ] {
        scene.shell(&format!("cd old; {script}"));
        scene.expect_refusal("a.ova", &[cause]);
    }
}

#[test]
fn virtualboxs_settings_and_a_zipped_disk_in_pieces_come_over() {
    let scene = scene!("virtualbox.ovf");
    scene.stream_disk("old/old lab.vmdk");
    scene.shell(
        "cd old; gzip 'old lab.vmdk'; split -d -a 9 -b 600 *.gz 'old lab.vmdk.gz.'; rm *.gz
         openssl sha256 *.ovf *.gz.* > virtualbox.mf; tar -cf lab.ova *",
    );
    for source in ["virtualbox.ovf", "lab.ova --system lab"] {
        scene.import(source);
        scene.expect_disks(&["old lab.vmdk"]);
        scene.expect_settings(
            "uuid=3d2c1b0a-5f4e-6140-8273-8495a6b7c8d9
             memory=640M
             rtc=utc
             boot=net,disk
             net.0.model=e1000e
             net.0.mac=08:00:27:00:00:01",
        );
    }
    scene.expect_refusal("lab.ova --system other", &["`lab`", "--system"]);
    scene.shell("rm old/*.000000001");
    scene.expect_refusal("virtualbox.ovf", &["old lab"]);
}

#[test]
fn progress_only_grows_and_calling_it_off_at_any_point_leaves_nothing() {
    let scene = scene!("ehr.ovf");
    scene.ovf_disks();
    pack(&scene, "sha256", "ustar");
    let request = Request::new(scene.path("old/ehr.ova"), scene.path("new/vm"));
    for patience in 0.. {
        let mut told = Vec::new();
        let outcome = request.import(|now| {
            told.push(now);
            if told.len() > patience {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        let Err(error) = outcome else {
            assert!(
                patience > 1 && told.is_sorted_by_key(|it| it.done),
                "{told:?}"
            );
            return assert!(told.iter().all(|it| it.done <= it.total), "{told:?}");
        };
        assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
        assert!(!scene.path("new").exists());
    }
}

#[test]
fn a_disk_that_was_cut_short_is_refused_without_a_manifest() {
    let scene = scene!("ehr.ovf");
    scene.ovf_disks();
    scene.shell("truncate -s 66560 old/data.vmdk");
    scene.expect_refusal("ehr.ovf", &["data.vmdk"]);

    scene.shell("truncate -s 1M old/data.raw");
    scene.edit(
        "old/ehr.ovf",
        "\"data.vmdk\"",
        "\"data.raw\" ovf:size=\"2097152\"",
    );
    scene.edit("old/ehr.ovf", "vmdk.html#streamOptimized", "");
    scene.expect_refusal("ehr.ovf", &["data.raw", "should have 2097152"]);
}

#[test]
fn a_renamed_ovf_or_manifest_is_still_checked() {
    let scene = scene!("ehr.ovf");
    scene.ovf_disks();
    pack(&scene, "sha256", "ustar");
    scene.shell("cd old; mv ehr.ovf new.ovf; tar -cf a.ova new.ovf ehr.mf *.vmdk");
    assert!(!scene.import("a.ova").to_string().contains("manifest"));
    scene.shell("cd old; echo >> new.ovf; tar -cf a.ova new.ovf ehr.mf *.vmdk");
    scene.expect_refusal("a.ova", &["does not match the manifest"]);
}
