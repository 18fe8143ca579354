//! A guest's memory and registers in a file, for a debugger.

mod elf;

use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::memory_file::{self, MemoryFile, Purpose, size_of_all};
use crate::instance::Instance;
use crate::jobs::{Callback, PendingJob};
use crate::lifecycle::Hold;
use crate::machine::Region;
use crate::progress::{self, Relay};
use crate::vcpu::Registers;
use crate::{Dump, Error, JobKind, Progress, Vm};
use elf::Core;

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
        let ask = |relay| self.ask(move |instance| dump(instance, file, &relay));
        progress::relay(&mut progress, ask)
    }
}

fn dump(instance: &mut Instance, file: MemoryFile, relay: &Relay) -> Result<Dump, Error> {
    let halter = instance.machine.threads.halter.clone();
    instance.holding(Hold::Dump, |held| {
        let (path, contents) = (file.path().to_owned(), held.and_then(read));
        // Even after a failure, as only that thread may wait for the file's removal.
        let work =
            move |relay: &Relay| contents.and_then(|(vcpus, ram)| write(file, &vcpus, &ram, relay));
        // A guest that asks for a reboot is still dumped, even if that will end the VM.
        let is_ending = || halter.reason().is_some_and(|it| !it.is_reboot());
        memory_file::write_unless(is_ending, &path, &mut |now| relay.forward(now), work)
    })
}

fn read(instance: &mut Instance) -> Result<(Vec<Registers>, Vec<Region>), Error> {
    let vcpus = instance
        .machine
        .threads
        .on_each(|_, vcpu| vcpu.registers())?;
    let vcpus = vcpus.into_iter().collect::<io::Result<_>>();
    // That leaves out SMRAM, which the guest's kernel can't read either.
    let mut ram = instance.machine.regions();
    ram.retain(|region| region.ram_address.is_some());
    Ok((vcpus.map_err(Error::host("read a vCPU"))?, ram))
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
    use crate::lifecycle::Halt;
    use crate::{Config, Event, Pause, Serial};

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

        let ask = |relay| {
            vm.ask(move |instance| {
                instance.halt(Halt::Reset);
                dump(instance, file, &relay)
            })
        };
        progress::relay(&mut quietly, ask).unwrap();
        let mut events = vm.events();
        for expected in [
            Event::Paused(Pause::Dumping),
            Event::Resumed,
            Event::Rebooted,
        ] {
            assert_eq!(
                events.next_timeout(memory_file::PATIENCE).unwrap().event,
                expected
            );
        }
    }
}
