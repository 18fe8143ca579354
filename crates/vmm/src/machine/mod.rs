//! Putting a machine together.

mod any_key;
mod backends;
mod blueprint;
mod boot;
mod capture;
mod carry;
mod clocks;
mod confinement;
mod custody;
mod desktop;
mod devices;
mod generation;
mod heir;
mod identity;
mod lifecycle;
mod processor;
mod ram;
mod running;
mod serial;
mod slot;
mod state_files;
mod storage;
mod twins;
mod vcpu_pause;
mod vhost_user;

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use stent_boot::acpi;
use stent_cpu::Plan;
use stent_devices::chipset::Chipset;
use stent_devices::time::HostClock;
use stent_devices::virtio::balloon::BalloonHandle;
use stent_devices::{Host, Platform};
use stent_registry::Registration;
use stent_sandbox::Policy;
use stent_vnc::{Screen, Server};

pub(crate) use backends::Holdings;
pub(crate) use blueprint::{Arrival, Blueprint, Fill, Region};
pub(crate) use capture::State;
pub use confinement::unconfined;
pub use processor::cpu_plan;
pub(crate) use storage::Drive;
pub use storage::{DriveInfo, Locked, Persistence};

use crate::agent::ClockSetter;
use crate::console::Connection;
use crate::directory::VmDirectory;
use crate::error::Explain;
use crate::event::Events;
use crate::firmware::Uefi;
use crate::keyboard::Typist;
use crate::kvm::{self, Controllers, Interrupts, Slots, WriteLog};
use crate::monitor::Gauges;
use crate::operations::backup;
use crate::placement::{self, Placement, ThisHost};
use crate::spec::Config;
use crate::supervisor::Inbox;
use crate::vcpu::{Counters, Halt, Halter, KickSignal, Threads, Vcpu};
use crate::{Error, ErrorKind, agent, monitor};
use backends::Backends;
use boot::Boot;
use clocks::Clocks;
use custody::Custody;
use devices::Devices;
use generation::Generation;
use heir::Heir;
use lifecycle::Lifecycle;
use storage::Storage;

/// Fields are dropped in this order.
pub(crate) struct Machine {
    registration: Option<Registration>,
    pub gauges: Arc<Gauges>,
    heir: Option<Heir>,
    pub threads: Threads,
    lifecycle: Lifecycle,
    pub backups: backup::Sources,
    _console: Option<Connection>,
    _vnc: Option<Server>,
    boot: Option<Boot>,
    devices: Devices,
    storage: Storage,
    platform: Platform,
    slots: Arc<Slots>,
    controllers: Controllers,
    kvm: capture::Handles,
    clocks: Clocks,
    generation: Generation,
    plan: Plan,
    description: acpi::Machine,
    backends: Backends,
    custody: Custody,
    /// What the supervisor has yet to put itself under.
    policy: Policy,
}

/// What a VM's owner can reach while the supervisor has the machine. It keeps no file open.
pub(crate) struct Panel {
    pub name: String,
    pub settings: crate::description::SettingsCopy,
    pub chipset: Weak<Chipset>,
    pub counters: Vec<Arc<Counters>>,
    pub notes: Vec<String>,
    pub enlightenments: Vec<&'static str>,
    pub firmware: Option<PathBuf>,
    pub screen: Option<Arc<dyn Screen>>,
    pub activity: Arc<stent_devices::Activity>,
    pub typist: Typist,
    pub agent: Option<agent::Line>,
    pub balloon: Option<Weak<BalloonHandle>>,
    pub stop_timeout: Duration,
    pub vnc_address: Option<String>,
    pub has_vhost_user: bool,
}

impl Machine {
    /// A machine that is ready for its first instruction, or for the guest of a `blueprint`. The
    /// calling thread is pinned as an I/O thread, for the others to inherit.
    pub fn build(
        settings: &Config,
        events: &Arc<Events>,
        inbox: Inbox,
        blueprint: Option<&Blueprint>,
    ) -> Result<(Self, Panel), Error> {
        let placement = Placement::choose(&settings.spec, &ThisHost, placement::affinity())?;
        if let Some(placement) = &placement {
            placement::pin_this_thread(&placement.io)?;
        }
        let policy = confinement::adopt(&settings.spec)?;
        let mut custody = Custody::new(settings)?;
        if let Some(directory) = &custody.directory {
            directory.check_start(settings, blueprint.is_some())?;
        }
        // The user's own files come first, as the likelier mistake.
        let uefi = Uefi::find(settings)?;
        let boot = Boot::open(settings)?;
        let storage = Storage::open(settings)?;
        if !settings.is_incoming() {
            custody.identities.claim()?;
        }
        let adapters = vhost_user::Adapters::connect(&settings.spec, &inbox)?;
        let mut vnc = desktop::listen_unless_inherited(settings)?;
        let mut backends = Backends::default();
        let cards = backends.network_cards(settings)?;
        let halter = Arc::new(Halter::new(
            KickSignal::claim(settings.start.kick_signal)?,
            inbox,
        ));

        let kvm = stent_host::open_kvm().map_err(Explain::explain)?;
        uefi.iter().try_for_each(|uefi| uefi.check_host(&kvm))?;
        let carried = blueprint.map(|blueprint| &blueprint.processor);
        let (plan, mut notes) = processor::plan(&settings.spec, &kvm, placement.as_ref(), carried)?;
        notes.extend(confinement::note(policy));
        let layout = ram::lay_out(&settings.spec, &plan, &mut notes)?;
        let ram = uefi.as_ref().map_or(layout.ram(), |uefi| uefi.ram(&layout));
        let memory = ram::allocate(&settings.spec, &ram)?;

        let vm = kvm::create_vm(&kvm)?;
        processor::tune(&settings.spec, &kvm, &vm, &plan)?;
        let smm = uefi.as_ref().is_some_and(Uefi::has_smm);
        let slots = Slots::new(&vm, &memory, smm).map_err(Error::host("give KVM the memory"))?;
        let interrupts_failed = || Error::host("create the interrupt controllers");
        let controllers = Controllers::create(&vm).map_err(interrupts_failed())?;
        let clock = Arc::new(HostClock::start().map_err(Error::host("start a thread"))?);
        let platform = Platform::new(Host {
            memory,
            accelerator: slots.clone(),
            interrupts: Interrupts::new(&vm).map_err(interrupts_failed())?,
            clock: clock.clone(),
            power: halter.clone(),
        });
        for range in kvm::SERVED_BY_KVM {
            platform.mmio.reserve(range);
        }

        let apic_ids: Vec<_> = settings.spec.cpus.apic_ids().collect();
        let create = |&apic_id| Vcpu::create(&vm, &plan, apic_id);
        let vcpus = apic_ids.iter().map(create).collect::<Result<Vec<_>, _>>();
        let vcpus = vcpus.map_err(Error::host("create a vCPU"))?;
        let handles = capture::Handles::new(&kvm, &vm, &plan, &vcpus, blueprint)?;
        // Early, so that they confine themselves while the devices are built.
        let threads = Threads::spawn(
            vcpus,
            halter,
            &platform,
            events,
            settings.spec.unknown_msrs(),
        );
        let threads = threads.map_err(Error::host("start a thread"))?;
        let (vcpus, inbox) = (&threads.vcpus, &threads.halter.inbox);
        let mut description = acpi::Machine::new(layout, apic_ids);
        description.identity = identity::smbios(&settings.spec, &plan);
        let generation = Generation::new(settings, blueprint);
        description.generation_id = Some(generation.id.to_bytes_le());
        let chipset = match &uefi {
            Some(uefi) => uefi.chipset(&platform, &vm, &layout)?,
            None => Chipset::new(&platform),
        };
        let mut devices = Devices::new(
            settings,
            &platform,
            chipset,
            &controllers,
            &mut description,
            inbox,
        )?;
        devices.add_storage(&platform, &storage, settings, blueprint)?;
        adapters.plug(&platform, &mut devices)?;
        let traffic = cards.iter().map(|card| card.traffic()).collect();
        let agent = settings.spec.agent.then(|| devices.add_agent(&platform));
        let agent = agent.transpose()?;
        let setter = agent.as_ref().map(|line| ClockSetter::new(line, inbox));
        // Windows reads the RTC in its own time zone, which need not be the host's.
        if blueprint.is_none() && settings.spec.rtc == crate::Rtc::Local {
            setter.iter().for_each(ClockSetter::request);
        }
        let clocks = Clocks::new(&vm, clock, &plan, setter);
        let balloon = settings
            .spec
            .balloon
            .then(|| devices.add_balloon(&platform));
        let balloon = balloon.transpose()?;
        devices.add_network_cards(&platform, cards)?;
        if settings.spec.tpm {
            let tpm = backends.tpm(settings, blueprint.is_some())?;
            devices.add_tpm(&platform, tpm, &mut description, blueprint)?;
        }
        let firmware = uefi.as_ref().map(|uefi| uefi.path().into());
        // Last, as firmware is told of all the others.
        if let Some(uefi) = uefi {
            let order = &vhost_user::add_to_boot_order(&settings.spec, storage.boot_order());
            let (chipset, store) = (&devices.chipset, &mut custody.store);
            let install = || uefi.install(&platform, chipset, &mut description, order, store);
            let firmware = backends.with_store(settings, install)?;
            devices.add_firmware(firmware);
        }
        if let (Some(server), Some((vga, tablet))) = (&mut vnc, devices.desktop.clone()) {
            desktop::serve(server, vga, devices.keyboard.clone(), tablet)?;
        }

        let gauges = Arc::new(Gauges::new(&platform, &vm, vcpus, events, traffic));
        let registration = monitor::register(settings, &plan, gauges.clone(), &mut notes);
        let panel = Panel {
            name: crate::description::name(settings),
            settings: Default::default(),
            chipset: Arc::downgrade(&devices.chipset),
            counters: vcpus.iter().map(|vcpu| vcpu.counters.clone()).collect(),
            notes,
            enlightenments: plan.enlightenments(),
            has_vhost_user: !settings.spec.vhost_user_scsi.is_empty(),
            firmware,
            screen: devices
                .desktop
                .as_ref()
                .map(|(vga, _)| desktop::screen(vga.clone())),
            agent,
            balloon: balloon.as_ref().map(Arc::downgrade),
            stop_timeout: settings.spec.stop_timeout(),
            activity: platform.activity.clone(),
            typist: Typist::new(Arc::downgrade(&devices.keyboard)),
            vnc_address: desktop::address(settings, vnc.as_ref()),
        };
        let mut machine = Self {
            registration,
            gauges,
            heir: Heir::expected(settings),
            threads,
            lifecycle: Lifecycle::new(settings.spec.on_reboot, events.clone()),
            backups: backup::Sources::new(settings),
            _console: None,
            _vnc: vnc,
            boot,
            devices,
            storage,
            platform,
            slots,
            controllers,
            kvm: handles,
            clocks,
            generation,
            plan,
            description,
            backends,
            custody,
            policy,
        };
        if let Some(placement) = &placement {
            let pinned = machine.threads.halter.pin(&placement.vcpus);
            pinned.map_err(Error::host("pin a vCPU"))?;
        }
        match blueprint {
            Some(blueprint) => machine
                .finish_start()
                .and_then(|()| machine.expect(blueprint))?,
            None => machine
                .prepare_boot()
                .map(|()| machine.finish_start_later())?,
        }
        // Last, as this may create a file.
        machine._console = serial::connect(settings, &machine.devices)?;
        Ok((machine, panel))
    }

    /// The slow steps, which a guest's first instructions can do without.
    fn finish_start(&self) -> Result<(), Error> {
        self.registration.iter().for_each(Registration::sweep);
        (self.controllers.stop_reinjecting()).map_err(Error::host("set up the PIT"))
    }

    fn finish_start_later(&self) {
        self.threads.halter.inbox.post(|machine| {
            if let Err(error) = machine.finish_start() {
                machine.threads.halter.halt(Halt::Failure(error));
            }
        });
    }

    /// The last step of a start. A machine that was built from a blueprint gets its guest.
    pub fn admit(&mut self, settings: &Config, fill: Option<Fill>) -> Result<(), Error> {
        let has_arrived = fill.map(|fill| fill(self)).transpose()?.is_some();
        match settings.is_incoming() {
            // A guest that has been handed over must run, at once and whatever fails.
            true => _ = self.occupy_directory(),
            false => self
                .record_backing()
                .and_then(|()| self.occupy_directory())?,
        }
        backup::end_first_start(settings)?;
        self.backends.keep_state();
        if let Some(directory) = &self.custody.directory {
            self.generation.keep(&directory.path());
        }
        if let Some(directory) = &settings.directory {
            crate::directory::leftovers::clear(directory);
        }
        if has_arrived && self.paused().is_none() {
            self.move_again();
        }
        Ok(())
    }

    fn record_backing(&self) -> Result<(), Error> {
        let recorded = self.written_images().try_for_each(|it| it.record_backing());
        recorded.map_err(|error| Error::new(ErrorKind::Host, error))
    }

    fn occupy_directory(&mut self) -> Result<(), Error> {
        (self.custody.directory.iter_mut()).try_for_each(VmDirectory::admit)
    }

    pub fn halter(&self) -> Arc<Halter> {
        self.threads.halter.clone()
    }

    /// Logs the writes to the region of RAM at `address`.
    pub fn log_writes(&self, address: u64) -> std::io::Result<WriteLog> {
        WriteLog::start(&self.slots, &self.platform.memory, address)
    }

    fn prepare_boot(&mut self) -> Result<(), Error> {
        let (chipset, vcpus) = (&self.devices.chipset, &self.threads.vcpus);
        match &mut self.boot {
            Some(boot) => boot.prepare(&self.platform, chipset, &self.description, vcpus),
            None => Ok(()),
        }
    }
}
