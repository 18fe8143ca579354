//! Which firmware a VM gets, and installers for other machines.

use crate::media::{LIKE_MICROSOFT, LIKE_VIRTIO_WIN};
use crate::scene::{Scene, WINDOWS, scene};

const LINUX: &str = "vm --os linux --iso linux.iso";
const BOTH_WAYS: &str =
    "genisoimage -udf -b efi.img -no-emul-boot -eltorito-alt-boot -e efi.img -no-emul-boot";

pub fn has_bios(scene: &Scene) -> bool {
    let settings = scene.settings("vm");
    let is_bios = settings
        .get("firmware")
        .is_some_and(|it| it.as_str() == Some("bios"));
    assert!(
        !is_bios
            || !settings.contains_key("secure-boot") && !scene.path("vm/uefi-vars.fd").exists()
    );
    is_bios
}

/// `geometry` is mformat's. The loader comes late in a directory of several clusters.
fn linux_disc(scene: &Scene, geometry: &str, loader: &str, entries: &str) {
    scene.shell(&format!(
        "rm -rf vm linux files; mkdir -p linux files; head -c 2048 /dev/zero >linux/bios.img
        for n in $(seq 40); do echo $n >files/module-$n.mod; done
        mformat -C -i linux/efi.img {geometry} ::
        mmd -i linux/efi.img efi efi/boot
        mcopy -i linux/efi.img files/* ::efi/boot
        mcopy -i linux/efi.img linux/bios.img ::efi/boot/{loader}
        xorriso -as mkisofs {entries} -e efi.img -no-emul-boot -o linux.iso linux"
    ));
}

#[test]
fn an_installer_needs_a_loader_for_x64_or_else_a_bios() {
    let scene = scene!();
    // FAT12, FAT16 and FAT32.
    for geometry in ["-f 1440", "-T 20000 -c 1", "-T 70000 -c 1 -F"] {
        linux_disc(&scene, geometry, "BOOTx64.efi", "");
        scene.create(LINUX);
        assert!(!has_bios(&scene));
        for loader in ["BOOTIA32.EFI", "bootaa64.efi"] {
            linux_disc(&scene, geometry, loader, "");
            scene.refuse(LINUX).says("has no BOOTX64.EFI");
        }
    }
    let for_bios = "-b bios.img -no-emul-boot -eltorito-alt-boot";
    linux_disc(&scene, "-f 1440", "BOOTIA32.EFI", for_bios);
    scene
        .refuse(&format!("{LINUX} --firmware uefi"))
        .says("boots only by BIOS");
    scene.create(LINUX).says("so the VM has one");
    assert!(has_bios(&scene));

    linux_disc(&scene, "-f 1440", "BOOTX64.EFI", "");
    scene
        .refuse(&format!("{LINUX} --firmware bios"))
        .says("boots only by UEFI");
    linux_disc(&scene, "-f 1440", "BOOTX64.EFI", for_bios);
    for (flags, is_bios) in [("", false), (" --firmware BIOS", true)] {
        scene.create(&format!("{LINUX}{flags}"));
        assert_eq!(has_bios(&scene), is_bios);
    }
}

#[test]
fn a_windows_from_before_uefi_gets_a_bios() {
    let scene = scene!();
    scene.installer((9, 7601, "Server"), "install.wim", BOTH_WAYS);
    scene.drivers("2k8R2 2k25", LIKE_VIRTIO_WIN);
    scene
        .refuse(&format!("{WINDOWS} --firmware bios --vbs"))
        .says("need UEFI");
    scene.write("answers.xml", crate::answers::example());
    let outcome = scene.create(&format!("{WINDOWS} --unattend answers.xml"));
    outcome.says("makes partitions for UEFI");
    assert!(has_bios(&scene) && scene.path("vm/first-boot").exists());
    assert_eq!(drivers_folder(&scene), "2k8R2");
}

fn drivers_folder(scene: &Scene) -> String {
    scene.unpack_setup_disc();
    scene.shell("cut -d / -f 2 setup/?WinPEDriver?/vioscsi/vioscsi.inf")
}

#[test]
fn a_disc_or_an_image_file_with_both_architectures_is_taken_for_its_x64() {
    let scene = scene!().with_media();
    let master = format!("{LIKE_MICROSOFT} -o windows.iso windows");
    let x86 = "--image-property WINDOWS/ARCH=0 --image-property WINDOWS/VERSION/BUILD=19045";
    scene.installer((9, 19045, "Client"), "install.esd", LIKE_MICROSOFT);
    scene.shell(&format!(
        "mkdir -p windows/x64 windows/x86/sources; mv windows/sources windows/x64
        wimcapture system windows/x86/sources/install.esd Windows {x86}; {master}"
    ));
    scene.create(WINDOWS).omits("may not be a Windows");
    assert_eq!(drivers_folder(&scene), "w10");
    assert!(scene.path("setup/autounattend.xml").exists());
    scene.shell(&format!("rm -r vm windows/x64; {master}"));
    scene.refuse(WINDOWS).says("32-bit Windows");

    scene.installer((9, 17763, "Server"), "install.wim", LIKE_MICROSOFT);
    scene.shell(&format!(
        "wimappend system windows/sources/install.wim Last {x86}; {master}"
    ));
    scene.create(WINDOWS);
    assert_eq!(drivers_folder(&scene), "2k19");
}
