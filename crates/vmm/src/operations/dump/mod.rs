//! A guest's memory and registers in a file, for a debugger.

mod elf;

use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use stent_devices::Activity;

use crate::event::Events;
use crate::jobs::{Callback, PendingJob};
use crate::machine::{Machine, Region};
use crate::operations::memory_file::{MemoryFile, PATIENCE, Purpose, size_of_all};
use crate::progress::{self, Relay};
use crate::vcpu::Registers;
use crate::{Dump, Error, Event, JobKind, Pause, Progress, Vm};
use elf::Core;

/// How long the disks get to finish their requests.
const DISK_PATIENCE: Duration = Duration::from_secs(2);
/// Time for a device to pick up the guest's last requests.
const DISK_POLL: Duration = Duration::from_millis(10);

const DUMP: Purpose = Purpose {
    verb: "dump",
    step: "dumping memory",
    check: |path| match path.symlink_metadata() {
        Ok(_) => Err(DUMP.unwritable(path, &io::Error::from_raw_os_error(libc::EEXIST))),
        Err(_) => Ok(()),
    },
};

impl Vm {
    /// Writes the guest's RAM and registers to a new file that only this user can read. It is an
    /// ELF core like QEMU's, which gdb reads and `elf2dmp` turns into a dump for WinDbg.
    ///
    /// The guest is paused meanwhile, and then goes on as it was, even after an error. It waits for
    /// each call of `progress`, which must therefore ask nothing of it.
    pub fn dump(
        &self,
        path: impl AsRef<Path>,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Dump, Error> {
        let path = path.as_ref();
        let job = self.begin_dump(path)?;
        job.run(progress, |it| self.run_dump(path, it))
    }

    pub(crate) fn begin_dump(&self, path: &Path) -> Result<PendingJob, Error> {
        (self.jobs).begin(JobKind::Dump, path.display().to_string(), None)
    }

    pub(crate) fn run_dump(&self, path: &Path, mut progress: Callback<'_>) -> Result<Dump, Error> {
        let file = MemoryFile::create(self, path, &DUMP, &mut progress)?;
        let (events, activity) = (self.events.clone(), self.panel.activity.clone());
        let job = Job { events, activity };
        let ask = |relay| self.ask(move |machine| job.run(machine, file, &relay));
        progress::relay(&mut progress, ask)
    }
}

struct Job {
    events: Arc<Events>,
    activity: Arc<Activity>,
}

/// How the guest is kept still.
enum Hold {
    AlreadyPaused,
    Paused,
    /// The devices run on, as a whole pause would wait for a stuck disk, or would first carry out
    /// the reboot that the guest has asked for and so lose its registers.
    VcpusOnly,
}

impl Job {
    fn run(&self, machine: &mut Machine, file: MemoryFile, relay: &Relay) -> Result<Dump, Error> {
        let hold = self.hold(machine);
        let vcpus = hold.as_ref().map_err(Error::clone).and_then(|_| {
            let vcpus = machine.threads.on_each(|_, vcpu| vcpu.registers())?;
            let vcpus = vcpus.into_iter().collect::<io::Result<Vec<_>>>();
            vcpus.map_err(Error::host("read a vCPU"))
        });
        // That leaves out SMRAM, which the guest's kernel can't read either.
        let mut ram = machine.regions();
        ram.retain(|region| region.ram_address.is_some());

        let path = file.path().to_owned();
        // Even after a failure, as only that thread may wait for the file's removal.
        let work = move |relay: &Relay| write(file, &vcpus?, &ram, relay);
        let is_ending = || machine.halter().reason().is_some_and(|it| !it.is_reboot());
        let mut tell = |now: Progress| match relay.tell(now.step, now.done, now.total) {
            Ok(()) if !is_ending() => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        };
        let outcome = progress::detached(&path, PATIENCE, &mut tell, work);
        let outcome = outcome.map_err(|error| if is_ending() { Error::ended() } else { error });
        match hold {
            Ok(Hold::Paused) => machine.end_own_pause(),
            Ok(Hold::VcpusOnly) => {
                machine.release_vcpus();
                self.events.post(Event::Resumed);
            }
            _ => {}
        }
        outcome
    }

    fn hold(&self, machine: &mut Machine) -> Result<Hold, Error> {
        machine.threads.leave();
        if machine.paused().is_some() {
            return Ok(Hold::AlreadyPaused);
        }
        machine.pause_vcpus()?;
        if self.disks_fall_idle() && machine.halter().reason().is_none() {
            return machine.pause(Pause::Dumping).map(|_| Hold::Paused);
        }
        self.events.post(Event::Paused(Pause::Dumping));
        Ok(Hold::VcpusOnly)
    }

    fn disks_fall_idle(&self) -> bool {
        let start = Instant::now();
        while start.elapsed() < DISK_PATIENCE {
            thread::sleep(DISK_POLL);
            if self.activity.disks().iter().all(|it| it.in_flight == 0) {
                return true;
            }
        }
        false
    }
}

fn write(
    output: MemoryFile,
    vcpus: &[Registers],
    ram: &[Region],
    relay: &Relay,
) -> Result<Dump, Error> {
    let (file, failed) = (output.file(), |error| output.failed(error));
    let range = |region: &Region| Some((region.ram_address?, region.memory.size() as u64));
    let core = Core::new(vcpus, &Vec::from_iter(ram.iter().filter_map(range)));
    file.write_all_at(&core.head, 0).map_err(failed)?;
    file.set_len(core.length).map_err(failed)?;
    let mut written_bytes = 0;
    output.copy(ram, relay, |region, offset, run| {
        written_bytes += run.len() as u64;
        file.write_all_at(run, core.offsets[region] + offset as u64)
    })?;
    let total = size_of_all(ram);
    let go_on = || relay.tell("syncing the dump", total, total);
    go_on()?;
    file.sync_all().map_err(failed)?;
    go_on()?;
    output.persist(false)?;
    Ok(Dump {
        file_bytes: core.length,
        written_bytes,
    })
}

#[cfg(test)]
mod tests {
    use stent_guests::TEST_GUEST;

    use super::*;
    use crate::vcpu::Halt;
    use crate::{Config, Serial};

    #[test]
    fn a_reboot_that_is_due_waits_for_the_dump() {
        if !stent_testkit::require_kvm() {
            return;
        }
        let place = tempfile::tempdir().unwrap();
        let [kernel, core] = ["kernel", "core"].map(|name| place.path().join(name));
        std::fs::write(&kernel, TEST_GUEST).unwrap();
        let config = Config::builder().kernel(kernel).cmdline("echo");
        let vm = Vm::start(config.serial(Serial::file("/dev/null")).build()).unwrap();
        let mut quietly = |_| ControlFlow::Continue(());
        let file = MemoryFile::create(&vm, &core, &DUMP, &mut quietly).unwrap();
        let (events, activity) = (vm.events.clone(), vm.panel.activity.clone());
        let dump = |relay| {
            vm.ask(move |machine| {
                machine.halter().halt(Halt::Reset);
                Job { events, activity }.run(machine, file, &relay)
            })
        };
        progress::relay(&mut quietly, dump).unwrap();
        let mut events = vm.events();
        for expected in [
            Event::Paused(Pause::Dumping),
            Event::Resumed,
            Event::Rebooted,
        ] {
            assert_eq!(events.next_timeout(PATIENCE).unwrap().event, expected);
        }
    }
}
