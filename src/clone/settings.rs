//! Each clone's `vm.toml`: the original's, with an identity of its own and nothing that two VMs of
//! one host can't share.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;

use stent_host::Forward;
use uuid::Uuid;

use super::Cloned;
use super::plan::{Plan, Way};
use crate::new_vm::ports::Ports;
use crate::new_vm::{Directory, Report, SERIAL_LOG, SETTINGS, names, new_mac, new_serial};
use crate::{Cdrom, Config, Error};

/// One clone, before any of its files is made.
pub(super) struct Member<'a> {
    pub directory: &'a Directory,
    pub uuid: Uuid,
    pub text: String,
    pub cloned: Cloned,
}

/// What the clones take from the host.
struct Host {
    ports: Ports,
    taps: HashSet<String>,
}

pub(super) fn write_all<'a>(
    plan: &Plan,
    directories: &'a [Directory],
    report: &mut Report,
) -> Result<Vec<Member<'a>>, Error> {
    let mut common = plan.config.clone();
    unpin(&mut common, report)?;
    let mut host = Host {
        ports: Ports::beside(&directories[0].path),
        taps: values(&common, "net", "tap")?.into_iter().collect(),
    };
    host.ports.avoid(&plan.original.text);
    let write = |directory: &'a Directory| {
        let (mut config, uuid) = (common.clone(), Uuid::new_v4());
        give_identity(&mut config, uuid)?;
        give_files(&mut config, plan, &directory.path)?;
        give_consoles(&mut config, &directory.path, &mut host.ports)?;
        give_network(&mut config, directory, &mut host)?;
        let path = directory.path.join(SETTINGS);
        let (config, text) = plan.original.settings_for(&config, &path)?;
        let cloned = Cloned {
            directory: directory.name.clone(),
            config,
            guest_name: plan.seed.as_ref().map(|seed| seed.name(directory)),
        };
        Ok(Member {
            directory,
            uuid,
            text,
            cloned,
        })
    };
    let members: Vec<_> = directories
        .iter()
        .map(write)
        .collect::<Result<_, Error>>()?;
    if let Some(tap) = values(&members[0].cloned.config, "net", "tap")?.first() {
        report.warn(format!(
            "the original has a tap by name, so each clone names its own, such as {tap}; make and \
             connect it as you did the original's"
        ));
    }
    Ok(members)
}

/// Those that a key has in the tables of one name.
fn values(config: &Config, table: &str, key: &str) -> Result<Vec<String>, Error> {
    let get = |index| config.get(&format!("{table}.{index}.{key}")).transpose();
    (0..config.count(table)?).filter_map(get).collect()
}

/// A key that is not set follows from the UUID, or needs no value.
fn renew(
    config: &mut Config,
    key: &str,
    new: impl FnOnce(String) -> Result<String, Error>,
) -> Result<(), Error> {
    match config.get(key)?.filter(|old| !old.is_empty()) {
        Some(old) => config.set(key, new(old)?),
        None => Ok(()),
    }
}

fn unpin(config: &mut Config, report: &mut Report) -> Result<(), Error> {
    let before = config.clone();
    for key in ["pin-vcpus", "pin-io", "dedicated-cores"] {
        config.unset(key)?;
    }
    if *config != before {
        report.note("a clone is not pinned to the original's CPUs; give it `pin-vcpus` of its own");
    }
    Ok(())
}

fn give_identity(config: &mut Config, uuid: Uuid) -> Result<(), Error> {
    config.set("uuid", uuid.to_string())?;
    renew(config, "generation-id", |_| Ok(Uuid::new_v4().to_string()))?;
    renew(config, "system-serial", |_| Ok(new_serial()))?;
    for table in ["disk", "cdrom"] {
        for index in 0..config.count(table)? {
            renew(config, &format!("{table}.{index}.serial"), |_| {
                Ok(new_serial())
            })?;
        }
    }
    // It then follows from the serial.
    (0..config.count("disk")?).try_for_each(|index| config.unset(&format!("disk.{index}.wwn")))
}

fn give_files(config: &mut Config, plan: &Plan, directory: &Path) -> Result<(), Error> {
    config.unset("uefi-vars")?;
    for disk in &plan.disks {
        let key = |name| format!("disk.{}.{name}", disk.index);
        config.set(&key("path"), directory.join(&disk.name))?;
        // These describe the original's file and its storage.
        for name in ["format", "backing", "fencing"] {
            config.unset(&key(name))?;
        }
        if disk.way == Way::Overlay {
            config.set(&key("backing"), "true")?;
        }
        if let Some(size) = disk.original.sector_size {
            config.set(&key("sector-size"), size.to_string())?;
        }
    }
    for file in &plan.files {
        if let Some(key) = &file.key {
            config.set(key, directory.join(&file.name))?;
        }
    }
    if let Some(seed) = &plan.seed {
        let is_set =
            |key, value: &str| config.get(key).is_ok_and(|it| it.as_deref() == Some(value));
        let bus = seed.bus(is_set("disk.0.bus", "sata") || is_set("compat", "true"));
        let disc = Cdrom::new(directory.join(seed.file_name())).bus(bus.parse()?);
        *config = config.clone().into_builder().cdrom(disc).build();
    }
    Ok(())
}

fn give_consoles(config: &mut Config, directory: &Path, ports: &mut Ports) -> Result<(), Error> {
    let own = |name| directory.join(name).display().to_string();
    renew(config, "serial", |old| {
        let is_file = old.starts_with('/') && old != "/dev/null";
        Ok(if is_file { own(SERIAL_LOG) } else { old })
    })?;
    renew(config, "vnc", |old| {
        Ok(match old.parse::<SocketAddr>() {
            Ok(address) => SocketAddr::new(address.ip(), ports.take()?).to_string(),
            Err(_) if old == "none" => old,
            Err(_) => format!("unix:{}", own("vnc.sock")),
        })
    })
}

fn give_network(config: &mut Config, directory: &Directory, host: &mut Host) -> Result<(), Error> {
    for index in 0..config.count("net")? {
        let key = |name| format!("net.{index}.{name}");
        config.set(&key("mac"), new_mac())?;
        renew(config, &key("tap"), |_| {
            let (name, mut count) = (directory.last_name(), 1);
            let mut tap = names::fit(&name, names::SHORT);
            while !host.taps.insert(tap.clone()) {
                count += 1;
                tap = names::fit(&format!("n{count}-{name}"), names::SHORT);
            }
            Ok(tap)
        })?;
        renew(config, &key("forward"), |list| {
            let forwards = list.split(',').map(|text| {
                let mut forward: Forward = text.parse().map_err(Error::config)?;
                forward.host.set_port(host.ports.take()?);
                Ok(forward.to_string())
            });
            Ok(forwards.collect::<Result<Vec<_>, Error>>()?.join(","))
        })?;
    }
    Ok(())
}
