//! Spec as the table that a `vm.toml` would have.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::disk::CdromSpec;
use super::{DiskSpec, NetSpec, SerialSpec, Spec, VhostUserSpec};
use crate::Error;

impl Spec {
    /// The keys that differ from their defaults. Of a path that is not UTF-8, it has only a likeness.
    pub fn to_table(&self) -> Result<Table, Error> {
        let mut this = self.clone();
        this.map_paths(|_, path| path.to_string_lossy().into_owned().into());
        // In full, so that a new key can't be forgotten here.
        let Self {
            _version: _,
            _machine: _,
            kernel,
            initrd,
            cmdline,
            firmware,
            secure_boot,
            uefi_vars,
            uefi_vars_template,
            cpus,
            memory,
            cpu,
            xsave,
            nested,
            hyperv,
            unknown_msrs,
            compat,
            halt_poll,
            guest_haltpoll,
            pin_vcpus,
            pin_io,
            io_threads,
            io_poll,
            dedicated_cores,
            numa_nodes,
            hugepages,
            balloon,
            ksm,
            pmu,
            pmu_events,
            sandbox,
            force_ssbd,
            force_stibp,
            uuid,
            generation_id,
            system_serial,
            disks,
            cdroms,
            vhost_user_scsi,
            nets,
            tpm,
            agent,
            rtc,
            hpet,
            display,
            vnc,
            vnc_password_file,
            vnc_tls_certificate,
            vnc_tls_key,
            serial,
            on_reboot,
            stop_timeout,
            kernel_file: _,
            initrd_file: _,
        } = &this;
        let disks = disks.iter().map(disk).collect::<Result<Vec<_>, _>>()?;
        let serial = match serial {
            SerialSpec::Stdio | SerialSpec::Streams(_) => None,
            SerialSpec::None => Some("none".into()),
            SerialSpec::File(file) => Some(path(file)),
        };
        Ok(table([
            ("version", Some(super::file::VERSION.cast_signed().into())),
            ("machine", Some(super::file::MACHINE.cast_signed().into())),
            ("kernel", kernel.as_ref().map(path)),
            ("initrd", initrd.as_ref().map(path)),
            ("cmdline", text(cmdline)),
            ("firmware", firmware.as_ref().map(path)),
            ("secure-boot", switch(secure_boot)),
            ("uefi-vars", uefi_vars.as_ref().map(path)),
            ("uefi-vars-template", uefi_vars_template.as_ref().map(path)),
            ("cpus", chosen(cpus)),
            ("memory", text(memory)),
            ("cpu", chosen(cpu)),
            ("xsave", chosen(xsave)),
            ("nested", switch(nested)),
            ("hyperv", chosen(hyperv)),
            ("unknown-msrs", chosen(unknown_msrs)),
            ("compat", switch(compat)),
            ("halt-poll", chosen(halt_poll)),
            ("guest-haltpoll", switch(guest_haltpoll)),
            ("pin-vcpus", text(pin_vcpus)),
            ("pin-io", text(pin_io)),
            ("io-threads", chosen(io_threads)),
            ("io-poll", chosen(io_poll)),
            ("dedicated-cores", switch(dedicated_cores)),
            ("numa-nodes", text(numa_nodes)),
            ("hugepages", text(&hugepages.0)),
            ("balloon", switch(balloon)),
            ("ksm", switch(ksm)),
            ("pmu", chosen(pmu)),
            ("pmu-events", text(pmu_events)),
            ("sandbox", text(sandbox)),
            ("force-ssbd", switch(force_ssbd)),
            ("force-stibp", switch(force_stibp)),
            ("uuid", text(uuid)),
            ("generation-id", text(generation_id)),
            ("system-serial", text(system_serial)),
            ("disk", list(disks)),
            ("cdrom", list(cdroms.iter().map(cdrom))),
            ("vhost-user-scsi", list(vhost_user_scsi.iter().map(adapter))),
            ("net", list(nets.iter().map(net))),
            ("tpm", switch(tpm)),
            ("agent", switch(agent)),
            ("rtc", chosen(rtc)),
            ("hpet", (!hpet).then(|| false.into())),
            ("display", text(display)),
            ("vnc", text(vnc)),
            ("vnc-password-file", vnc_password_file.as_ref().map(path)),
            (
                "vnc-tls-certificate",
                vnc_tls_certificate.as_ref().map(path),
            ),
            ("vnc-tls-key", vnc_tls_key.as_ref().map(path)),
            ("serial", serial),
            ("on-reboot", chosen(on_reboot)),
            ("stop-timeout", text(stop_timeout)),
        ]))
    }
}

/// The settings in `table`, with each path replaced as [`Spec::map_paths`] does it.
pub(crate) fn map_paths(
    table: Table,
    map: impl FnMut(&'static str, PathBuf) -> PathBuf,
) -> Result<Table, Error> {
    let mut settings: Spec = table.try_into().map_err(Error::config)?;
    settings.map_paths(map);
    settings.to_table()
}

fn disk(disk: &DiskSpec) -> Result<Table, Error> {
    let entries = toml_edit::Table::from_iter(disk.entries(None)?);
    entries.to_string().parse().map_err(Error::config)
}

fn cdrom(cdrom: &CdromSpec) -> Table {
    let CdromSpec {
        path: disc,
        file: _,
        target,
        serial,
        bus,
    } = cdrom;
    table([
        ("path", disc.as_ref().map(path)),
        ("bus", text(bus)),
        ("target", target.map(|target| target.0.into())),
        ("serial", text(serial)),
    ])
}

fn adapter(adapter: &VhostUserSpec) -> Table {
    let VhostUserSpec {
        path: socket,
        queues,
        queue_size,
    } = adapter;
    table([
        ("path", Some(path(socket))),
        ("queues", number(queues)),
        ("queue-size", number(queue_size)),
    ])
}

fn net(net: &NetSpec) -> Table {
    let NetSpec {
        tap,
        bridge,
        vlan,
        mac,
        queues,
        forward,
        open_tap: _,
    } = net;
    table([
        ("tap", text(tap)),
        ("bridge", text(bridge)),
        ("vlan", number(&vlan.map(|vlan| vlan.0))),
        ("mac", text(mac)),
        ("queues", number(queues)),
        ("forward", list(forward.iter().map(ToString::to_string))),
    ])
}

fn table<const N: usize>(entries: [(&str, Option<Value>); N]) -> Table {
    let set = |(key, value): (&str, Option<Value>)| Some((key.to_owned(), value?));
    entries.into_iter().filter_map(set).collect()
}

fn list(items: impl IntoIterator<Item: Into<Value>>) -> Option<Value> {
    let items = Vec::from_iter(items.into_iter().map(Into::into));
    (!items.is_empty()).then_some(Value::Array(items))
}

fn path(path: impl AsRef<Path>) -> Value {
    path.as_ref().to_string_lossy().as_ref().into()
}

fn text(value: &Option<impl Display>) -> Option<Value> {
    value.as_ref().map(|value| value.to_string().into())
}

fn chosen<T: Default + Display + PartialEq>(value: &T) -> Option<Value> {
    (*value != T::default()).then(|| value.to_string().into())
}

fn number(value: &Option<u16>) -> Option<Value> {
    value.map(|value| i64::from(value).into())
}

fn switch(is_on: &bool) -> Option<Value> {
    is_on.then_some(true.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::spec::settings_from;

    /// Every key, with a value that is not its default.
    const LINES: &str = r#"kernel = "vmlinuz"
initrd = "/boot/Röntgen.img"
cmdline = "root=/dev/sda quote=\"'\" \\"
firmware = "ovmf.json"
secure-boot = true
uefi-vars = "vars.fd"
uefi-vars-template = "/usr/share/vars.fd"
cpus = { sockets = 2, cores = 3, threads = 2 }
memory = "1.5G"
cpu = "host,-avx2,phys-bits=40"
xsave = "match"
nested = true
hyperv = "off"
unknown-msrs = "ignore"
compat = true
halt-poll = "50us"
guest-haltpoll = true
pin-vcpus = "8,2-5"
pin-io = [0, 1]
io-threads = 3
io-poll = "off"
dedicated-cores = true
numa-nodes = 1
hugepages = "2M"
balloon = true
ksm = true
pmu = "emulated"
pmu-events = "all,-cycles,-r01c2"
sandbox = "strict"
force-ssbd = true
force-stibp = true
uuid = "12345678-9abc-def0-1234-56789abcdef0"
generation-id = "22345678-9abc-def0-1234-56789abcdef0"
system-serial = "007"
disk = [{ path = "a.img", bus = "scsi", target = 7, serial = "01", format = "qcow2", backing = true, iops = 5, bandwidth = "1M", on-error = "pause", sector-size = "4Kn", discard-granularity = "1M" }, { path = "/dev/b", readonly = true, direct = true, shared = true, reservations = "b.keys" }]
cdrom = [{}, { path = "a.iso", bus = "scsi", target = 9, serial = "CD" }]
vhost-user-scsi = [{ path = "spdk.sock", queues = 2, queue-size = 64 }]
net = [{ forward = ["22", "[::1]:5353:53/udp"] }, { tap = "t", bridge = "b", vlan = 120, mac = "52:00:00:00:00:01", queues = 2 }]
tpm = true
agent = true
rtc = "local"
hpet = false
display = "1920x1080"
vnc = "unix:screen.sock"
vnc-password-file = "password"
vnc-tls-certificate = "cert.pem"
vnc-tls-key = "key.pem"
serial = "serial.log"
on-reboot = "stop"
stop-timeout = "10min""#;
    const OTHER_VALUES: [&str; 7] = [
        r#"firmware = "auto""#,
        r#"display = "none""#,
        r#"vnc = "none""#,
        r#"vnc = "0.0.0.0::80""#,
        r#"serial = "none""#,
        r#"sandbox = "off""#,
        r#"pmu-events = "instructions""#,
    ];

    fn load(text: &str, directory: &str) -> Spec {
        settings_from(text, &Path::new(directory).join("vm.toml"))
            .unwrap()
            .spec
    }

    #[test]
    fn the_sample_has_every_key() {
        let complaint = settings_from("no-such-key = 0", "vm.toml".as_ref()).unwrap_err();
        let complaint = complaint.to_string();
        let (_, known) = complaint.split_once("use one of ").unwrap();
        let table = load(LINES, "/vm").to_table().unwrap();
        for key in known.split(", ") {
            assert!(table.contains_key(key), "{key}");
        }
    }

    #[test]
    fn every_path_can_be_replaced() {
        let table = load(LINES, "/vm").to_table().unwrap();
        let table = map_paths(table, |key, _| format!("/new/{key}").into()).unwrap();
        assert!(!table.to_string().contains("/vm/"), "{table}");
        assert_eq!(table["vnc"].as_str(), Some("unix:/new/vnc"));
        assert_eq!(table["cdrom"][1]["path"].as_str(), Some("/new/cdrom"));
    }

    proptest! {
        #![proptest_config(stent_testkit::seeded(100))]

        #[test]
        fn settings_read_back_from_their_table_in_any_directory(
            mut lines in prop::sample::subsequence(Vec::from_iter(LINES.lines()), 0..40),
            other in prop::sample::select(&OTHER_VALUES[..]),
        ) {
            lines.retain(|line| line.split(' ').next() != other.split(' ').next());
            lines.push(other);
            let settings = load(&lines.join("\n"), "/vm");
            let again = load(&settings.to_table().unwrap().to_string(), "/elsewhere");
            prop_assert_eq!(format!("{again:?}"), format!("{settings:?}"));
        }
    }
}
