//! Which devices a machine has.

use std::fs::File;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use stent_boot::acpi;
use stent_devices::ahci::{self, Ahci};
use stent_devices::chipset::Chipset;
use stent_devices::display::Vga;
use stent_devices::flash::Flash;
use stent_devices::fw_cfg::FwCfg;
use stent_devices::hpet::Hpet;
use stent_devices::i8042::I8042;
use stent_devices::rtc::Rtc;
use stent_devices::state::Outline;
use stent_devices::tpm::{self, Mailbox, Tpm};
use stent_devices::uart::{Console, Uart};
use stent_devices::usb::{Tablet, Xhci};
use stent_devices::virtio::balloon::{Balloon, BalloonHandle};
use stent_devices::virtio::net::Net;
use stent_devices::virtio::rng::Rng;
use stent_devices::virtio::serial::{Channel, Serial};
use stent_devices::virtio::{VirtioPci, scsi};
use stent_devices::{Device, Platform};

use super::any_key::AnyKey;
use super::storage::Storage;
use super::{Blueprint, desktop, slot};
use crate::console::Cable;
use crate::kvm::Controllers;
use crate::spec::Config;
use crate::supervisor::Inbox;
use crate::{Error, FIRST_BOOT_MARKER, agent};

pub(super) struct Devices {
    pub chipset: Arc<Chipset>,
    pub keyboard: Arc<I8042>,
    pub uart: Arc<Uart>,
    pub cable: Arc<Cable>,
    pub desktop: Option<(Arc<Vga>, Tablet)>,
    pub fw_cfg: Option<Arc<FwCfg>>,
    pub flash: Option<Arc<Flash>>,
    pub cards: Vec<Arc<VirtioPci>>,
    all: Vec<Arc<dyn Device>>,
}

impl Devices {
    /// The devices that follow from the settings alone. Those that a guest can't discover go into
    /// `description`.
    pub fn new(
        settings: &Config,
        platform: &Platform,
        chipset: Arc<Chipset>,
        controllers: &Controllers,
        description: &mut acpi::Machine,
        inbox: &Inbox,
    ) -> Result<Self, Error> {
        let alarmed = chipset.clone();
        let rtc = Rtc::new(platform, utc_offset(settings.spec.rtc), move || {
            alarmed.ring_alarm()
        });
        let keyboard = I8042::new(platform);
        let mut all: Vec<Arc<dyn Device>> = vec![chipset.clone(), rtc.clone(), keyboard.clone()];
        (description.i8042, description.hpet) = (true, settings.spec.hpet);
        if description.hpet {
            let silence_pit = controllers.pit_silencer();
            all.push(Hpet::new(platform, move |replaces| {
                silence_pit(replaces);
                rtc.disconnect(replaces);
            }));
        } else {
            // Windows may then count its ticks to keep time.
            rtc.make_up_missed_ticks();
        }

        let cable = Cable::new().map_err(Error::host("create the serial port"))?;
        let mut console: Arc<dyn Console> = cable.clone();
        let marker = settings
            .directory
            .as_ref()
            .map(|directory| directory.join(FIRST_BOOT_MARKER));
        if let Some(marker) = marker.filter(|marker| marker.exists()) {
            let any_key = AnyKey::new(platform, console, keyboard.clone(), marker, inbox.clone());
            all.push(any_key.clone());
            console = any_key;
        }
        let uart = Uart::new(platform, console);
        all.push(uart.clone());
        all.push(
            VirtioPci::new(platform, slot::RNG, Rng).map_err(Error::host("start virtio-rng"))?,
        );

        let mut desktop = None;
        if let Some(size) = desktop::screen_size(&settings.spec) {
            let vga =
                Vga::new(platform, slot::VGA, size).map_err(Error::host("map video memory"))?;
            let tablet = Tablet::new();
            all.push(vga.clone());
            all.push(Xhci::new(
                platform,
                slot::XHCI,
                vec![Box::new(tablet.clone())],
            ));
            desktop = Some((vga, tablet));
            description.vga = true;
        }
        Ok(Self {
            chipset,
            keyboard,
            uart,
            cable,
            desktop,
            fw_cfg: None,
            flash: None,
            cards: Vec::new(),
            all,
        })
    }

    /// virtio-scsi is there even with no disk, so that a guest on SATA can install its driver.
    pub fn add_storage(
        &mut self,
        platform: &Platform,
        storage: &Storage,
        settings: &Config,
        blueprint: Option<&Blueprint>,
    ) -> Result<(), Error> {
        storage.list_disks(platform);
        let queues = (settings.spec.cpus.vcpus() as u16).min(scsi::MAX_REQUEST_QUEUES);
        let controller = scsi::Controller::new(storage.targets.clone(), queues)
            .with_short_queues(had(blueprint, |it| {
                it.facts.contains_key(scsi::SHORT_QUEUES)
            }))
            .tuned(settings.spec.io_threads.0, settings.spec.io_poll.0);
        let controller = VirtioPci::new(platform, slot::SCSI, controller);
        self.all
            .push(controller.map_err(Error::host("start virtio-scsi"))?);
        let sata = storage.sata_units();
        if !sata.is_empty() {
            let controller = Ahci::new(platform, ahci::ADDRESS, sata);
            self.all
                .push(controller.map_err(Error::host("start AHCI"))?);
        }
        Ok(())
    }

    pub fn add_network_cards(&mut self, platform: &Platform, cards: Vec<Net>) -> Result<(), Error> {
        for (index, card) in cards.into_iter().enumerate() {
            let card = VirtioPci::new(platform, slot::net(index), card);
            let card = card.map_err(Error::host("start virtio-net"))?;
            self.cards.push(card.clone());
            self.all.push(card);
        }
        Ok(())
    }

    pub fn add_agent(&mut self, platform: &Platform) -> Result<agent::Line, Error> {
        let failed = || Error::host("start virtio-serial");
        let channel = Channel::new().map_err(failed())?;
        let line = agent::Line::new(&channel);
        let device = VirtioPci::new(platform, slot::AGENT, Serial(channel));
        self.all.push(device.map_err(failed())?);
        Ok(line)
    }

    pub fn add_balloon(&mut self, platform: &Platform) -> Result<Arc<BalloonHandle>, Error> {
        let failed = || Error::host("start virtio-balloon");
        let handle = BalloonHandle::new().map_err(failed())?;
        let device = VirtioPci::new(platform, slot::BALLOON, Balloon(handle.clone()));
        self.all.push(device.map_err(failed())?);
        Ok(handle)
    }

    /// `requests` is the file of its mailbox.
    pub fn add_tpm(
        &mut self,
        platform: &Platform,
        (backend, requests): (tpm::Backend, File),
        description: &mut acpi::Machine,
        blueprint: Option<&Blueprint>,
    ) -> Result<(), Error> {
        self.all
            .push(Tpm::new(platform, backend).map_err(Error::host("start the TPM"))?);
        description.tpm = true;
        description.tpm_mailbox = had(blueprint, |it| it.name == Mailbox::NAME);
        if description.tpm_mailbox {
            // First, so that it is reset last, when no device can write to the RAM that it clears.
            self.all.insert(0, Mailbox::new(platform, Some(requests)));
        }
        Ok(())
    }

    pub fn add(&mut self, device: Arc<dyn Device>) {
        self.all.push(device);
    }

    pub fn add_firmware(&mut self, (fw_cfg, flash): (Arc<FwCfg>, Arc<Flash>)) {
        self.fw_cfg = Some(fw_cfg.clone());
        self.flash = Some(flash.clone());
        self.all.push(fw_cfg);
        self.all.push(flash);
    }

    /// Those that have a state to save, in the order in which they were built.
    pub fn saved(&self) -> impl Iterator<Item = (Outline, &Arc<dyn Device>)> {
        (self.all.iter()).filter_map(|device| Some((device.outline()?, device)))
    }

    pub fn quiesce(&self) {
        self.all.iter().rev().for_each(|device| device.quiesce());
    }

    pub fn resume(&self) {
        self.all.iter().for_each(|device| device.resume());
    }

    pub fn reset(&self) {
        // Those that were built later may hold on to those built before.
        self.all.iter().rev().for_each(|device| device.reset());
    }
}

/// Whether the machine gets something that earlier releases lacked. A guest that arrives without it
/// does without until a cold start.
fn had(blueprint: Option<&Blueprint>, is_it: impl Fn(&Outline) -> bool) -> bool {
    blueprint.is_none_or(|blueprint| blueprint.devices.iter().any(is_it))
}

fn utc_offset(rtc: crate::Rtc) -> i32 {
    match rtc {
        crate::Rtc::Utc => 0,
        crate::Rtc::Local => TimeZone::system().to_offset(Timestamp::now()).seconds(),
    }
}
