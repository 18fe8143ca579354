//! The discs that name a clone's guest, as blkid, 7-Zip and libxml2 read them.

use stent_testkit::{assert_has, require_program};

use crate::harness::Site;

const USER_DATA: &str = "#cloud-config\nssh_authorized_keys:\n  - ssh-ed25519 AAAA Röntgen\n";
const EXAMPLE: &str = include_str!("../../resources/windows/autounattend.xml");

fn site(more: &str) -> Option<Site> {
    require_program("7z", "p7zip-full")?;
    require_program("xmllint", "libxml2-utils")?;
    require_program("genisoimage", "genisoimage")?;
    Site::with_base("", more)
}

fn read(site: &Site, disc: &str, file: &str) -> String {
    site.shell(&format!("7z e -so {disc} {file}"))
}

fn query(site: &Site, vm: &str, path: &str) -> String {
    let file = format!("7z e -so {vm}/unattend.iso autounattend.xml");
    site.shell(&format!("{file} | xmllint --xpath \"{path}\" -"))
        .trim()
        .into()
}

fn computer_name(site: &Site, vm: &str) -> String {
    let any = "//*[local-name()='ComputerName']";
    assert_eq!(query(site, vm, &format!("count({any})")), "1");
    let component = "*[@name='Microsoft-Windows-Shell-Setup'][@processorArchitecture='amd64']";
    query(
        site,
        vm,
        &format!("string(/*/*[@pass='specialize']/{component}{any})"),
    )
}

#[test]
fn user_data_arrives_however_it_was_saved_and_a_clone_of_a_clone_gets_its_own_name() {
    let Some(site) = site("") else { return };
    let marked = format!("\u{FEFF}\r\n{}", USER_DATA.replace('\n', "\r\n"));
    let utf_16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [USER_DATA.into(), marked.into_bytes(), utf_16] {
        site.write("user-data", saved);
        site.expect("clone base web --count 1 --cloud-init user-data", 0, &[]);
    }
    site.expect("clone web-003 db-1 --linked", 0, &[]);
    for (vm, name) in [
        ("web-001", "web-001"),
        ("web-002", "web-002"),
        ("db-1", "db-1"),
    ] {
        let (disc, uuid) = (
            format!("{vm}/cloud-init.iso"),
            site.get(vm, "uuid").unwrap(),
        );
        assert_eq!(read(&site, &disc, "user-data"), USER_DATA);
        let expected = format!("instance-id: \"{uuid}\"\nlocal-hostname: \"{name}\"\n");
        assert_eq!(read(&site, &disc, "meta-data"), expected);
        assert_eq!(
            site.shell(&format!("/sbin/blkid -p -o value -s LABEL {disc}")),
            "cidata\n"
        );
        assert_eq!(
            site.get(vm, "cdrom.0.path").as_deref(),
            site.path(&disc).to_str()
        );
        assert_eq!(site.get(vm, "cdrom.0.bus").unwrap(), "scsi");
    }
    assert_eq!(site.shell("grep -c cdrom db-1/vm.toml"), "1\n");
}

#[test]
fn anyones_nocloud_disc_is_made_anew() {
    let Some(site) = site("[[cdrom]]\npath = '../seed.iso'") else {
        return;
    };
    let master = "genisoimage -J -r -V CIDATA -o seed.iso user-data meta-data network-config";
    site.shell("echo instance-id: old >meta-data; echo version: 2 >network-config");
    site.write("user-data", USER_DATA);
    site.shell(master);
    site.expect("clone base one", 0, &["network-config"]);
    assert_eq!(read(&site, "one/cloud-init.iso", "user-data"), USER_DATA);
    assert_has(read(&site, "one/cloud-init.iso", "meta-data"), &["\"one\""]);

    site.write("user-data", format!("{USER_DATA}\"hostname\": old\n"));
    site.shell(master);
    site.refuse("clone base two", 2, &["line 4", "`--cloud-init`"]);
    site.refuse(
        "clone base two --cloud-init user-data",
        2,
        &["one host name"],
    );
    site.refuse(
        "clone base two --cloud-init meta-data",
        2,
        &["`#cloud-config`"],
    );
    site.refuse(
        "clone base two --cloud-init user-data --sysprepped",
        2,
        &["remove one"],
    );
    site.write("user-data", USER_DATA);
    site.expect("clone base two --cloud-init user-data", 0, &[]);
}

#[test]
fn each_windows_gets_a_valid_name_of_its_own() {
    let Some(site) = site("") else { return };
    let report = site.json("clone base radiology-workstation --linked --count 2 --sysprepped");
    for (index, number) in ["-001", "-002"].into_iter().enumerate() {
        let name = computer_name(&site, &format!("radiology-workstation{number}"));
        assert!(
            name.len() == 15 && name.starts_with("radiolo") && name.ends_with(number),
            "{name}"
        );
        assert_eq!(report["clones"][index]["guest_name"], name);
    }

    let example = EXAMPLE.replace("CHANGE-THIS-PASSWORD", "Pässwört");
    let setting = "<ComputerName>*</ComputerName>";
    for (vm, given) in [
        ("a", setting),
        ("b", "<ComputerName/>"),
        ("c", ""),
        ("d", &setting.repeat(2)),
    ] {
        site.write("answers.xml", example.replace(setting, given));
        site.expect(&format!("clone base {vm} --unattend answers.xml"), 0, &[]);
        assert_eq!(computer_name(&site, vm), vm);
    }
    site.expect("clone d e", 0, &[]);
    assert_eq!(computer_name(&site, "e"), "e");
    assert_eq!(
        query(&site, "e", "string(//*[local-name()='Password']/*)"),
        "Pässwört"
    );
    let [auto, plain] =
        ["autounattend.xml", "unattend.xml"].map(|it| read(&site, "e/unattend.iso", it));
    assert_eq!(auto, plain);
}

#[test]
fn the_disc_for_setup_goes_only_to_a_clone_that_has_yet_to_install() {
    let Some(site) = site("[[cdrom]]\npath = 'setup.iso'") else {
        return;
    };
    site.shell("genisoimage -V STENT_SETUP -o base/setup.iso base/vm.toml; touch base/first-boot");
    site.expect("clone base one", 0, &[]);
    site.shell("cmp base/setup.iso one/setup.iso; rm one/first-boot base/first-boot");
    site.expect("clone base two --sysprepped", 0, &["doesn't get"]);
    assert_eq!(
        site.shell("grep iso two/vm.toml"),
        "path = \"unattend.iso\"\n"
    );
}

#[test]
fn the_boot_order_follows_the_discs_that_stay() {
    let Some(site) = site("") else { return };
    site.shell("genisoimage -V STENT_SETUP -o setup.iso base/vm.toml; genisoimage -o tools.iso base/vm.toml");
    let drives = "disk = [{ path = 'system.raw' }]\ncdrom = [{ path = '../setup.iso' }, { path = '../tools.iso' }]";
    site.write(
        "base/vm.toml",
        format!("firmware = 'bios'\nboot = 'cdrom1,cdrom0,disk0'\n{drives}"),
    );
    site.expect("clone base one --linked --sysprepped", 0, &[]);
    assert_eq!(site.get("one", "boot").unwrap(), "cdrom0,disk0");
    assert!(
        site.get("one", "cdrom.0.path")
            .unwrap()
            .ends_with("tools.iso")
    );
    assert_eq!(site.get("one", "firmware").unwrap(), "bios");
}

#[test]
fn a_seed_that_is_attached_as_a_disk_is_replaced_too() {
    let seed = "[[disk]]\npath = 'seed.img'\nreadonly = true";
    let (Some(site), Some(_)) = (site(seed), require_program("mformat", "mtools")) else {
        return;
    };
    site.write("user-data", USER_DATA);
    site.shell("genisoimage -J -V cidata -o base/seed.img user-data");
    site.expect("clone base one", 0, &[]);
    site.shell("rm base/seed.img; mformat -C -f 1440 -v CIDATA -i base/seed.img ::");
    site.refuse("clone base two", 2, &["`--cloud-init`"]);
    site.expect("clone base two --linked --cloud-init user-data", 0, &[]);
    for vm in ["one", "two"] {
        assert_eq!(
            read(&site, &format!("{vm}/cloud-init.iso"), "user-data"),
            USER_DATA
        );
        assert!(
            !site
                .shell(&format!("ls {vm}; cat {vm}/vm.toml"))
                .contains("seed")
        );
    }
}
